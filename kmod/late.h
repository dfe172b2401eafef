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

static __always_inline void tc_check_wait(u64 from, u64 to)
{
	if (unlikely((s64)(to - from) > (s64)tc_settings.notable) && from)
		tc_rarely1(tc_late_stamp, to - from);
}

#endif
