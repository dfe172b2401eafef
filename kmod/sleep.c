// SPDX-License-Identifier: GPL-2.0-only
#include "sleep.h"
#include "stack.h"

/* Each CPU unwinds at most 100 stacks a second for each class of sleep, after a burst. Suspects have their own. */
#define TC_SLEEP_COST		(HZ / 100)
#define TC_SLEEP_BURST		32

struct tc_sleep_budget {
	unsigned long spent_until[TC_LENGTH_CLASSES + 1];
};

static DEFINE_PER_CPU(struct tc_sleep_budget, tc_sleep_budget);

/* Such a sleep was a wait for the packet, and to unwind it would only delay that. */
static bool tc_woken_by_packet(u64 now)
{
	const struct tc_record *last = __this_cpu_read(tc_rings.next);

	if (tc_is_always_on())
		return last == __this_cpu_read(tc_handed.next) && now - __this_cpu_read(tc_handed.tsc) < tc_settings.late;
	if (!last--)
		return false;
	return (last->type == TC_RECORD_STAMP || last->type == TC_RECORD_SOCKET) && tc_point_wakes(last->point) &&
	       now - last->tsc < tc_settings.late;
}

tc_rare void tc_sleep_was_long(struct task_struct *task, u64 now)
{
	const struct tc_sleeper *sleeper = tc_sleeper_of(task);
	bool blocked = (tc_task_state(task) & TASK_IDLE) == TASK_UNINTERRUPTIBLE;
	unsigned int class = TC_LENGTH_CLASSES;

	if (task == current || tc_task_on_cpu(task))
		return;
	if (!time_before(jiffies, READ_ONCE(sleeper->suspect_until))) {
		if (!blocked && (task->flags & TC_WORKER_FLAGS || tc_woken_by_packet(now)))
			return;
		class = tc_length_class(now - READ_ONCE(sleeper->left), tc_settings.late);
	}
	if (tc_afford(&this_cpu_ptr(&tc_sleep_budget)->spent_until[class], TC_SLEEP_COST, TC_SLEEP_BURST))
		tc_ring_write(TC_RECORD_EVENT, TC_POINT_THREAD_SLEPT, tc_stack_of_task(task), now, blocked, task->pid, 0);
	else
		tc_count(stacks_skipped);
}

void tc_sleep_reset(void)
{
	int cpu, class;

	for_each_possible_cpu(cpu)
		for (class = 0; class <= TC_LENGTH_CLASSES; class++)
			per_cpu(tc_sleep_budget, cpu).spent_until[class] = jiffies;
}
