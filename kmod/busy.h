/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What a CPU was running.
 *
 * The problem: a timer for each packet would cost exits in a guest, and spoil
 * idle states. The choice: a busy CPU has a tick anyway, so that is when we
 * look. With interrupts off the tick comes late, and finds the function that
 * turns them on again. It cannot interrupt an interrupt, so handlers are timed.
 * Only a softirq on an idle CPU may have no tick, and gets a timer in its place,
 * once such a softirq has been late. Where it can be wrong: a pause of the whole
 * machine also makes the tick late, and a nohz_full CPU has next to none.
 */
#ifndef TC_BUSY_H
#define TC_BUSY_H

#include <linux/hrtimer.h>

#include "hook.h"
#include "late.h"

struct tc_cpu {
	bool watched;		/* its scheduler is recorded */
	bool timing;		/* the timer was started in this poll */
	unsigned int irqs;	/* at the last tick */
	u64 switched, ticked, sampled;
	struct {
		u64 entered;
		u64 since, spent;	/* in handlers */
		const void *function;
	} handler;
	struct {
		const void *function;
		u64 entered;
	} callback;		/* of the timer wheel */
	struct hrtimer timer;
};

DECLARE_PER_CPU(struct tc_cpu, tc_cpu);

extern struct tc_hook tc_busy_hooks[], tc_irq_hooks[];

void tc_busy_start(void);
void tc_busy_tend(void);
void tc_busy_stop(void);
tc_rare void tc_busy_start_timer(void);
tc_rare void tc_busy_stop_timer(void);

/* A traced packet has come in. Needs interrupts off. */
static __always_inline void __tc_busy_received(void)
{
	if (unlikely(tc_alert.tickless) && is_idle_task(current))
		tc_rarely0(tc_busy_start_timer);
}

static __always_inline void tc_busy_polled(void)
{
	if (unlikely(__this_cpu_read(tc_cpu.timing)))
		tc_rarely0(tc_busy_stop_timer);
}

#endif
