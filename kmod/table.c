// SPDX-License-Identifier: GPL-2.0-only
#include <linux/log2.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/vmalloc.h>

#include "compat.h"
#include "table.h"

#define TC_LEAST_ENTRIES	64U
#define TC_MOST_ENTRIES		(1U << 22)

struct tc_sizes tc_sizes;
EXPORT_SYMBOL_GPL(tc_sizes);

module_param_named(flights, tc_sizes.flights, uint, 0444);
MODULE_PARM_DESC(flights, "slots for traced packets that are in this kernel at once (2048 for each CPU)");
module_param_named(streams, tc_sizes.streams, uint, 0444);
MODULE_PARM_DESC(streams, "slots for traced TCP sockets (1024 for each CPU)");
module_param_named(threads, tc_sizes.threads, uint, 0444);
MODULE_PARM_DESC(threads, "slots for threads that send (256 for each CPU); also sizes the backends' tables");

static int tc_size_init(unsigned int *size, const char *name, unsigned int for_each_cpu)
{
	/* A small machine gets as much as one with 16 CPUs. */
	if (!*size)
		*size = min(for_each_cpu * max(num_present_cpus(), 16U), TC_MOST_ENTRIES);
	if (*size < TC_LEAST_ENTRIES || *size > TC_MOST_ENTRIES) {
		pr_err("%s must be from %u to %u\n", name, TC_LEAST_ENTRIES, TC_MOST_ENTRIES);
		return -EINVAL;
	}
	*size = roundup_pow_of_two(*size);
	return 0;
}

int tc_sizes_init(void)
{
	return tc_size_init(&tc_sizes.flights, "flights", 2048) ?:
	       tc_size_init(&tc_sizes.streams, "streams", 1024) ?:
	       tc_size_init(&tc_sizes.threads, "threads", 256);
}

/* Such a table is no one node's, so its pages are taken near each CPU in turn. */
void *tc_table_alloc(struct tc_table *table, size_t bytes)
{
	/* Fail, rather than have a guest killed for our sake. */
	const gfp_t flags = GFP_KERNEL | __GFP_RETRY_MAYFAIL | __GFP_NOWARN | __GFP_ZERO;
	unsigned int wanted = DIV_ROUND_UP(bytes, PAGE_SIZE);
	int cpu = -1;

	*table = (struct tc_table){ .pages = kvmalloc_array(wanted, sizeof(*table->pages), GFP_KERNEL) };
	for (; table->pages && table->count < wanted; table->count++) {
		cpu = cpumask_next(cpu, cpu_online_mask);
		if (cpu >= nr_cpu_ids)
			cpu = cpumask_first(cpu_online_mask);
		table->pages[table->count] = alloc_pages_node(cpu_to_node(cpu), flags, 0);
		if (!table->pages[table->count])
			break;
		cond_resched();
	}
	if (table->count == wanted)
		table->start = vmap(table->pages, wanted, VM_MAP, PAGE_KERNEL);
	if (!table->start)
		tc_table_free(table);
	return table->start;
}

void tc_table_free(struct tc_table *table)
{
	vunmap(table->start);
	while (table->count)
		__free_page(table->pages[--table->count]);
	kvfree(table->pages);
	*table = (struct tc_table){};
}
