/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What is remembered of each traced TCP socket. Each socket record names the
 * bytes that it is about, so one that is lost or never made leaves a gap, and
 * cannot pass for another.
 */
#ifndef TC_STREAM_H
#define TC_STREAM_H

#include <net/tcp.h>

#include "packet.h"
#include "slots.h"

struct tc_stream {
	u64 identity;		/* with port, tells a new connection at an old address */
	u64 unread_since;	/* 0 while there is nothing to read */
	u64 unaccepted_since;	/* 0 unless it was seen to join a listener's queue, and is still there */
	u32 out_flow;
	u32 in_flow;
	u32 copied;		/* how far each kind of record has come */
	u32 acked;
	u32 queued;
	u32 woken;
	u32 read;
	u32 described;		/* the jiffy of its last tcp.state */
	u32 held_until;		/* bytes before this were held back, for this reason: */
	u8 held;
	u16 port;

	/* Only for a recording that is always on. It times the oldest send and the oldest leg that wait. */
	struct tc_unsent {
		u64 tsc;	/* 0 if there is none */
		u32 seq, end;
		u32 thread;
	} send;
	struct tc_unread {
		u64 leg;	/* 0 if there is none */
		u32 end;
		bool readable;
	} unread;
};

extern struct tc_slots tc_streams;

int tc_stream_init(void);
void tc_stream_uninit(void);
void tc_stream_reset(void);
struct tc_stream *tc_stream_add(const struct sock *sk, u32 out_flow, u32 in_flow);
void tc_socket_record(u8 point, u32 flow, u32 seq, u32 length, u64 tsc, u32 thread);
void tc_stream_advance(u8 point, u32 flow, u32 *from, u32 to, u32 thread);
/* The socket's own addresses, as its segments leave it. */
void tc_socket_tuple(const struct sock *sk, struct tc_tuple *tuple);

static __always_inline u64 tc_identity(const struct sock *sk)
{
	return (__force u64)sk->sk_addrpair ^ (__force u16)sk->sk_dport;
}

/* A connection that has ended gives its port back, and may still have bytes to read. */
static __always_inline struct tc_stream *tc_stream_find(const struct sock *sk)
{
	struct tc_stream *stream = tc_slots_find(&tc_streams, sk);

	if (!stream || stream->identity != tc_identity(sk))
		return NULL;
	return stream->port == sk->sk_num || !sk->sk_num ? stream : NULL;
}

#endif
