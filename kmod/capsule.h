/* SPDX-License-Identifier: GPL-2.0-only */
/* Putting a capsule on an skb and taking it off: the only code that changes a packet. */
#ifndef TC_CAPSULE_H
#define TC_CAPSULE_H

#include "device.h"
#include "flight.h"

void tc_capsule_append(struct sk_buff *skb, const struct tc_device *device, struct tc_flight *flight,
		       const struct tc_packet *packet);
const struct tc_capsule *tc_capsule_lift(struct sk_buff *skb, const struct tc_packet *packet,
					 union tc_capsule_copy *copy, bool pages_in_use);
/* For a packet that is coming in while nothing is recorded. */
void tc_capsule_discard(struct sk_buff *skb);

static inline bool tc_capsule_possible(const struct sk_buff *skb, const struct tc_packet *packet)
{
	return packet->end + TC_CAPSULE_HEADER <= skb->len && packet->end;
}

#endif
