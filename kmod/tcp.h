/* SPDX-License-Identifier: GPL-2.0-only */
/* TCP above IP, where skbs are split and merged: it is followed by ranges of its bytes. */
#ifndef TC_TCP_H
#define TC_TCP_H

#include "flight.h"
#include "hook.h"
#include "sender.h"

extern struct tc_hook tc_tcp_hooks[];

/* For a local segment that matches the filter. Returns its leg's flags. */
u16 tc_tcp_transmit(const struct sk_buff *skb, const struct tc_packet *packet,
		    const struct tc_sender *sender);
/* A segment comes to a connected socket, which has not looked at it yet. */
void tc_tcp_segment(const struct sock *sk, const struct sk_buff *skb);
/* A SYN or a reset has reached its socket. */
void tc_tcp_control_arrived(struct tc_flight *flight, const struct sk_buff *skb);
/* For a recording that is always on, which has no socket records. Needs interrupts off. */
void __tc_tcp_stamp_send(struct tc_flight *flight, const struct sk_buff *skb, const struct tc_packet *packet,
			 const struct tc_sender *sender);
/* The socket's reader has been woken. */
void tc_tcp_woken(const struct sock *sk, u32 thread);

#endif
