// SPDX-License-Identifier: GPL-2.0-only
#include <linux/interrupt.h>
#include <linux/kernel_stat.h>
#include <asm/irq_regs.h>

#include "busy.h"
#include "names.h"
#include "stack.h"

/* So many interrupts in a second are a storm. */
#define TC_STORM 50000

DEFINE_PER_CPU(struct tc_cpu, tc_cpu);

static bool tc_irqs_suspected, tc_irqs_timed;

static u64 tc_tick_cycles(void)
{
	return tsc_khz * 1000ULL / HZ;
}

/* The sample stands for the time from `since`. */
static void tc_busy_write(struct tc_cpu *cpu, u64 stack, u16 mode, u64 since, u64 now)
{
	cpu->sampled = now;
	tc_ring_write(TC_RECORD_EVENT, TC_POINT_CPU_SAMPLE, stack, now, mode, current->pid, now - since);
	tc_name_task(current);
}

/* In a timer's interrupt: what that has interrupted. */
static void tc_busy_sample(struct tc_cpu *cpu, bool overdue, u64 since, u64 now)
{
	struct pt_regs *regs = get_irq_regs();
	u16 mode = TC_MODE_KERNEL;

	if (!regs)
		return;
	if (user_mode(regs))
		mode = TC_MODE_USER;
	else if (in_serving_softirq())
		mode = TC_MODE_SOFTIRQ;
	else if (current->flags & PF_VCPU)
		mode = TC_MODE_GUEST;
	if (mode == TC_MODE_USER || mode == TC_MODE_GUEST) {
		tc_busy_write(cpu, 0, mode, since, now);
		return;
	}
	mode |= (overdue ? TC_MODE_IRQS_OFF : 0) | (need_resched() ? TC_MODE_UNPREEMPTED : 0) |
		(softirq_count() >= SOFTIRQ_DISABLE_OFFSET ? TC_MODE_SOFTIRQS_OFF : 0);
	tc_busy_write(cpu, tc_stack_at(regs), mode, since, now);
}

/* While nothing is late, only a task that has had the CPU for a whole tick is looked at. */
static void tc_on_tick(const struct tc_hook *hook, const struct pt_regs *regs)
{
	struct tc_cpu *cpu = this_cpu_ptr(&tc_cpu);
	u64 now = tc_now(), tick = tc_tick_cycles(), before = cpu->ticked;
	u64 since = max3(cpu->switched, cpu->sampled, before);
	unsigned int irqs = kstat_cpu_irqs_sum(smp_processor_id()) - cpu->irqs;
	bool idle = is_idle_task(current), overdue;

	cpu->ticked = now;
	cpu->irqs += irqs;
	if (!cpu->watched || !before || !hardirq_count() || (idle && !in_serving_softirq()))
		return;
	overdue = !idle && (s64)(now - since) > (s64)(tick + tc_settings.late);
	if (overdue)
		tc_late_alert();
	if (!READ_ONCE(tc_irqs_suspected) && (overdue || (irqs > TC_STORM / HZ && now - before < 2 * tick)))
		WRITE_ONCE(tc_irqs_suspected, true);
	if (!overdue && (s64)(now - since) > (s64)tick)
		since = now - tick;
	if (READ_ONCE(tc_alert.on) || (!idle && before > cpu->switched))
		tc_busy_sample(cpu, overdue, since, now);
}

static enum hrtimer_restart tc_on_timer(struct hrtimer *timer)
{
	struct tc_cpu *cpu = this_cpu_ptr(&tc_cpu);
	u64 now = tc_now();

	/* A CPU that goes offline hands its timers to another. */
	if (timer != &cpu->timer || !cpu->timing || !in_serving_softirq())
		return HRTIMER_NORESTART;
	if (now - cpu->ticked >= tc_tick_cycles())
		tc_busy_sample(cpu, false, cpu->sampled, now);
	hrtimer_forward_now(timer, TICK_NSEC);
	return HRTIMER_RESTART;
}

tc_rare void tc_busy_start_timer(void)
{
	struct tc_cpu *cpu = this_cpu_ptr(&tc_cpu);

	if (cpu->timing || !cpu->watched)
		return;
	cpu->timing = true;
	cpu->sampled = tc_now();
	hrtimer_start(&cpu->timer, tc_settings.late_ns, TC_TIMER_MODE);
}

tc_rare void tc_busy_stop_timer(void)
{
	__this_cpu_write(tc_cpu.timing, false);
	hrtimer_try_to_cancel(this_cpu_ptr(&tc_cpu.timer));
}

static __always_inline void tc_handler_begins(const void *function)
{
	__this_cpu_write(tc_cpu.handler.function, function);
	__this_cpu_write(tc_cpu.handler.entered, tc_now());
}

/* One long handler, or a storm of them that has left the CPU less than half of its time. */
static tc_rare void tc_handlers_took_long(u64 now)
{
	struct tc_cpu *cpu = this_cpu_ptr(&tc_cpu);
	u64 since = cpu->handler.entered;

	if (2 * cpu->handler.spent >= now - cpu->handler.since)
		since = cpu->handler.since;
	if (cpu->watched && now - since > tc_settings.late)
		tc_busy_write(cpu, tc_stack_of_function(cpu->handler.function), TC_MODE_INTERRUPT, since, now);
	cpu->handler.since = now;
	cpu->handler.spent = 0;
}

static __always_inline void tc_handler_ends(void)
{
	u64 now = tc_now(), entered = __this_cpu_read(tc_cpu.handler.entered);

	if (!entered)
		return;
	__this_cpu_add(tc_cpu.handler.spent, now - entered);
	if (unlikely(__this_cpu_read(tc_cpu.handler.spent) > tc_settings.late))
		tc_rarely1(tc_handlers_took_long, now);
	__this_cpu_write(tc_cpu.handler.entered, 0);
}

TC_HANDLER(tc_on_irq, (void *hook, int irq, struct irqaction *action), (hook, irq, action))
{
	tc_handler_begins(action->handler);
}

TC_HANDLER(tc_on_irq_end, (void *hook), (hook))
{
	if (hardirq_count())
		tc_handler_ends();
}

/* Some timers run in a softirq, where the tick sees them. */
TC_HANDLER(tc_on_hrtimer, (void *hook, struct hrtimer *timer), (hook, timer))
{
	if (hardirq_count())
		tc_handler_begins(tc_timer_function(timer));
}

TC_HANDLER(tc_on_callback, (void *hook, struct timer_list *timer), (hook, timer))
{
	__this_cpu_write(tc_cpu.callback.function, READ_ONCE(timer->function));
	__this_cpu_write(tc_cpu.callback.entered, tc_now());
}

/* A timer that wakes an idle CPU runs before the tick is back, so no sample falls into it. */
TC_HANDLER(tc_on_callback_end, (void *hook), (hook))
{
	struct tc_cpu *cpu = this_cpu_ptr(&tc_cpu);
	u64 since = max(cpu->callback.entered, cpu->sampled), now = tc_now();

	if (cpu->watched && cpu->callback.entered && is_idle_task(current) &&
	    (s64)(now - since) > (s64)(tc_tick_cycles() + tc_settings.late))
		tc_busy_write(cpu, tc_stack_of_function(cpu->callback.function), TC_MODE_SOFTIRQ, since, now);
	cpu->callback.entered = 0;
}

struct tc_hook tc_busy_hooks[] = {
	TC_FUNCTION("update_process_times", "-", tc_on_tick, STACKS, .points = { TC_POINT_CPU_SAMPLE }),
	TC_TRACEPOINT("hrtimer_expire_exit", "-", tc_on_irq_end, STACKS),
	TC_TRACEPOINT("hrtimer_expire_entry", "hrtimer", tc_on_hrtimer, STACKS),
	TC_TRACEPOINT("timer_expire_exit", "-", tc_on_callback_end, STACKS),
	TC_TRACEPOINT("timer_expire_entry", "timer_list", tc_on_callback, STACKS),
	{}
};

/* These would cost every packet, so they wait until a tick has been late or has seen a storm. */
struct tc_hook tc_irq_hooks[] = {
	TC_TRACEPOINT("irq_handler_exit", "-", tc_on_irq_end, STACKS),
	TC_TRACEPOINT("irq_handler_entry", "_,irqaction", tc_on_irq, STACKS),
	{}
};

void tc_busy_tend(void)
{
	if (tc_irqs_timed || !READ_ONCE(tc_irqs_suspected))
		return;
	tc_irqs_timed = true;
	tc_hooks_attach(tc_irq_hooks, tc_settings.groups);
}

void tc_busy_start(void)
{
	int number;

	tc_irqs_suspected = false;
	tc_irqs_timed = false;
	for_each_possible_cpu(number) {
		struct tc_cpu *cpu = per_cpu_ptr(&tc_cpu, number);

		memset(cpu, 0, offsetof(struct tc_cpu, timer));
		hrtimer_setup(&cpu->timer, tc_on_timer, CLOCK_MONOTONIC, TC_TIMER_MODE);
	}
}

/* No hook is attached. */
void tc_busy_stop(void)
{
	int number;

	for_each_possible_cpu(number)
		hrtimer_cancel(per_cpu_ptr(&tc_cpu.timer, number));
}
