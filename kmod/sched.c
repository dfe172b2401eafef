// SPDX-License-Identifier: GPL-2.0-only
#include <linux/cgroup.h>
#include <linux/uaccess.h>

#include "busy.h"
#include "names.h"
#include "sched.h"
#include "sleep.h"

#define TC_CGROUP_PATH_LEN 256

/* The run queues that a CPU has last been asked to throttle, and to unthrottle. */
struct tc_asked {
	const void *queues[2];
};

static DEFINE_PER_CPU(struct tc_asked, tc_asked);

int tc_sched_start(const struct tc_config *config)
{
	static DECLARE_BITMAP(cpus, TC_MAX_CPUS);
	int cpu;

	bitmap_fill(cpus, TC_MAX_CPUS);
	if (config->sched_cpus && copy_from_user(cpus, u64_to_user_ptr(config->sched_cpus), sizeof(cpus)))
		return -EFAULT;
	for_each_possible_cpu(cpu) {
		per_cpu(tc_cpu.watched, cpu) = cpu < TC_MAX_CPUS && test_bit(cpu, cpus);
		per_cpu(tc_asked, cpu) = (struct tc_asked){};
	}
	return 0;
}

/* The scheduler has interrupts off. */
TC_HANDLER(tc_on_switch, (void *hook, bool preempt, struct task_struct *prev, struct task_struct *next),
	   (hook, preempt, prev, next))
{
	bool sleeps;
	u64 now;

	if (!__this_cpu_read(tc_cpu.watched))
		return;
	now = tc_now();
	__this_cpu_write(tc_cpu.switched, now);
	sleeps = !preempt && tc_task_state(prev) != TASK_RUNNING;
	if (sleeps)
		WRITE_ONCE(tc_sleeper_of(prev)->left, now);
	__tc_ring_write(TC_RECORD_EVENT, TC_POINT_SCHED_SWITCH, next->pid, now, sleeps, prev->pid, next->tgid);
	tc_name_task(prev);
}

/* sched_waking runs in the waker, with interrupts off; sched_wakeup may run on the other CPU. */
TC_HANDLER(tc_on_wake, (void *hook, struct task_struct *task), (hook, task))
{
	u64 now;

	if (!__this_cpu_read(tc_cpu.watched) && !per_cpu(tc_cpu.watched, task_cpu(task)))
		return;
	now = tc_now();
	tc_sleep_ends(task, now);
	tc_ring_write(TC_RECORD_EVENT, TC_POINT_SCHED_WAKE, task->pid, now,
		      hardirq_count() ? 2 : !!in_serving_softirq(), current->pid, task_cpu(task));
}

/* The scheduler may yet decline, and newer ones ask whenever a slice of the quota runs out. */
static void tc_on_throttle_asked(const struct tc_hook *hook, const struct pt_regs *regs)
{
	__this_cpu_write(tc_asked.queues[hook->argument], tc_argument(regs, 1));
}

#ifdef CONFIG_CGROUP_SCHED
/*
 * A task group begins with its cgroup's state, which is only compared with those
 * of the current task. cgroup_path() takes a lock, which we must not under the
 * run queue's. Without it a rename may free a name, so names are read with care.
 */
static noinline void tc_name_cgroup(u32 key, const void *group)
{
	char path[TC_CGROUP_PATH_LEN] = {}, *start = path + sizeof(path) - 1;
	const struct cgroup_subsys_state *state;

	rcu_read_lock();
	state = task_css(current, cpu_cgrp_id);
	while (state && state != group)
		state = state->parent;
	for (; state && state->parent; state = state->parent) {
		const char *name = (__force const char *)READ_ONCE(state->cgroup->kn->name);
		int length = 0;
		char letter;

		while (length < start - path && !copy_from_kernel_nofault(&letter, name + length, 1) && letter)
			length++;
		if (length == start - path || copy_from_kernel_nofault(start - length, name, length))
			break;
		start -= length + 1;
		*start = '/';
	}
	rcu_read_unlock();
	if (*start)
		tc_name_write(TC_NAME_CGROUP, key, 0, start, strlen(start) + 1);
}
#else
static void tc_name_cgroup(u32 key, const void *group) {}
#endif

/* It goes ahead. This runs for the group, and then for each below it. */
static void tc_on_throttle(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const void *queue = this_cpu_xchg(tc_asked.queues[hook->argument], NULL);
	u32 tag;

	if (!queue)
		return;
	tag = tc_name_address(queue);
	tc_event(hook->points[hook->argument], tag, 0, current->pid, 0);
	if (!hook->argument && tc_name_due(TC_NAME_CGROUP, tag, 0))
		tc_name_cgroup(tag, tc_argument(regs, 1));
}

TC_HANDLER(tc_on_idle, (void *hook, unsigned int state), (hook, state))
{
	if (__this_cpu_read(tc_cpu.watched))
		tc_event(TC_POINT_CPU_IDLE, 0, state, 0, 0);
}

/* After a suspend, or a Xen guest's restore or migration, the TSC cannot be trusted to have kept time. */
TC_HANDLER(tc_on_suspend_resume, (void *hook, const char *action, int value, bool start),
	   (hook, action, value, start))
{
	if (!start && !strcmp(action, "syscore_resume"))
		tc_event(TC_POINT_CLOCK_RESUME, 0, 0, 0, 0);
}

/* A throttle whose end cannot be seen would be taken to last, so each point needs all four hooks. */
#define TC_THROTTLING(unthrottle) \
	.argument = unthrottle, .needed = true, .points = { TC_POINT_CGROUP_THROTTLE, TC_POINT_CGROUP_UNTHROTTLE }

struct tc_hook tc_sched_hooks[] = {
	TC_TRACEPOINT("suspend_resume", "char,_,number", tc_on_suspend_resume, BOUNDARY, .points = { TC_POINT_CLOCK_RESUME }),
	TC_TRACEPOINT("sched_switch", "number,task_struct,task_struct", tc_on_switch, SCHED, .points = { TC_POINT_SCHED_SWITCH }),
	TC_TRACEPOINT("sched_waking", "task_struct", tc_on_wake, SCHED, .points = { TC_POINT_SCHED_WAKE }),
	{ .groups = TC_GROUP_STACKS, .points = { TC_POINT_THREAD_SLEPT } },
	TC_TRACEPOINT("cpu_idle", "number", tc_on_idle, SCHED, .points = { TC_POINT_CPU_IDLE }),
	TC_FUNCTION("throttle_cfs_rq", "~cfs_rq", tc_on_throttle_asked, SCHED, TC_THROTTLING(0)),
	TC_FUNCTION("tg_throttle_down", "-", tc_on_throttle, SCHED, TC_THROTTLING(0)),
	TC_FUNCTION("unthrottle_cfs_rq", "~cfs_rq", tc_on_throttle_asked, SCHED, TC_THROTTLING(1)),
	TC_FUNCTION("tg_unthrottle_up", "-", tc_on_throttle, SCHED, TC_THROTTLING(1)),
	{}
};
