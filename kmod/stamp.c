// SPDX-License-Identifier: GPL-2.0-only
#include <linux/module.h>

#include "stamp.h"

noinline void tc_flight_stamp(struct tc_flight *flight, u8 point, u64 tsc, u32 thread, u32 count, u64 detail)
{
	unsigned long flags;

	local_irq_save(flags);
	__tc_flight_stamp(flight, point, tsc, thread, count, detail);
	local_irq_restore(flags);
}
EXPORT_SYMBOL_GPL(tc_flight_stamp);

/* For a leg whose entry has ended. */
void tc_leg_stamp(u64 id, u8 point, u64 tsc, u32 thread, u32 count)
{
	tc_ring_write(TC_RECORD_STAMP, point, id, tsc, min_t(u32, count, U16_MAX), thread, 0);
}
