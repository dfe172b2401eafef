/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The legs of a recording that is always on.
 *
 * The problem: only slow legs are to be written, and that is known at their end.
 * The choice: a leg's stamps are held in its in-flight entry. At its last point
 * it is settled: its segments are counted, and it is written if it was slow.
 * Some legs go on after their skb, to a read of TCP or to a guest's interrupt.
 * The socket or batch then keeps a copy of the first of those that wait there,
 * which waits longest. Where it can be wrong: a leg that vanishes with no drop
 * is never settled, and so is in no histogram.
 */
#ifndef TC_HELD_H
#define TC_HELD_H

#include "late.h"
#include "packet.h"

#define TC_HELD_STAMPS		12U
/* The rest are for the points after the skb. */
#define TC_HELD_IN_FLIGHT	(TC_HELD_STAMPS - 2)

struct tc_held_stamp {
	u64 tsc;
	u64 detail;
	u32 thread;
	u16 count;
	u8 point;
};

struct tc_held_leg {
	struct tc_record begin;
	struct tc_tuple tuple;
	u32 from_vm, to_vm;	/* the number of a backend's device, or 0 */
	u8 count;
	u8 counted;		/* the segments that end before this stamp are in the histograms */
	u8 written;		/* the stamps before this one are in the ring */
	u8 joined;		/* the segments that end at this stamp or later are to_vm's */
	bool slow;
	struct tc_held_stamp stamps[TC_HELD_STAMPS];
};

int tc_held_start(void);
/* No hook is attached. Safe without a start. */
void tc_held_free(void);
void tc_held_settle(struct tc_held_leg *leg);
/* Settles the leg, which may be NULL, and keeps a copy for this owner in the place of its last one. */
void tc_held_pass(struct tc_held_leg *leg, const void *owner);
/* NULL if the owner's copy is not of this leg. */
struct tc_held_leg *tc_held_waiting(const void *owner, u64 id);
/* Stamps the owner's copy, and settles it again. */
void tc_held_go_on(const void *owner, u64 id, u8 point, u64 tsc, u32 thread, u32 count);

static __always_inline void tc_held_empty(struct tc_held_leg *leg)
{
	leg->from_vm = 0;
	leg->to_vm = 0;
	leg->count = 0;
	leg->counted = 0;
	leg->written = 0;
	leg->joined = 0;
	leg->slow = false;
}

/* A fork has its parent's stamps already, and is written as a leg of its own. */
static __always_inline void tc_held_open(struct tc_held_leg *leg, u64 id, const struct tc_packet *packet,
					 u16 flags, u64 now)
{
	leg->begin = (struct tc_record){ now, id, TC_RECORD_BEGIN, packet->protocol, flags, packet->flow, packet->key };
	leg->tuple = *packet->tuple;
}

/* When there is no more room, the last slot keeps the newest stamp. */
static __always_inline void tc_held_add(struct tc_held_leg *leg, unsigned int room, u8 point, u64 tsc,
					u32 thread, u32 count, u64 detail)
{
	unsigned long slot = READ_ONCE(leg->count);

	if (unlikely(slot >= room)) {
		tc_count(stamps_unheld);
		slot = room - 1;
	}
	leg->stamps[slot] = (struct tc_held_stamp){ tsc, detail, thread, min_t(u32, count, U16_MAX), point };
	leg->count = slot + 1;
	local_inc((local_t *)&__this_cpu_read(tc_rings.page)->hits[point]);
	if (tc_point_wakes(point))
		tc_handed_over(tsc);
}

/* The handovers that a leg has as it enters are its own only if no packet was ahead of it in that run. */
static __always_inline void tc_held_entered(struct tc_held_leg *leg, u32 ahead, u32 from_vm)
{
	leg->from_vm = from_vm;
	leg->joined = U8_MAX;
	if (ahead)
		leg->count = 0;
}

/* A packet from one VM to another is the sender's until it has joined the receiver's queue. */
static __always_inline void tc_held_goes_to(struct tc_held_leg *leg, u32 to_vm)
{
	leg->to_vm = to_vm;
	leg->joined = leg->from_vm ? leg->count : 0;
}

#endif
