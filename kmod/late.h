/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What has been late. Evidence that costs something is gathered for a while
 * after a packet's stamp has come long after the one before.
 */
#ifndef TC_LATE_H
#define TC_LATE_H

#include "ring.h"
#include "settings.h"
#include "table.h"

/* Threads whose ids share a slot may hide each other's sleeps. */
struct tc_sleeper {
	u64 left;			/* when it last went to sleep */
	unsigned long suspect_until;	/* jiffies: it has taken a late stamp */
} ____cacheline_aligned;

struct tc_alert {
	bool on;
	bool tickless;			/* a late stamp was taken where no tick may come */
	unsigned long until, tickless_until;
};

extern struct tc_alert tc_alert;
extern struct tc_table tc_sleepers;

int tc_late_init(void);
void tc_late_uninit(void);
void tc_late_reset(void);
void tc_late_expire(void);
void tc_late_alert(void);
tc_rare void tc_late_stamp(u64 waited);

static __always_inline struct tc_sleeper *tc_sleeper_of(const struct task_struct *task)
{
	return (struct tc_sleeper *)tc_sleepers.start + (task->pid & (tc_sizes.threads - 1));
}

/* Whether a thread is about to be woken for a packet that has come to this point. */
static __always_inline bool tc_point_wakes(u8 point)
{
	return point == TC_POINT_SOCKET_ENQUEUE || point == TC_POINT_TAP_ENQUEUE || point == TC_POINT_VHOST_SIGNAL ||
	       point == TC_POINT_VCPU_INTERRUPT;
}

/* For such a stamp that is not written: its time, and where it would have been in the ring. */
struct tc_handed {
	u64 tsc;
	const struct tc_record *next;
};

DECLARE_PER_CPU(struct tc_handed, tc_handed);

static __always_inline void tc_handed_over(u64 tsc)
{
	__this_cpu_write(tc_handed.tsc, tsc);
	__this_cpu_write(tc_handed.next, __this_cpu_read(tc_rings.next));
}

/* A budget, in jiffies. CPUs that share one may now and then both spend the same part of it. */
static inline bool tc_afford(unsigned long *spent_until, unsigned long cost, unsigned int burst)
{
	unsigned long now = jiffies, until = READ_ONCE(*spent_until);

	if (time_after(until, now + burst * cost))
		return false;
	WRITE_ONCE(*spent_until, (time_after(until, now) ? until : now) + cost);
	return true;
}

/* Each class is four times as long as the one before, so that a crowd of short waits cannot use up a stall's share. */
#define TC_LENGTH_CLASSES 4

static inline unsigned int tc_length_class(u64 length, u64 least)
{
	return min(ilog2(length / least | 1) / 2, TC_LENGTH_CLASSES - 1);
}

static __always_inline void tc_check_wait(u64 from, u64 to)
{
	if (unlikely((s64)(to - from) > (s64)tc_settings.notable) && from)
		tc_rarely1(tc_late_stamp, to - from);
}

#endif
