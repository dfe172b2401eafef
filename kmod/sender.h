/* SPDX-License-Identifier: GPL-2.0-only */
/* What we know of a thread that is sending. */
#ifndef TC_SENDER_H
#define TC_SENDER_H

#include <net/sock.h>

#include "slots.h"

/* At a send there is no packet yet, so the time waits here for the first point that has one. */
struct tc_sender {
	const struct sock *sk;	/* only compared; NULL once a packet has taken the send */
	u64 send;
	u64 syscall;		/* the entry of the system call that made this send, or 0 */
	u64 entered;		/* the entry of one that has not come to a send yet */
	long number;		/* of that system call */
	u32 seq;		/* for TCP, the bytes offered */
	u32 size;
};

extern struct tc_slots tc_senders;

int tc_sender_init(void);
void tc_sender_uninit(void);
void tc_sender_reset(void);
struct tc_sender *tc_sender_begin(const struct sock *sk);
const struct tc_sender *tc_sender_take(const struct sk_buff *skb, u8 protocol);

#endif
