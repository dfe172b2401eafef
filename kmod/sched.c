// SPDX-License-Identifier: GPL-2.0-only
/* Who held the CPU, and what else makes time pass or jump: events that belong to no packet. */
#include "names.h"
#include "session.h"

/* The scheduler has interrupts off. */
static void tc_on_switch(void *hook, bool preempt, struct task_struct *prev, struct task_struct *next)
{
	__tc_ring_write(TC_RECORD_EVENT, TC_POINT_SCHED_SWITCH, next->pid, tc_now(),
			!preempt && tc_task_state(prev) != TASK_RUNNING, prev->pid, next->tgid);
	tc_name_task(prev);
}

/* sched_waking runs in the waker; sched_wakeup may run on the other CPU. */
static void tc_on_wake(void *hook, struct task_struct *task)
{
	tc_event(TC_POINT_SCHED_WAKE, task->pid, hardirq_count() ? 2 : !!in_serving_softirq(),
		 current->pid, task_cpu(task));
}

static void tc_on_throttle(const struct tc_hook *hook, const struct pt_regs *regs)
{
	tc_event(hook->points[0], tc_name_address(tc_argument(regs, 1)), 0, current->pid, 0);
}

static void tc_on_idle(void *hook, unsigned int state)
{
	tc_event(TC_POINT_CPU_IDLE, 0, state, 0, 0);
}

/* After a suspend, or a Xen guest's restore or migration, the TSC cannot be trusted to have kept time. */
static void tc_on_suspend_resume(void *hook, const char *action, int value, bool start)
{
	if (!start && !strcmp(action, "syscore_resume"))
		tc_event(TC_POINT_CLOCK_RESUME, 0, 0, 0, 0);
}

struct tc_hook tc_sched_hooks[] = {
	TC_TRACEPOINT("suspend_resume", tc_on_suspend_resume, BOUNDARY, .points = { TC_POINT_CLOCK_RESUME }),
	TC_TRACEPOINT("sched_switch", tc_on_switch, SCHED, .points = { TC_POINT_SCHED_SWITCH }),
	TC_TRACEPOINT("sched_waking", tc_on_wake, SCHED, .points = { TC_POINT_SCHED_WAKE }),
	TC_TRACEPOINT("cpu_idle", tc_on_idle, SCHED, .points = { TC_POINT_CPU_IDLE }),
	TC_FUNCTION("throttle_cfs_rq", tc_on_throttle, SCHED, .points = { TC_POINT_CGROUP_THROTTLE }),
	TC_FUNCTION("unthrottle_cfs_rq", tc_on_throttle, SCHED, .points = { TC_POINT_CGROUP_UNTHROTTLE }),
	{}
};
