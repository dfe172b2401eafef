/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Which leg an skb belongs to: one that it begins, goes on with, or forks from.
 *
 * The problem: an skb can be freed with no hook firing and its address used
 * again, and a packet can move to a new skb. The choice: a hit counts only if
 * the headers still are those we saw, or at least give the same fingerprint;
 * and a new skb finds the leg that it came from by that fingerprint and its
 * flow, and forks from it. Where it can be wrong: two datagrams of one flow with
 * the same key have one fingerprint. A send or an edge device always begins a
 * new leg, and an echo is told by its reversed flow, so they can be confused
 * only at a fork.
 *
 * A function whose name begins with __ needs interrupts off.
 */
#ifndef TC_LEG_H
#define TC_LEG_H

#include "flight.h"

void tc_leg_reset(void);
struct tc_flight *__tc_leg_begin(const struct sk_buff *skb, const struct tc_packet *packet, u16 flags,
				 const struct tc_capsule *capsule, u64 now);
struct tc_flight *tc_leg_fork(const struct sk_buff *skb, const struct tc_packet *packet, u64 now);
tc_rare struct tc_flight *tc_leg_find_forked(const struct sk_buff *skb);
struct tc_flight *tc_leg_confirm(struct tc_flight *flight, const struct sk_buff *skb,
				 const struct tc_packet *packet);
tc_rare struct tc_flight *tc_leg_recheck(struct tc_flight *flight, const struct sk_buff *skb);

/* The leg of a live skb, or NULL. For an untraced skb this is one hash and two compares. */
static __always_inline struct tc_flight *tc_leg_find(const struct sk_buff *skb)
{
	struct tc_flight *flight = tc_slots_find(&tc_flights, skb);

	if (!flight || likely(tc_flight_unchanged(flight, skb)))
		return flight;
	return tc_rarely2(tc_leg_recheck, flight, skb);
}

#endif
