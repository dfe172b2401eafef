/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Some fine points and probes come before a packet has the headers that the
 * filter needs. Their stamps wait in a prelude, which belongs to the thread or to
 * the CPU's softirq, until the same skb or socket reaches a point that decides.
 */
#ifndef TC_PRELUDE_H
#define TC_PRELUDE_H

#include "flight.h"

int tc_prelude_init(void);
void tc_prelude_uninit(void);
void tc_prelude_reset(void);
/* key is the skb, or its socket. */
void tc_prelude_add(const void *key, u8 point);
/* Gives a new leg, if there is one, the stamps made for its skb so far, and forgets the rest. */
void tc_prelude_flush(const struct sk_buff *skb, struct tc_flight *flight);

#endif
