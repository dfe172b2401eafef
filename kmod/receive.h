/* SPDX-License-Identifier: GPL-2.0-only */
/* Where a packet enters this kernel, and the interrupt that announced it. */
#ifndef TC_RECEIVE_H
#define TC_RECEIVE_H

#include "fingerprint.h"
#include "verdict.h"

/* One NAPI instance's present run: what it has done since it was last scheduled. */
struct tc_napi {
	u64 interrupt;		/* 0 if no interrupt began this run, or its first poll is over */
	u64 poll;
	struct tc_tally run;
	unsigned int id;
} ____cacheline_aligned;

/* The instance that this CPU is polling. With RPS, its packets come up elsewhere or later, and get no stamp. */
DECLARE_PER_CPU(unsigned int, tc_polled_napi);

/* NAPI ids are handed out in order, so they rarely share a place. */
extern struct tc_table tc_napis;

static __always_inline struct tc_napi *tc_napi_place(unsigned int id)
{
	return (struct tc_napi *)tc_napis.start + (id & (tc_sizes.threads - 1));
}

static __always_inline void tc_napi_polling(unsigned int id)
{
	__this_cpu_write(tc_polled_napi, id);
}

int tc_receive_init(void);
void tc_receive_uninit(void);
void tc_receive_reset(void);
void tc_receive_edge(struct sk_buff *skb, struct tc_device *device, struct tc_packet *packet,
		     bool traceable);
/* NULL for id 0, which all tunnels and backlogs have. */
struct tc_napi *tc_napi_of(unsigned int id);
void tc_napi_scheduled(const struct napi_struct *napi);
struct tc_tally tc_nic_received(const struct sk_buff *skb, struct tc_flight *flight);

/* The state of the NAPI instance whose poll this CPU is in, or NULL. */
static __always_inline struct tc_napi *tc_napi_polled(void)
{
	unsigned int id = __this_cpu_read(tc_polled_napi);
	struct tc_napi *state = tc_napi_place(id);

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

/* In a crowded ring, a packet with no leg may have been turned away at the edge, and stays untraced. */
static __always_inline bool tc_crowded_out(void)
{
	if (likely(!tc_ring_crowded()))
		return false;
	tc_count(crowded);
	return true;
}

/* Whether an skb with no leg may be a piece of one that has. Those carry no capsule, so the filter picked them. */
static __always_inline bool tc_may_be_piece(enum tc_verdict verdict)
{
	return READ_ONCE(tc_splits) && (verdict != TC_VERDICT_REFUSED || READ_ONCE(tc_session.splits_rewritten));
}

#endif
