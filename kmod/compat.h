/* SPDX-License-Identifier: GPL-2.0-only */
/* Every difference between kernels. features.c names the change behind each TC_HAVE_. */
#ifndef TC_COMPAT_H
#define TC_COMPAT_H

#include <linux/filter.h>
#include <linux/ftrace.h>
#include <linux/hrtimer.h>
#include <linux/netdevice.h>
#include <linux/sched.h>
#include <linux/stacktrace.h>
#include <linux/uaccess.h>

#include "tc_features.h"

#undef pr_fmt
#define pr_fmt(format) KBUILD_MODNAME ": " format

#ifndef CONFIG_X86_64
#error "Time Capsule reads the TSC, so it needs x86-64"
#endif

/* Our tracepoint handlers leave out the trailing arguments, which differ between kernels. */
#if defined(CONFIG_CFI_CLANG) || defined(CONFIG_CFI)
#error "Time Capsule does not run on kernels with control flow integrity checks"
#endif

/* On x86, struct ftrace_regs wraps a struct pt_regs. */
#ifdef TC_HAVE_FTRACE_REGS
#define tc_ftrace_regs ftrace_regs
#else
#define tc_ftrace_regs pt_regs
#endif

/* 5.11, "ftrace/x86: Allow for arguments to be passed in to ftrace_regs by default" */
#ifdef CONFIG_HAVE_DYNAMIC_FTRACE_WITH_ARGS
#define TC_FTRACE_FLAGS 0
#else
#define TC_FTRACE_FLAGS FTRACE_OPS_FL_SAVE_REGS
#endif

#ifdef TC_HAVE_TASK_STATE
#define tc_task_state(task) READ_ONCE((task)->__state)
#else
#define tc_task_state(task) READ_ONCE((task)->state)
#endif

/* Without reasons, the tracepoint's third argument is whatever the register held. */
#ifdef TC_HAVE_DROP_REASON
#define tc_drop_reason(reason) (reason)
#else
#define tc_drop_reason(reason) 0
#endif

#ifdef TC_HAVE_NETFILTER_DROP
#define tc_is_netfilter_drop(reason) ((reason) == SKB_DROP_REASON_NETFILTER_DROP)
#else
#define tc_is_netfilter_drop(reason) false
#endif

/* 6.1, "net: skb: export skb drop reaons to user by TRACE_DEFINE_ENUM" */
#ifdef DEFINE_DROP_REASON
#define TC_DROP_REASON_NAME(name) \
	[SKB_DROP_REASON_##name] = #name,
#define TC_DROP_REASON_NAMES DEFINE_DROP_REASON(TC_DROP_REASON_NAME, TC_DROP_REASON_NAME)
#else
#define TC_DROP_REASON_NAMES "NOT_SPECIFIED"
#endif

/* 5.15, "bpf: Refactor BPF_PROG_RUN into a function" */
#ifdef BPF_PROG_RUN
#define bpf_prog_run(prog, ctx) BPF_PROG_RUN(prog, ctx)
#endif

/* 5.17, "net: move gro definitions to include/net/gro.h" */
#ifndef NAPI_GRO_CB
#include <net/gro.h>
#endif

/* 6.4, "vhost: use vhost_tasks for worker threads" */
#ifdef PF_USER_WORKER
#define TC_WORKER_FLAGS (PF_KTHREAD | PF_USER_WORKER)
#else
#define TC_WORKER_FLAGS PF_KTHREAD
#endif

#ifndef TC_HAVE_PROC_OPS
#define proc_ops	file_operations
#define proc_open	open
#define proc_release	release
#define proc_ioctl	unlocked_ioctl
#define proc_mmap	mmap
#define proc_poll	poll
#define proc_lseek	llseek
#endif

#ifndef TC_HAVE_TRACEPOINT_PTR
#define tracepoint_ptr_deref(pointer) (*(pointer))
#endif

#if !defined(TC_HAVE_COPY_NOFAULT) && !defined(copy_from_kernel_nofault)
#define copy_from_kernel_nofault probe_kernel_read
#endif

#ifndef TC_HAVE_STACK_TRACE_SAVE
#define stack_trace_save(entries, size, skip) 0
#endif

#ifdef CONFIG_SMP
#define tc_task_on_cpu(task) READ_ONCE((task)->on_cpu)
#else
#define tc_task_on_cpu(task) false
#endif

#ifdef TC_HAVE_HARD_TIMERS
#define TC_TIMER_MODE HRTIMER_MODE_REL_PINNED_HARD
#else
#define TC_TIMER_MODE HRTIMER_MODE_REL_PINNED
#endif

#ifndef TC_HAVE_HRTIMER_SETUP
static inline void hrtimer_setup(struct hrtimer *timer, enum hrtimer_restart (*function)(struct hrtimer *),
				 clockid_t clock, enum hrtimer_mode mode)
{
	hrtimer_init(timer, clock, mode);
	timer->function = function;
}
#define tc_timer_function(timer) ((timer)->function)
#else
#define tc_timer_function(timer) ACCESS_PRIVATE(timer, function)
#endif

#ifdef TC_HAVE_NAPI_FLUSH_TIMEOUT
#define tc_flush_timeout(napi) READ_ONCE((napi)->gro_flush_timeout)
#else
#define tc_flush_timeout(napi) READ_ONCE((napi)->dev->gro_flush_timeout)
#endif

/* Packets that wait for the qdisc's lock. */
#ifdef TC_HAVE_QDISC_DEFER
#define tc_qdisc_deferred(qdisc) atomic_long_read(&(qdisc)->defer_count)
#else
#define tc_qdisc_deferred(qdisc) 0
#endif

/* Some drivers leave only a cookie in the skb, from which they work the time out when asked. */
static inline ktime_t tc_receive_stamp(const struct sk_buff *skb)
{
#ifdef TC_HAVE_NETDEV_TSTAMP
	if (skb_shinfo(skb)->tx_flags & SKBTX_HW_TSTAMP_NETDEV)
		return netdev_get_tstamp(skb->dev, &skb_shinfo(skb)->hwtstamps, false);
#endif
	return skb_shinfo(skb)->hwtstamps.hwtstamp;
}

/* For a hot function's buffer that is always written before it is read. */
#if __has_attribute(__uninitialized__)
#define tc_uninitialized __attribute__((__uninitialized__))
#else
#define tc_uninitialized
#endif

#endif
