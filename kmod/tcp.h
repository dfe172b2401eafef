/* SPDX-License-Identifier: GPL-2.0-only */
/* TCP above IP, where skbs are split and merged: it is followed by ranges of its bytes. */
#ifndef TC_TCP_H
#define TC_TCP_H

#include "hook.h"
#include "packet.h"
#include "sender.h"

extern struct tc_hook tc_tcp_hooks[];

int tc_tcp_init(void);
void tc_tcp_uninit(void);
void tc_tcp_reset(void);
/* For a local segment that matches the filter. Returns its leg's flags. */
u16 tc_tcp_transmit(const struct sk_buff *skb, const struct tc_packet *packet,
		    const struct tc_sender *sender);
/* The socket's reader has been woken. */
void tc_tcp_woken(const struct sock *sk, u32 thread);

#endif
