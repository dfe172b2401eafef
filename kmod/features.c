// SPDX-License-Identifier: GPL-2.0-only
/*
 * Compile probes, never linked. Distributions backport, so a version number
 * says little. Each probe stands under a #line that names it, and features.sh
 * defines that name unless the compiler finds an error there.
 */
#include <linux/version.h>

#ifdef RHEL_RELEASE_CODE
#define TC_TOO_OLD (RHEL_RELEASE_CODE < RHEL_RELEASE_VERSION(8, 4))
#else
#define TC_TOO_OLD (LINUX_VERSION_CODE < KERNEL_VERSION(5, 10, 0))
#endif
#if TC_TOO_OLD
#error "Time Capsule needs Linux 5.10 or later, or RHEL 8.4 or later"
#endif

#include <linux/ftrace.h>
#include <linux/hrtimer.h>
#include <linux/proc_fs.h>
#include <linux/sched.h>
#include <linux/skbuff.h>
#include <linux/stacktrace.h>
#include <linux/tracepoint.h>
#include <linux/uaccess.h>
#include <net/icmp.h>
#include <net/sch_generic.h>
#include <net/tcp.h>
#include <net/udp.h>
#include <trace/events/irq.h>
#include <trace/events/napi.h>
#include <trace/events/net.h>
#include <trace/events/power.h>
#include <trace/events/sched.h>
#include <trace/events/skb.h>
#include <trace/events/tcp.h>
#include <trace/events/timer.h>

/* 5.11, "ftrace: Have the callbacks receive a struct ftrace_regs instead of pt_regs" */
#line 1 "TC_HAVE_FTRACE_REGS"
void tc_callback(unsigned long a, unsigned long b, struct ftrace_ops *c, struct ftrace_regs *d);
ftrace_func_t tc_ftrace_regs = tc_callback;

/* 5.17, "net: skb: introduce kfree_skb_reason()" */
#line 1 "TC_HAVE_DROP_REASON"
int tc_drop_reason = SKB_DROP_REASON_NOT_SPECIFIED;

/* 5.18, "net: netfilter: use kfree_drop_reason() for NF_DROP" */
#line 1 "TC_HAVE_NETFILTER_DROP"
int tc_netfilter_drop = SKB_DROP_REASON_NETFILTER_DROP;

/* 5.14, "sched: Change task_struct::state" */
#line 1 "TC_HAVE_TASK_STATE"
int tc_task_state = sizeof(((struct task_struct *)0)->__state);

/* 5.6, "proc: decouple proc from VFS with "struct proc_ops"" */
#line 1 "TC_HAVE_PROC_OPS"
int tc_proc_ops = sizeof(struct proc_ops);

/* 4.19, "tracepoint: Fix tracepoint array element size mismatch" */
#line 1 "TC_HAVE_TRACEPOINT_PTR"
int tc_tracepoint_ptr = sizeof(&tracepoint_ptr_deref);

/* 5.2, "stacktrace: Provide helpers for common stack trace operations" */
#line 1 "TC_HAVE_STACK_TRACE_SAVE"
int tc_stack_trace_save = sizeof(&stack_trace_save);

/* 5.8, "maccess: rename probe_kernel_{read,write} to copy_{from,to}_kernel_nofault" */
#line 1 "TC_HAVE_COPY_NOFAULT"
int tc_copy_nofault = sizeof(&copy_from_kernel_nofault);

/* 6.19, "net: dev_queue_xmit() llist adoption" */
#line 1 "TC_HAVE_QDISC_DEFER"
int tc_qdisc_defer = sizeof(((struct Qdisc *)0)->defer_count);

/* 5.4, "hrtimer: Introduce HARD expiry mode" */
#line 1 "TC_HAVE_HARD_TIMERS"
int tc_hard_timers = HRTIMER_MODE_REL_PINNED_HARD;

/* 6.13, "hrtimers: Introduce hrtimer_setup() to replace hrtimer_init()" */
#line 1 "TC_HAVE_HRTIMER_SETUP"
int tc_hrtimer_setup = sizeof(&hrtimer_setup);

/* 6.13, "net: napi: Make gro_flush_timeout per-NAPI" */
#line 1 "TC_HAVE_NAPI_FLUSH_TIMEOUT"
int tc_napi_flush_timeout = sizeof(((struct napi_struct *)0)->gro_flush_timeout);

/* 5.19, "ptp: Support late timestamp determination" */
#line 1 "TC_HAVE_NETDEV_TSTAMP"
int tc_netdev_tstamp = SKBTX_HW_TSTAMP_NETDEV;
