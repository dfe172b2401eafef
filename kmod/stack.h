/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Kernel stacks, as numbers. Finding a function's name takes microseconds, too
 * long for the contexts that we unwind in. So each address gets a frame number,
 * a stack is a name made of those, and the frames are named later, in the
 * recorder's own time. No address reaches a ring.
 */
#ifndef TC_STACK_H
#define TC_STACK_H

#include <linux/sched.h>

int tc_stack_init(void);
void tc_stack_uninit(void);
void tc_stack_reset(void);
/* Each gives an event's id, and needs interrupts off. The task must not be running. */
u64 tc_stack_of_task(struct task_struct *task);
u64 tc_stack_at(struct pt_regs *regs);
u64 tc_stack_of_function(const void *function);
/* Names those in use, each once a second and at the last call. May sleep. One caller at a time. */
void tc_stack_name_frames(bool last);

#endif
