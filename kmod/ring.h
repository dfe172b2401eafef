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
#include "rare.h"

/* The reader can write to the page, so nothing in it is ever used as an index. */
struct tc_ring {
	struct tc_record *next;
	struct tc_record *stop;	/* look at the reader's tail again when next gets here */
	struct tc_ring_page *page;
	struct tc_record *records;
	u64 granted;		/* what head will be at stop */
	u64 mask;
	unsigned long quiet_until;	/* jiffies: a trigger here has just woken the reader */
	unsigned long turns;	/* a ring that overwrites counts its halves */
	bool overwrites;
};

DECLARE_PER_CPU(struct tc_ring, tc_rings);

int tc_ring_init(void);
void tc_ring_uninit(void);
int tc_ring_open(void);
void tc_ring_close(void);
int tc_ring_open_slow(void);
void tc_ring_reset(bool always_on);
void tc_ring_ask_for_checks(void);
void tc_ring_mark_stopped(void);
int tc_ring_mmap(struct file *file, struct vm_area_struct *vma);
__poll_t tc_ring_poll(struct file *file, poll_table *wait);
void tc_ring_trigger(void);
void tc_ring_call_reader(void);
/* Into the ring of slow legs. Needs interrupts off. */
void __tc_ring_keep(const struct tc_record *record);
tc_rare struct tc_record *tc_ring_make_room(void);

#define tc_count(name) \
	local_inc((local_t *)&__this_cpu_read(tc_rings.page)->counters[TC_COUNTER_##name])

static inline u64 tc_now(void)
{
	return rdtsc_ordered();
}

/* A CPU that is not there may be listed on a node that is not either. */
static inline int tc_ring_node(int cpu)
{
	return cpu_online(cpu) ? cpu_to_node(cpu) : NUMA_NO_NODE;
}

static inline u64 tc_ring_used(const struct tc_ring_page *page)
{
	return READ_ONCE(page->head) - READ_ONCE(page->tail);
}

static inline bool tc_ring_crowded(void)
{
	return tc_ring_used(__this_cpu_read(tc_rings.page)) > __this_cpu_read(tc_rings.mask) / 2;
}

/* Needs interrupts off, so that writes from any context nest. */
static __always_inline bool __tc_ring_write(u8 type, u8 point, u64 id, u64 tsc, u16 a, u32 b, u64 c)
{
	struct tc_record *record = __this_cpu_read(tc_rings.next);
	struct tc_ring_page *page = __this_cpu_read(tc_rings.page);

	if (type == TC_RECORD_STAMP || type == TC_RECORD_SOCKET || type == TC_RECORD_EVENT)
		page->hits[point]++;
	if (unlikely(record == __this_cpu_read(tc_rings.stop))) {
		record = tc_rarely0(tc_ring_make_room);
		if (!record)
			return false;
	}
	*record = (struct tc_record){ tsc, id, type, point, a, b, c };
	__this_cpu_write(tc_rings.next, record + 1);
	/* Pairs with the reader's acquire: the record is whole before head covers it. */
	smp_wmb();
	local_inc((local_t *)&page->head);
	return true;
}

static __always_inline bool tc_ring_write(u8 type, u8 point, u64 id, u64 tsc, u16 a, u32 b, u64 c)
{
	unsigned long flags;
	bool room;

	local_irq_save(flags);
	room = __tc_ring_write(type, point, id, tsc, a, b, c);
	local_irq_restore(flags);
	return room;
}

static __always_inline void tc_event(u8 point, u64 id, u16 a, u32 b, u64 c)
{
	tc_ring_write(TC_RECORD_EVENT, point, id, tc_now(), a, b, c);
}

#endif
