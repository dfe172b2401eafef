/* SPDX-License-Identifier: GPL-2.0-only */
/* The interrupt and the poll that brought a packet in. */
#ifndef TC_NAPI_H
#define TC_NAPI_H

#include <linux/netdevice.h>

#include "stamp.h"
#include "table.h"

/* One NAPI instance's present run: what it has done since it was last scheduled. */
struct tc_napi {
	u64 interrupt;		/* 0 if no interrupt began this run, or its first poll is over */
	u64 poll;
	struct tc_tally run;
	unsigned int id;
} ____cacheline_aligned;

/* The instance that this CPU is polling. With RPS, its packets come up elsewhere or later, and get no stamp. */
DECLARE_PER_CPU(unsigned int, tc_polled_napi);

/* NAPI ids are handed out in order, so they rarely share a slot. */
extern struct tc_table tc_napis;

static __always_inline struct tc_napi *tc_napi_slot(unsigned int id)
{
	return (struct tc_napi *)tc_napis.start + (id & (tc_sizes.threads - 1));
}

static __always_inline void tc_napi_polling(unsigned int id)
{
	__this_cpu_write(tc_polled_napi, id);
}

int tc_napi_init(void);
void tc_napi_uninit(void);
void tc_napi_reset(void);
/* NULL for id 0, which all tunnels and backlogs have. */
struct tc_napi *tc_napi_of(unsigned int id);
void tc_napi_scheduled(const struct napi_struct *napi);
struct tc_tally tc_nic_received(const struct sk_buff *skb, struct tc_flight *flight);

/* The state of the NAPI instance whose poll this CPU is in, or NULL. */
static __always_inline struct tc_napi *tc_napi_polled(void)
{
	unsigned int id = __this_cpu_read(tc_polled_napi);
	struct tc_napi *state = tc_napi_slot(id);

	return id && state->id == id ? state : NULL;
}

/* For a device's received(). */
static __always_inline struct tc_tally tc_napi_received(const struct sk_buff *skb, struct tc_flight *flight,
							u8 point)
{
	struct tc_napi *state = tc_napi_polled();

	if (!state || state->id != skb->napi_id)
		return (struct tc_tally){};
	/* In a busy poll, the packet may have come long after the interrupt. */
	if (flight && !(flight->flags & TC_LEG_BUSY_POLL)) {
		if (state->interrupt)
			__tc_flight_stamp(flight, point, state->interrupt, 0, 0, 0);
		if (unlikely(state->poll))
			__tc_flight_stamp(flight, TC_POINT_NAPI_POLL, state->poll, tc_thread(), 0, 0);
	}
	return tc_tally_add(&state->run, skb);
}

#endif
