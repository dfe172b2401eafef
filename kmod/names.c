// SPDX-License-Identifier: GPL-2.0-only
#include <linux/random.h>
#include <linux/siphash.h>

#include "names.h"

u64 __percpu *tc_named __read_mostly;

static siphash_key_t tc_secret;

/* Captures are shared, so they get a keyed hash and never an address. */
u32 tc_name_address(const void *address)
{
	return siphash_1u64((unsigned long)address, &tc_secret);
}

int tc_print_function(char *text, size_t size, const void *address)
{
	int length = scnprintf(text, size, "%ps", address);

	return *text == '0' ? scnprintf(text, size, "unknown") : length;
}

void tc_name_write(u8 kind, u32 key, u64 variant, const void *text, size_t size)
{
	unsigned long flags;
	bool whole = true;
	u16 piece;

	/* Keeps the pieces together. */
	local_irq_save(flags);
	for (piece = 0; whole && size; piece++) {
		u64 words[2] = {};
		size_t taken = min(size, sizeof(words));

		memcpy(words, text, taken);
		whole = __tc_ring_write(TC_RECORD_NAME, kind, words[0], tc_now(), piece, key, words[1]);
		text += taken;
		size -= taken;
	}
	if (whole)
		__this_cpu_write(tc_named[tc_name_index(kind, key)], tc_name_tag(key, variant));
	local_irq_restore(flags);
}

/* The idle task has no name. */
tc_rare void tc_name_write_task(const struct task_struct *task)
{
	tc_name_write(TC_NAME_TASK, task->pid, tc_name_variant(task), task->comm,
		      task->pid ? strnlen(task->comm, TASK_COMM_LEN) : 0);
}

static __always_inline bool __tc_name_flow_piece(const struct tc_packet *packet, u16 piece, u64 now)
{
	struct tc_record record = tc_flow_piece(packet->flow, packet->tuple, piece, now);

	return __tc_ring_write(record.type, record.point, record.id, now, piece, record.b, record.c);
}

/* With short flows, every packet comes here. */
tc_rare void tc_name_write_flow(const struct tc_packet *packet)
{
	unsigned long flags;
	u64 now = tc_now();

	BUILD_BUG_ON(TC_FLOW_PIECES != 3);
	local_irq_save(flags);
	if (__tc_name_flow_piece(packet, 0, now) && __tc_name_flow_piece(packet, 1, now) &&
	    __tc_name_flow_piece(packet, 2, now))
		__this_cpu_write(tc_named[tc_name_index(TC_NAME_FLOW, packet->flow)], tc_name_tag(packet->flow, 0));
	local_irq_restore(flags);
}

void tc_names_reset(void)
{
	int cpu;

	get_random_bytes(&tc_secret, sizeof(tc_secret));
	for_each_possible_cpu(cpu)
		memset(per_cpu_ptr(tc_named, cpu), 0, TC_NAMES_CACHED * sizeof(u64));
}

/* All modules share 8 KiB for their static per-CPU variables, so tables are allocated. */
int tc_names_init(void)
{
	tc_named = __alloc_percpu(TC_NAMES_CACHED * sizeof(u64), SMP_CACHE_BYTES);
	return tc_named ? 0 : -ENOMEM;
}

void tc_names_uninit(void)
{
	free_percpu(tc_named);
}
