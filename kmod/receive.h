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

/*
 * A packet from elsewhere normally begins its leg at the edge. In a crowded
 * ring, one that did not may have been turned away there, and stays untraced.
 */
static inline bool tc_too_late_to_begin(void)
{
	return tc_ring_crowded();
}

void tc_receive_reset(void);
void tc_receive_edge(struct sk_buff *skb, struct tc_device *device, struct tc_packet *packet,
		     bool traceable);
struct tc_napi *tc_napi_of(unsigned int id);
void tc_napi_scheduled(const struct napi_struct *napi);
struct tc_tally tc_napi_received(const struct sk_buff *skb, struct tc_flight *flight, u8 point);
struct tc_tally tc_nic_received(const struct sk_buff *skb, struct tc_flight *flight);

#endif
