// SPDX-License-Identifier: GPL-2.0-only
#include <linux/module.h>

#include "late.h"

#define TC_ALERT_TIME (10 * HZ)

struct tc_alert tc_alert __read_mostly;
struct tc_table tc_sleepers __read_mostly;

DEFINE_PER_CPU(struct tc_handed, tc_handed);
EXPORT_PER_CPU_SYMBOL_GPL(tc_handed);

/* On a congested node every stamp is late, and must not write to a line that all CPUs read. */
static void tc_late_prolong(bool *on, unsigned long *until)
{
	if (READ_ONCE(*on) && time_before(jiffies + TC_ALERT_TIME - HZ, READ_ONCE(*until)))
		return;
	WRITE_ONCE(*until, jiffies + TC_ALERT_TIME);
	WRITE_ONCE(*on, true);
}

void tc_late_alert(void)
{
	tc_late_prolong(&tc_alert.on, &tc_alert.until);
}

tc_rare void tc_late_stamp(u64 waited)
{
	if (waited > tc_settings.trigger)
		tc_ring_trigger();
	if (waited <= tc_settings.late)
		return;
	tc_late_alert();
	if (in_task())
		WRITE_ONCE(tc_sleeper_of(current)->suspect_until, jiffies + TC_ALERT_TIME);
	else if (is_idle_task(current))
		tc_late_prolong(&tc_alert.tickless, &tc_alert.tickless_until);
}
EXPORT_SYMBOL_GPL(tc_late_stamp);

void tc_late_expire(void)
{
	if (tc_alert.on && time_after(jiffies, READ_ONCE(tc_alert.until)))
		WRITE_ONCE(tc_alert.on, false);
	if (tc_alert.tickless && time_after(jiffies, READ_ONCE(tc_alert.tickless_until)))
		WRITE_ONCE(tc_alert.tickless, false);
}

void tc_late_reset(void)
{
	struct tc_sleeper *sleepers = tc_sleepers.start;
	unsigned int i;

	tc_alert = (struct tc_alert){};
	for (i = 0; i < tc_sizes.threads; i++)
		sleepers[i] = (struct tc_sleeper){ .suspect_until = jiffies };
}

int tc_late_init(void)
{
	return tc_table_alloc(&tc_sleepers, tc_sizes.threads * sizeof(struct tc_sleeper)) ? 0 : -ENOMEM;
}

void tc_late_uninit(void)
{
	tc_table_free(&tc_sleepers);
}
