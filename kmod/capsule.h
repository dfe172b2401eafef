/* SPDX-License-Identifier: GPL-2.0-only */
/* Putting a capsule on an skb and taking it off: the only code that changes a packet. */
#ifndef TC_CAPSULE_H
#define TC_CAPSULE_H

#include "flight.h"

union tc_capsule_copy {
	struct tc_capsule capsule;
	u8 bytes[TC_CAPSULE_MAX];
};

void tc_capsule_append(struct sk_buff *skb, const struct tc_device *device, struct tc_flight *flight,
		       const struct tc_packet *packet);
const struct tc_capsule *tc_capsule_lift(struct sk_buff *skb, const struct tc_packet *packet,
					 union tc_capsule_copy *copy);

static inline bool tc_capsule_possible(const struct sk_buff *skb, const struct tc_packet *packet)
{
	return packet->end + TC_CAPSULE_HEADER <= skb->len && packet->end;
}

#endif
