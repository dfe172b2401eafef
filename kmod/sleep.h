/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What a thread slept on. Its stack is taken as it is woken, when the length of
 * the sleep is known and the stack is still there, so short sleeps cost nothing.
 */
#ifndef TC_SLEEP_H
#define TC_SLEEP_H

#include "late.h"

void tc_sleep_reset(void);
tc_rare void tc_sleep_was_long(struct task_struct *task, u64 now);

/* The waker holds the task's pi_lock. */
static __always_inline void tc_sleep_ends(struct task_struct *task, u64 now)
{
	if (unlikely((s64)(now - READ_ONCE(tc_sleeper_of(task)->left)) > (s64)tc_settings.late))
		tc_rarely2(tc_sleep_was_long, task, now);
}

#endif
