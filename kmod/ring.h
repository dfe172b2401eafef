/* SPDX-License-Identifier: GPL-2.0-only */
/* The per-CPU rings. abi.h has the reader's side. All writers run with preemption off. */
#ifndef TC_RING_H
#define TC_RING_H

#include <linux/irqflags.h>
#include <linux/percpu.h>
#include <linux/poll.h>
#include <asm/local.h>
#include <asm/tsc.h>

#include "abi.h"
#include "compat.h"
#include "points.h"

/* The reader can write to the page, so nothing in it is ever used as an index. */
struct tc_ring {
	struct tc_ring_page *page;
	struct tc_record *records;
	u64 head;
	u64 limit;	/* look at the reader's tail again when head gets here */
	u64 mask;
};

DECLARE_PER_CPU(struct tc_ring, tc_rings);

int tc_ring_init(void);
void tc_ring_uninit(void);
void tc_ring_reset(void);
void tc_ring_mark_stopped(void);
int tc_ring_mmap(struct file *file, struct vm_area_struct *vma);
__poll_t tc_ring_poll(struct file *file, poll_table *wait);
void tc_ring_trigger(void);
bool tc_ring_make_room(struct tc_ring *ring);

#define tc_count(name) \
	local_inc((local_t *)&this_cpu_read(tc_rings.page)->counters[TC_COUNTER_##name])

static inline u64 tc_now(void)
{
	return rdtsc_ordered();
}

static inline bool tc_ring_crowded(void)
{
	const struct tc_ring *ring = this_cpu_ptr(&tc_rings);

	return ring->head - READ_ONCE(ring->page->tail) > ring->mask / 2;
}

/* Interrupts are off for the few stores, so that writes from any context nest. */
static __always_inline bool tc_ring_write(u8 type, u8 point, u64 id, u64 tsc, u16 a, u32 b, u64 c)
{
	struct tc_ring *ring = this_cpu_ptr(&tc_rings);
	unsigned long flags;
	bool room;

	local_irq_save(flags);
	if (type == TC_RECORD_STAMP || type == TC_RECORD_SOCKET || type == TC_RECORD_EVENT)
		ring->page->hits[point]++;
	room = likely(ring->head != ring->limit) || tc_ring_make_room(ring);
	if (likely(room)) {
		u64 head = ring->head;

		ring->records[head & ring->mask] = (struct tc_record){ tsc, id, type, point, a, b, c };
		ring->head = ++head;
		/* Pairs with the reader's acquire: the record is whole before head covers it. */
		smp_store_release(&ring->page->head, head);
	}
	local_irq_restore(flags);
	return room;
}

static __always_inline void tc_event(u8 point, u64 id, u16 a, u32 b, u64 c)
{
	tc_ring_write(TC_RECORD_EVENT, point, id, tc_now(), a, b, c);
}

#endif
