// SPDX-License-Identifier: GPL-2.0-only
/*
 * A socket is followed from its first traced segment on. Each socket record
 * names the bytes that it is about, so one that is lost or never made leaves a
 * gap, and cannot pass for another. All but the send hook run under the
 * socket's lock.
 */
#include <net/tcp.h>

#include "filter.h"
#include "leg.h"
#include "sample.h"
#include "stamp.h"
#include "tcp.h"

struct tc_stream {
	u64 identity;		/* tells a new connection at an old address */
	u64 unread_since;	/* 0 while there is nothing to read */
	u32 out_flow;
	u32 in_flow;
	u32 copied;		/* how far each kind of record has come */
	u32 acked;
	u32 queued;
	u32 woken;
	u32 read;
	u32 held_until;		/* bytes before this were held back, for this reason: */
	u8 held;
};

static struct tc_slots tc_streams __read_mostly;

static __always_inline u64 tc_identity(const struct sock *sk)
{
	return (__force u64)sk->sk_addrpair ^ (u64)(__force u32)sk->sk_portpair << 16;
}

static __always_inline struct tc_stream *tc_stream_find(const struct sock *sk)
{
	struct tc_stream *stream = tc_slots_find(&tc_streams, sk);

	return stream && stream->identity == tc_identity(sk) ? stream : NULL;
}

static void tc_socket_record(u8 point, u32 flow, u32 seq, u32 length, u64 tsc, u32 thread)
{
	if (tc_settings.groups & tc_point_groups[point] && (s32)length > 0 && tc_sample_range(seq, length))
		tc_ring_write(TC_RECORD_SOCKET, point, thread, tsc, 0, flow, (u64)length << 32 | seq);
}

static void tc_stream_advance(u8 point, u32 flow, u32 *from, u32 to, u32 thread)
{
	if (after(to, *from)) {
		tc_socket_record(point, flow, *from, to - *from, tc_now(), thread);
		*from = to;
	}
}

static void tc_stream_send(const struct tc_stream *stream, const struct tc_sender *sender)
{
	if (sender->syscall)
		tc_socket_record(TC_POINT_SYSCALL_ENTER, stream->out_flow, sender->seq, sender->size,
				 sender->syscall, current->pid);
	tc_socket_record(TC_POINT_SOCKET_SEND, stream->out_flow, sender->seq, sender->size, sender->send,
			 current->pid);
}

static struct tc_stream *tc_stream_add(const struct sock *sk, u32 out_flow, u32 in_flow)
{
	struct tc_stream *stream = tc_slots_get(&tc_streams, sk);
	const struct tcp_sock *tp = tcp_sk(sk);

	if (stream)
		*stream = (struct tc_stream){
			.identity = tc_identity(sk), .out_flow = out_flow, .in_flow = in_flow,
			.copied = tp->write_seq, .acked = tp->snd_una, .held_until = tp->snd_nxt,
			.queued = tp->rcv_nxt, .woken = tp->rcv_nxt, .read = tp->copied_seq,
		};
	return stream;
}

/* Why the bytes that are written and not sent are waiting. */
static enum tc_held tc_held_reason(const struct sock *sk)
{
	const struct tcp_sock *tp = tcp_sk(sk);
	u32 next = min(tp->write_seq - tp->snd_nxt, tp->mss_cache);

	if (after(tp->snd_nxt + next, tcp_wnd_end(tp)))
		return TC_HELD_RWND;
	if (tcp_packets_in_flight(tp) >= tp->snd_cwnd)
		return TC_HELD_CWND;
	if (hrtimer_is_queued((struct hrtimer *)&tp->pacing_timer))
		return TC_HELD_PACING;
	if (next < tp->mss_cache && (tp->nonagle & TCP_NAGLE_CORK || (!tp->nonagle && tp->packets_out)))
		return TC_HELD_NAGLE;
	return TC_HELD_OTHER;
}

u16 tc_tcp_transmit(const struct sk_buff *skb, const struct tc_packet *packet,
		    const struct tc_sender *sender)
{
	const struct sock *sk = skb->sk;
	u32 seq = packet->key;
	struct tc_stream *stream;

	/* From a raw socket: there is no telling a retransmission. */
	if (!sk_fullsock(sk) || sk->sk_type != SOCK_STREAM || sk->sk_protocol != IPPROTO_TCP)
		return 0;
	stream = tc_stream_find(sk);
	if (!stream) {
		stream = tc_stream_add(sk, packet->flow, tc_tuple_reverse_flow(&packet->tuple));
		if (stream && sender)
			tc_stream_send(stream, sender);
	}
	/* snd_nxt moves on only after new data has been handed down. */
	if (before(seq, tcp_sk(sk)->snd_nxt))
		return TC_LEG_LOCAL | TC_LEG_RETRANSMIT;
	if (stream && !after(seq + packet->length, stream->held_until))
		return TC_LEG_LOCAL | (stream->held & 7) << TC_LEG_HELD_SHIFT;
	if (stream)
		stream->held_until = seq;
	return TC_LEG_LOCAL;
}

static void tc_tcp_send(const struct sock *sk, size_t size)
{
	struct tc_sender *sender = tc_sender_begin(sk);
	const struct tc_stream *stream;

	if (!sender)
		return;
	sender->seq = READ_ONCE(tcp_sk(sk)->write_seq);
	sender->size = min_t(size_t, size, S32_MAX);
	stream = tc_stream_find(sk);
	if (stream)
		tc_stream_send(stream, sender);
}

static void tc_on_tcp_send(const struct tc_hook *hook, const struct pt_regs *regs)
{
	tc_tcp_send(tc_argument(regs, 1), (size_t)tc_argument(regs, hook->argument));
}

static void tc_on_tcp_push(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct sock *sk = tc_argument(regs, 1);
	struct tc_stream *stream = tc_stream_find(sk);

	if (stream)
		tc_stream_advance(TC_POINT_SOCKET_COPIED, stream->out_flow, &stream->copied,
				  tcp_sk(sk)->write_seq, tc_thread());
}

static void tc_on_tcp_pace(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct tcp_sock *tp = container_of(tc_argument(regs, 1), struct tcp_sock, pacing_timer);
	struct tc_stream *stream = tc_stream_find((const struct sock *)tp);

	if (stream) {
		stream->held = TC_HELD_PACING;
		stream->held_until = READ_ONCE(tp->write_seq);
	}
}

/* The socket's own addresses, as its segments leave it. */
static void tc_socket_tuple(const struct sock *sk, struct tc_tuple *tuple)
{
	*tuple = (struct tc_tuple){
		.version = 4, .protocol = IPPROTO_TCP,
		.source_port = sk->sk_num, .destination_port = ntohs(sk->sk_dport),
		.source = { (__force u32)sk->sk_rcv_saddr }, .destination = { (__force u32)sk->sk_daddr },
	};
#if IS_ENABLED(CONFIG_IPV6)
	if (sk->sk_family == AF_INET6 && !ipv6_addr_v4mapped(&sk->sk_v6_daddr)) {
		tuple->version = 6;
		memcpy(tuple->source, &sk->sk_v6_rcv_saddr, sizeof(tuple->source));
		memcpy(tuple->destination, &sk->sk_v6_daddr, sizeof(tuple->destination));
	}
#endif
}

/* A segment comes to an established socket, which has not looked at it yet. */
TC_HANDLER(tc_on_tcp_segment, (void *hook, struct sock *sk, struct sk_buff *skb), (hook, sk, skb))
{
	struct tc_flight *flight = tc_leg_find(skb);
	struct tc_stream *stream = tc_stream_find(sk);
	const struct tcp_skb_cb *cb = TCP_SKB_CB(skb);
	const struct tcp_sock *tp = tcp_sk(sk);

	if (flight) {
		if (!stream) {
			struct tc_tuple tuple;

			tc_socket_tuple(sk, &tuple);
			stream = tc_stream_add(sk, tc_tuple_flow(&tuple), flight->flow);
		}
		/* A needless retransmission has no read to come. TCP is about to drop it, which ends it. */
		if (after(cb->end_seq, tp->rcv_nxt))
			tc_flight_end(flight, skb);
	}
	if (!stream)
		return;
	/* Keeps its slot in the table. */
	tc_slots_get(&tc_streams, sk);
	if (unlikely(after(cb->seq, tp->rcv_nxt)))
		tc_socket_record(TC_POINT_TCP_OUT_OF_ORDER, stream->in_flow, cb->seq,
				 cb->end_seq - cb->seq, tc_now(), tc_thread());
	if (tp->write_seq != tp->snd_nxt) {
		stream->held = tc_held_reason(sk);
		stream->held_until = tp->write_seq;
	}
	if (unlikely(tc_settings.groups & TC_GROUP_FINE) && !after(cb->ack_seq, tp->snd_nxt))
		tc_stream_advance(TC_POINT_TCP_ACK, stream->out_flow, &stream->acked, cb->ack_seq, 0);
}

static void tc_on_readable(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct sock *sk = tc_argument(regs, 1);
	struct tc_stream *stream = tc_stream_find(sk);

	if (!stream)
		return;
	if (!stream->unread_since && after(tcp_sk(sk)->rcv_nxt, stream->queued))
		stream->unread_since = tc_now();
	tc_stream_advance(TC_POINT_SOCKET_ENQUEUE, stream->in_flow, &stream->queued, tcp_sk(sk)->rcv_nxt,
			  tc_thread());
}

void tc_tcp_woken(const struct sock *sk, u32 thread)
{
	struct tc_stream *stream = tc_slots_find(&tc_streams, sk);

	if (stream)
		tc_stream_advance(TC_POINT_READER_WOKEN, stream->in_flow, &stream->woken, stream->queued,
				  thread);
}

TC_HANDLER(tc_on_tcp_read, (void *hook, struct sock *sk), (hook, sk))
{
	struct tc_stream *stream = tc_stream_find(sk);
	const struct tcp_sock *tp = tcp_sk(sk);

	if (stream) {
		if (stream->unread_since)
			tc_check_trigger(stream->unread_since, tc_now());
		stream->unread_since = 0;
		tc_stream_advance(TC_POINT_SOCKET_READ, stream->in_flow, &stream->read, tp->copied_seq,
				  tc_thread());
		/* What is read needs no wake-up any more. */
		if (after(stream->read, stream->woken))
			stream->woken = stream->read;
	} else if (unlikely(tc_filter.by_task) && tc_filter_owns_current()) {
		struct tc_tuple tuple;

		tc_socket_tuple(sk, &tuple);
		tc_filter_adopt(&tuple);
	}
}

struct tc_hook tc_tcp_hooks[] = {
	TC_TRACEPOINT("tcp_rcv_space_adjust", "sock", tc_on_tcp_read, BOUNDARY),
	TC_FUNCTION("tcp_data_ready", "sock", tc_on_readable, DEFAULT, .points = { TC_POINT_SOCKET_ENQUEUE }),
	TC_TRACEPOINT("tcp_probe", "sock,sk_buff", tc_on_tcp_segment, BOUNDARY, .points = { TC_POINT_TCP_OUT_OF_ORDER }),
	TC_FUNCTION("tcp_sendmsg", "sock,_,number", tc_on_tcp_send, BOUNDARY, .argument = 3),
	/* sendfile() before 6.5. */
	TC_FUNCTION("tcp_sendpage", "sock,_,_,number", tc_on_tcp_send, BOUNDARY, .argument = 4),
	TC_FUNCTION("tcp_pace_kick", "hrtimer", tc_on_tcp_pace, DEFAULT),
	TC_FUNCTION("tcp_push", "sock", tc_on_tcp_push, FINE, .points = { TC_POINT_TCP_ACK }),
	TC_FUNCTION("tcp_push_one", "sock", tc_on_tcp_push, FINE),
	TC_FUNCTION("__tcp_push_pending_frames", "sock", tc_on_tcp_push, FINE),
	{}
};

void tc_tcp_reset(void)
{
	tc_slots_clear(&tc_streams);
}

int tc_tcp_init(void)
{
	return tc_slots_init(&tc_streams, tc_sizes.streams, sizeof(struct tc_stream), 10 * HZ);
}

void tc_tcp_uninit(void)
{
	tc_slots_uninit(&tc_streams);
}
