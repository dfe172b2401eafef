// SPDX-License-Identifier: GPL-2.0-only
/* Keeps the first CPU busy for 120 ms in every 400, in the kind of context that `how` names. */
#include <linux/delay.h>
#include <linux/hrtimer.h>
#include <linux/kthread.h>
#include <linux/module.h>
#include <linux/timer.h>
#include <linux/version.h>
#include <linux/workqueue.h>
#include <asm/tsc.h>

static char how[16];
module_param_string(how, how, sizeof(how), 0644);

static struct task_struct *thread;
static struct timer_list timer;
static struct hrtimer hrtimer;

static __always_inline void spin(void)
{
	u64 end = rdtsc() + 120ULL * tsc_khz;

	while (rdtsc() < end)
		barrier();
}

/* Outside the compiler's sight, so that these keep their names and are not merged. */
#define STALL(name, argument) static __attribute__((noipa)) void stall_##name(argument)

STALL(interrupts, void)
{
	local_irq_disable();
	spin();
	local_irq_enable();
}

STALL(softirqs, void)
{
	local_bh_disable();
	spin();
	local_bh_enable();
}

STALL(preemption, void)
{
	preempt_disable();
	spin();
	preempt_enable();
}

STALL(timer, struct timer_list *unused)
{
	spin();
}

STALL(work, struct work_struct *unused)
{
	preempt_disable();
	spin();
	preempt_enable();
}

static DECLARE_WORK(work, stall_work);

static enum hrtimer_restart stall_hrtimer(struct hrtimer *unused)
{
	spin();
	return HRTIMER_NORESTART;
}

static int stalls(void *unused)
{
	while (!kthread_should_stop()) {
		if (sysfs_streq(how, "interrupts"))
			stall_interrupts();
		else if (sysfs_streq(how, "softirqs"))
			stall_softirqs();
		else if (sysfs_streq(how, "preemption"))
			stall_preemption();
		else if (sysfs_streq(how, "timer"))
			mod_timer(&timer, jiffies + 2);
		else if (sysfs_streq(how, "work"))
			schedule_work_on(0, &work);
		else if (sysfs_streq(how, "hrtimer"))
			hrtimer_start(&hrtimer, ms_to_ktime(1), HRTIMER_MODE_REL_PINNED);
		msleep(400 - jiffies_to_msecs(jiffies) % 400);
	}
	return 0;
}

static int __init stall_init(void)
{
	timer_setup(&timer, stall_timer, TIMER_PINNED);
#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 13, 0)
	hrtimer_setup(&hrtimer, stall_hrtimer, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED);
#else
	hrtimer_init(&hrtimer, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED);
	hrtimer.function = stall_hrtimer;
#endif
	thread = kthread_create(stalls, NULL, "stalls");
	if (IS_ERR(thread))
		return PTR_ERR(thread);
	kthread_bind(thread, 0);
	wake_up_process(thread);
	return 0;
}
module_init(stall_init);

static void __exit stall_exit(void)
{
	kthread_stop(thread);
	timer_delete_sync(&timer);
	hrtimer_cancel(&hrtimer);
	cancel_work_sync(&work);
}
module_exit(stall_exit);

MODULE_DESCRIPTION("Stalls for Time Capsule's tests");
MODULE_LICENSE("GPL");
