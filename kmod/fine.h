/* SPDX-License-Identifier: GPL-2.0-only */
/* The points of --points fine and --probe. */
#ifndef TC_FINE_H
#define TC_FINE_H

#include <net/sock.h>

#include "flight.h"

int tc_fine_init(void);
void tc_fine_uninit(void);
int tc_fine_start(const struct tc_config *config);
/* Gives a new leg, if there is one, the stamps made for its skb so far, and forgets the rest. */
void tc_prelude_flush(const struct sk_buff *skb, struct tc_flight *flight);
void tc_fine_sent(struct tc_flight *flight, const struct sk_buff *skb);
void tc_fine_enqueued(const struct tc_flight *flight, const struct sock *sk);

#endif
