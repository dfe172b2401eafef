// SPDX-License-Identifier: GPL-2.0-only
/*
 * Compile probes, never linked. Distributions backport, so a version number
 * says little. Each probe stands under a #line that names it, and features.sh
 * defines that name unless the compiler finds an error there.
 */
#include <linux/ftrace.h>
#include <linux/sched.h>
#include <linux/skbuff.h>

/* 5.11, "ftrace: Have the callbacks receive a struct ftrace_regs instead of pt_regs" */
#line 1 "TC_HAVE_FTRACE_REGS"
void tc_callback(unsigned long a, unsigned long b, struct ftrace_ops *c, struct ftrace_regs *d);
ftrace_func_t tc_ftrace_regs = tc_callback;

/* 5.17, "net: skb: introduce kfree_skb_reason()" */
#line 1 "TC_HAVE_DROP_REASON"
int tc_drop_reason = SKB_DROP_REASON_NOT_SPECIFIED;

/* 5.14, "sched: Change task_struct::state" */
#line 1 "TC_HAVE_TASK_STATE"
int tc_task_state = offsetof(struct task_struct, __state);
