/* SPDX-License-Identifier: GPL-2.0-only */
/* Where a packet is handed to a device: legs of local packets begin here, and most legs end. */
#ifndef TC_TRANSMIT_H
#define TC_TRANSMIT_H

#include "flight.h"
#include "hook.h"

extern struct tc_hook tc_transmit_hooks[], tc_egress_hooks[];

/* Netfilter drops an skb that has no leg. Begins one, if this node was sending it and the filter picks it. */
struct tc_flight *tc_transmit_refused(struct sk_buff *skb);

#endif
