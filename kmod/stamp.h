/* SPDX-License-Identifier: GPL-2.0-only */
/* Stamping a leg. A function whose name begins with __ needs interrupts off. */
#ifndef TC_STAMP_H
#define TC_STAMP_H

#include "flight.h"
#include "late.h"
#include "points.h"
#include "ring.h"
#include "settings.h"

#define TC_POINT_GROUP(number, symbol, name, group, ...) \
	[number] = TC_GROUP_##group,
static const u8 tc_point_groups[256] = {
	TC_POINTS(TC_POINT_GROUP)
	[TC_POINT_PROBE ... 255] = TC_GROUP_PROBE,
};

void tc_flight_stamp(struct tc_flight *flight, u8 point, u64 tsc, u32 thread, u32 count, u64 detail);
void tc_leg_stamp(u64 id, u8 point, u64 tsc, u32 thread, u32 count);

static inline u32 tc_thread(void)
{
	return in_task() ? current->pid : 0;
}

static inline void tc_flight_stamp_now(struct tc_flight *flight, u8 point)
{
	tc_flight_stamp(flight, point, tc_now(), tc_thread(), 0, 0);
}

/* A stamp's c: the device, and the bytes that were ahead of the packet there. */
static inline u64 tc_stamp_detail(u32 device, u32 bytes)
{
	return (u64)bytes << 32 | device;
}

static __always_inline bool tc_flight_wants(const struct tc_flight *flight, u8 point)
{
	if (__builtin_constant_p(point) && tc_point_groups[point] == TC_GROUP_BOUNDARY)
		return true;
	return flight->groups & tc_point_groups[point];
}

/* Stamps go to the ring at once, so a packet that vanishes shows where it was last seen. */
static __always_inline void __tc_flight_write(struct tc_flight *flight, u8 point, u64 tsc, u32 thread,
					      u32 count, u64 detail)
{
	if (tc_is_always_on())
		tc_held_add(flight->held, TC_HELD_IN_FLIGHT, point, tsc, thread, count, detail);
	else
		__tc_ring_write(TC_RECORD_STAMP, point, flight->id, tsc, min_t(u32, count, U16_MAX), thread, detail);
}

/* For a stamp that no capsule can come after. */
static __always_inline void __tc_flight_log(struct tc_flight *flight, u8 point, u64 tsc, u32 thread,
					    u32 count, u64 detail)
{
	u64 last = flight->last;

	if (!tc_flight_wants(flight, point))
		return;
	flight->last = tsc;
	__tc_flight_write(flight, point, tsc, thread, count, detail);
	tc_check_wait(last, tsc);
}

static __always_inline void __tc_flight_stamp(struct tc_flight *flight, u8 point, u64 tsc, u32 thread,
					      u32 count, u64 detail)
{
	unsigned int slot = READ_ONCE(flight->count);

	if (!tc_flight_wants(flight, point))
		return;
	if (!tc_is_always_on()) {
		/* When the capsule's room is used up, its last slot keeps the newest stamp. */
		slot = min(slot, TC_CAPSULE_STAMPS - 1);
		flight->stamps[slot] = tc_stamp_pack(tc_flight_hop(flight), point, tsc);
		flight->count = slot + 1;
	}
	__tc_flight_log(flight, point, tsc, thread, count, detail);
}

static __always_inline void tc_flight_log(struct tc_flight *flight, u8 point, u64 tsc, u32 thread,
					  u32 count, u64 detail)
{
	unsigned long flags;

	/* A held leg is its skb's alone. */
	if (tc_is_always_on()) {
		__tc_flight_log(flight, point, tsc, thread, count, detail);
		return;
	}
	local_irq_save(flags);
	__tc_flight_log(flight, point, tsc, thread, count, detail);
	local_irq_restore(flags);
}

#endif
