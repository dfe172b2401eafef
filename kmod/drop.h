/* SPDX-License-Identifier: GPL-2.0-only */
/* A drop ends a journey, with the kernel's reason and the function that gave it. */
#ifndef TC_DROP_H
#define TC_DROP_H

#include "flight.h"
#include "hook.h"

/* Reasons of our own, under a subsystem number that the kernel does not use. */
#define TC_REASON_LISTEN_OVERFLOW	0xfffe0001
#define TC_REASON_REQ_Q_FULL		0xfffe0002

extern struct tc_hook tc_drop_hooks[];

/* The hooked function is about to discard the skb, and will not say why. Ends the leg. */
void tc_drop_foreseen(struct tc_flight *flight, const struct sk_buff *skb, u32 reason, const struct tc_hook *hook);

#endif
