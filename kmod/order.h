/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Capsules must not change the order of a flow's packets.
 *
 * The problem: UDP's GRO passes a padded datagram straight up, past those of
 * its flow that it is holding. So can a tunnel's, for the TCP inside. A sender
 * cannot see who does that, or for how long. The choice: once a flow has sent a
 * bare packet that could be held, it gets no more capsules, unless every node on
 * its way is known to lift them before GRO (lift.c). Flows are told apart by
 * their ports alone, which errs toward going by key. Where it can be wrong: a
 * packet that was sent over TC_ORDER_WATCH_MS before the recording is still held.
 */
#ifndef TC_ORDER_H
#define TC_ORDER_H

#include "abi.h"
#include "packet.h"

#define TC_ORDER_WATCH_MS 250

int tc_order_init(void);
void tc_order_uninit(void);
int tc_order_start(const struct tc_config *config);
/* The packet has been identified. */
bool tc_order_allows_capsule(const struct sk_buff *skb, const struct tc_packet *packet);
/* A packet leaves by skb->dev with no capsule. Traced or not, each that may be held must be told. */
void tc_order_bare(const struct sk_buff *skb, const struct tc_packet *packet);
void tc_order_bare_datagram(const struct sk_buff *skb, u32 ports);

#endif
