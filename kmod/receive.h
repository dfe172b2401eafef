/* SPDX-License-Identifier: GPL-2.0-only */
/* Where a packet enters this kernel, and the interrupt that announced it. */
#ifndef TC_RECEIVE_H
#define TC_RECEIVE_H

#include "flight.h"

/* One NAPI instance's present run: what it has done since it was last scheduled. */
struct tc_napi {
	u64 interrupt;		/* 0 if no interrupt began this run */
	u64 poll;
	struct tc_tally run;
	unsigned int id;
} ____cacheline_aligned;

/* NAPI ids are handed out in order, so they rarely share a place. */
#define TC_NAPIS 1024

extern struct tc_napi tc_napis[TC_NAPIS];

void tc_receive_reset(void);
void tc_receive_edge(struct sk_buff *skb, struct tc_device *device, struct tc_packet *packet,
		     bool traceable);
struct tc_napi *tc_napi_of(unsigned int id);
void tc_napi_scheduled(const struct napi_struct *napi);
struct tc_tally tc_nic_received(const struct sk_buff *skb, struct tc_flight *flight);

/* For a device's received(). */
static __always_inline struct tc_tally tc_napi_received(const struct sk_buff *skb, struct tc_flight *flight,
							u8 point)
{
	struct tc_napi *state = &tc_napis[skb->napi_id % TC_NAPIS];

	if (state->id != skb->napi_id || !state->id)
		return (struct tc_tally){};
	/* Past one poll's worth, or in a busy poll, the packet may have come long after the interrupt. */
	if (flight && !(flight->flags & TC_LEG_BUSY_POLL)) {
		if (state->interrupt && state->run.packets < NAPI_POLL_WEIGHT)
			__tc_flight_stamp(flight, point, state->interrupt, 0, 0, 0);
		if (unlikely(state->poll))
			__tc_flight_stamp(flight, TC_POINT_NAPI_POLL, state->poll, tc_thread(), 0, 0);
	}
	return tc_tally_add(&state->run, skb);
}

#endif
