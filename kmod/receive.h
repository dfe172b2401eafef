/* SPDX-License-Identifier: GPL-2.0-only */
/* Where a packet enters this kernel. */
#ifndef TC_RECEIVE_H
#define TC_RECEIVE_H

#include "device.h"
#include "fingerprint.h"
#include "hook.h"
#include "verdict.h"

extern struct tc_hook tc_receive_hooks[], tc_ingress_hooks[];

void tc_receive_edge(struct sk_buff *skb, struct tc_device *device, struct tc_packet *packet,
		     bool traceable);

/* In a crowded ring, a packet with no leg may have been turned away at the edge, and stays untraced. */
static __always_inline bool tc_crowded_out(void)
{
	if (likely(!tc_ring_crowded()))
		return false;
	tc_count(crowded);
	return true;
}

/* Whether an skb with no leg may be a piece of one that has. Those carry no capsule, so the filter picked them. */
static __always_inline bool tc_may_be_piece(const struct tc_known_flow *known)
{
	return tc_splits_expected() &&
	       (!known || known->verdict != TC_VERDICT_REFUSED || READ_ONCE(tc_settings.splits_rewritten));
}

#endif
