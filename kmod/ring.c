// SPDX-License-Identifier: GPL-2.0-only
#include <linux/irq_work.h>
#include <linux/log2.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/vmalloc.h>

#include "ring.h"

#define TC_RING_MIN_KIB 16U
#define TC_RING_MAX_KIB (1U << 20)
#define TC_TRIGGER_PAUSE (HZ / 10)

static unsigned int ring_kib = 4096;
module_param(ring_kib, uint, 0444);
MODULE_PARM_DESC(ring_kib, "size of each CPU's ring in KiB: a power of two from 16 to 1048576");

DEFINE_PER_CPU(struct tc_ring, tc_rings);
EXPORT_PER_CPU_SYMBOL_GPL(tc_rings);
/* Its records follow its page. */
static DEFINE_PER_CPU(struct tc_ring, tc_slow_rings);

static DECLARE_WAIT_QUEUE_HEAD(tc_readers);
static struct irq_work tc_wake_work;
static atomic_t tc_urgent;

/* Writers may hold a run queue's lock, so the wake-up goes through an irq_work. */
static void tc_ring_wake(struct irq_work *work)
{
	wake_up_interruptible(&tc_readers);
}

static void tc_ring_wake_soon(void)
{
	tc_count(wakeups);
	irq_work_queue(&tc_wake_work);
}

/* On a congested node every stamp is late, and must not cost an interrupt too. */
void tc_ring_call_reader(void)
{
	if (time_before(jiffies, __this_cpu_read(tc_rings.quiet_until)))
		return;
	__this_cpu_write(tc_rings.quiet_until, jiffies + TC_TRIGGER_PAUSE);
	if (!atomic_xchg(&tc_urgent, 1))
		tc_ring_wake_soon();
}

/* The reader goes by the counter, so a trigger that wakes no one is still seen. */
void tc_ring_trigger(void)
{
	tc_count(triggers);
	tc_ring_call_reader();
}

void tc_ring_ask_for_checks(void)
{
	struct tc_ring_page *page = per_cpu(tc_rings, cpumask_first(cpu_possible_mask)).page;

	WRITE_ONCE(page->unchecked, page->unchecked + 1);
	atomic_set(&tc_urgent, 1);
	wake_up_interruptible(&tc_readers);
}

/* Runs once in an eighth of the ring, or for each record while it is full. */
static struct tc_record *tc_ring_grant(struct tc_ring *ring)
{
	u64 size = ring->mask + 1, at = ring->granted & ring->mask, used, room;

	if (ring->overwrites) {
		ring->turns += !(at & ring->mask / 2);
		WRITE_ONCE(ring->page->tail, ring->granted);
	}
	/* Pairs with the reader's release: it is done with the records before tail. */
	used = ring->granted - smp_load_acquire(&ring->page->tail);
	if (used >= size) {
		ring->page->lost++;
		return NULL;
	}
	if (used >= size / 4)
		tc_ring_wake_soon();
	room = min(size - max(used, at), size / 8);
	ring->granted += room;
	ring->stop = ring->records + at + room;
	return ring->records + at;
}

tc_rare struct tc_record *tc_ring_make_room(void)
{
	return tc_ring_grant(this_cpu_ptr(&tc_rings));
}
EXPORT_SYMBOL_GPL(tc_ring_make_room);

void __tc_ring_keep(const struct tc_record *record)
{
	struct tc_ring *ring = this_cpu_ptr(&tc_slow_rings);
	struct tc_record *place = ring->next == ring->stop ? tc_ring_grant(ring) : ring->next;

	if (!place)
		return;
	*place = *record;
	ring->next = place + 1;
	/* Pairs with the reader's acquire: the record is whole before head covers it. */
	smp_store_release(&ring->page->head, ring->page->head + 1);
}

__poll_t tc_ring_poll(struct file *file, poll_table *wait)
{
	int cpu;

	poll_wait(file, &tc_readers, wait);
	if (atomic_xchg(&tc_urgent, 0))
		return EPOLLIN;
	for_each_possible_cpu(cpu) {
		const struct tc_ring *ring = per_cpu_ptr(&tc_rings, cpu);

		if (tc_ring_used(ring->page) > ring->mask / 4)
			return EPOLLIN;
	}
	return 0;
}

/* A mapping holds the file open, and so the records. */
int tc_ring_mmap(struct file *file, struct vm_area_struct *vma)
{
	const unsigned long stride = TC_RING_STRIDE >> PAGE_SHIFT;
	unsigned long cpu = vma->vm_pgoff / stride, at;
	const struct tc_ring *ring;
	int err;

	if (cpu >= nr_cpu_ids || !cpu_possible(cpu))
		return -ENXIO;
	if (vma->vm_pgoff % stride == TC_SLOW_RING >> PAGE_SHIFT) {
		void *page = READ_ONCE(per_cpu(tc_slow_rings, cpu).page);

		return page ? remap_vmalloc_range(vma, page, 0) : -ENXIO;
	}
	if (vma->vm_pgoff % stride)
		return -ENXIO;
	ring = per_cpu_ptr(&tc_rings, cpu);
	if (vma->vm_end - vma->vm_start > PAGE_SIZE + (ring->mask + 1) * sizeof(struct tc_record))
		return -EINVAL;
	err = vm_insert_page(vma, vma->vm_start, virt_to_page(ring->page));
	for (at = PAGE_SIZE; !err && vma->vm_start + at < vma->vm_end; at += PAGE_SIZE)
		err = vm_insert_page(vma, vma->vm_start + at,
				     vmalloc_to_page((void *)ring->records + at - PAGE_SIZE));
	return err;
}

static size_t tc_ring_bytes(int cpu)
{
	/* Firmware often lists hundreds of CPUs that will never be plugged in. */
	return (size_t)(cpu_present(cpu) ? ring_kib : min(ring_kib, 64U)) << 10;
}

static void tc_ring_empty(struct tc_ring *ring)
{
	ring->next = NULL;
	ring->stop = NULL;
	ring->granted = 0;
	ring->quiet_until = jiffies;
	memset(ring->page, 0, sizeof(*ring->page));
	ring->page->size = ring->mask + 1;
}

/* The records take memory only while there is a reader. The pages with the counts stay. */
int tc_ring_open(void)
{
	int cpu;

	for_each_possible_cpu(cpu) {
		struct tc_ring *ring = per_cpu_ptr(&tc_rings, cpu);
		size_t bytes = tc_ring_bytes(cpu);

		ring->records = vzalloc_node(bytes, tc_ring_node(cpu));
		if (!ring->records) {
			tc_ring_close();
			return -ENOMEM;
		}
		ring->mask = bytes / sizeof(struct tc_record) - 1;
		ring->page->size = ring->mask + 1;
	}
	return 0;
}

/* They stay until the file is closed. */
int tc_ring_open_slow(void)
{
	int cpu;

	for_each_possible_cpu(cpu) {
		struct tc_ring *ring = per_cpu_ptr(&tc_slow_rings, cpu);
		void *page = ring->page ?: vmalloc_user(PAGE_SIZE + TC_SLOW_RECORDS * sizeof(struct tc_record));

		if (!page)
			return -ENOMEM;
		ring->records = page + PAGE_SIZE;
		ring->mask = TC_SLOW_RECORDS - 1;
		WRITE_ONCE(ring->page, page);
		tc_ring_empty(ring);
	}
	return 0;
}

void tc_ring_close(void)
{
	int cpu;

	for_each_possible_cpu(cpu) {
		vfree(per_cpu(tc_rings, cpu).records);
		per_cpu(tc_rings, cpu).records = NULL;
		vfree(per_cpu(tc_slow_rings, cpu).page);
		per_cpu(tc_slow_rings, cpu).page = NULL;
	}
}

/* No hook that writes records is attached. */
void tc_ring_reset(bool always_on)
{
	int cpu;

	for_each_possible_cpu(cpu) {
		tc_ring_empty(per_cpu_ptr(&tc_rings, cpu));
		per_cpu(tc_rings, cpu).overwrites = always_on;
	}
}

void tc_ring_mark_stopped(void)
{
	int cpu;

	for_each_possible_cpu(cpu)
		WRITE_ONCE(per_cpu(tc_rings, cpu).page->stopped, 1);
	wake_up_interruptible(&tc_readers);
}

int tc_ring_init(void)
{
	int cpu;

	BUILD_BUG_ON(sizeof(struct tc_ring_page) > PAGE_SIZE || sizeof(struct tc_record) != 32);
	BUILD_BUG_ON(TC_COUNTER_COUNT > TC_MAX_COUNTERS);
	if (!is_power_of_2(ring_kib) || ring_kib < TC_RING_MIN_KIB || ring_kib > TC_RING_MAX_KIB) {
		pr_err("ring_kib must be a power of two from %u to %u\n",
		       TC_RING_MIN_KIB, TC_RING_MAX_KIB);
		return -EINVAL;
	}
	init_irq_work(&tc_wake_work, tc_ring_wake);
	for_each_possible_cpu(cpu) {
		struct tc_ring *ring = per_cpu_ptr(&tc_rings, cpu);
		struct page *page = alloc_pages_node(tc_ring_node(cpu), GFP_KERNEL | __GFP_ZERO, 0);

		if (!page) {
			tc_ring_uninit();
			return -ENOMEM;
		}
		ring->page = page_address(page);
		ring->mask = tc_ring_bytes(cpu) / sizeof(struct tc_record) - 1;
	}
	tc_ring_reset(false);
	return 0;
}

void tc_ring_uninit(void)
{
	int cpu;

	irq_work_sync(&tc_wake_work);
	for_each_possible_cpu(cpu)
		free_page((unsigned long)per_cpu(tc_rings, cpu).page);
}
