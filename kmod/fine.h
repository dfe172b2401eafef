/* SPDX-License-Identifier: GPL-2.0-only */
/* The points of --points fine. */
#ifndef TC_FINE_H
#define TC_FINE_H

#include <net/sock.h>

#include "flight.h"
#include "hook.h"

extern struct tc_hook tc_fine_hooks[];

void tc_fine_reset(void);
void tc_fine_sent(struct tc_flight *flight, const struct sk_buff *skb);
void tc_fine_enqueued(const struct tc_flight *flight, const struct sock *sk);

#endif
