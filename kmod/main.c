// SPDX-License-Identifier: GPL-2.0-only
/* The core module. Loading it only sets memory aside: hooks are attached while a recorder runs. */
#include <linux/module.h>

#include "connection.h"
#include "fingerprint.h"
#include "flight.h"
#include "hook.h"
#include "late.h"
#include "lift.h"
#include "names.h"
#include "napi.h"
#include "order.h"
#include "prelude.h"
#include "proc.h"
#include "ring.h"
#include "sender.h"
#include "stack.h"
#include "stream.h"
#include "verdict.h"

static const struct {
	int (*init)(void);
	void (*uninit)(void);
} tc_setups[] = {
	{ tc_ring_init, tc_ring_uninit },
	{ tc_names_init, tc_names_uninit },
	{ tc_stack_init, tc_stack_uninit },
	{ tc_late_init, tc_late_uninit },
	{ tc_verdicts_init, tc_verdicts_uninit },
	{ tc_flight_init, tc_flight_uninit },
	{ tc_fingerprints_init, tc_fingerprints_uninit },
	{ tc_order_init, tc_order_uninit },
	{ tc_napi_init, tc_napi_uninit },
	{ tc_sender_init, tc_sender_uninit },
	{ tc_stream_init, tc_stream_uninit },
	{ tc_connection_init, tc_connection_uninit },
	{ tc_prelude_init, tc_prelude_uninit },
	{ tc_hook_init, tc_hook_uninit },
	{ tc_lift_init, tc_lift_uninit },
	{ tc_proc_init, tc_proc_uninit },
};

static void tc_undo_setups(unsigned int count)
{
	while (count--)
		tc_setups[count].uninit();
}

static int __init tc_init(void)
{
	unsigned int i;

	if (!tsc_khz) {
		pr_err("this CPU has no TSC, or its rate is unknown\n");
		return -ENODEV;
	}
	if (tc_sizes_init())
		return -EINVAL;
	for (i = 0; i < ARRAY_SIZE(tc_setups); i++) {
		int err = tc_setups[i].init();

		if (err) {
			tc_undo_setups(i);
			return err;
		}
	}
	return 0;
}
module_init(tc_init);

static void __exit tc_exit(void)
{
	tc_undo_setups(ARRAY_SIZE(tc_setups));
}
module_exit(tc_exit);

MODULE_DESCRIPTION("Time Capsule: in-band packet latency tracer");
MODULE_LICENSE("GPL");
MODULE_VERSION(TC_VERSION);
