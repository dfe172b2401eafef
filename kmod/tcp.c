// SPDX-License-Identifier: GPL-2.0-only
/* A socket is followed from its first traced segment on. All but the send hook run under the socket's lock. */
#include "filter.h"
#include "leg.h"
#include "stamp.h"
#include "stream.h"
#include "tcp.h"

#define TC_STATE_JIFFIES DIV_ROUND_UP(HZ, 50)

static void tc_stream_send(struct tc_stream *stream, const struct sock *sk, const struct tc_sender *sender)
{
	if (tc_is_always_on()) {
		struct tc_unsent *send = &stream->send;

		/* The last send may have offered more than the socket took. */
		if (!send->tsc || !after(send->end, READ_ONCE(tcp_sk(sk)->snd_nxt)) || before(sender->seq, send->end))
			*send = (struct tc_unsent){ sender->send, sender->seq, sender->seq + sender->size, current->pid };
		return;
	}
	if (sender->syscall)
		tc_socket_record(TC_POINT_SYSCALL_ENTER, stream->out_flow, sender->seq, sender->size,
				 sender->syscall, current->pid);
	tc_socket_record(TC_POINT_SOCKET_SEND, stream->out_flow, sender->seq, sender->size, sender->send,
			 current->pid);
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

/* window is the room that the other end has. */
static noinline void tc_stream_describe(struct tc_stream *stream, const struct sock *sk, u32 window)
{
	const struct tcp_sock *tp = tcp_sk(sk);
	enum tc_held limit = tp->write_seq == tp->snd_nxt ? TC_HELD_NOT : tc_held_reason(sk);

	stream->described = jiffies;
	if (tc_settings.groups & TC_GROUP_DEFAULT && tc_settings.sample == 1)
		tc_event(TC_POINT_TCP_STATE, (u64)(tp->srtt_us >> 3) << 32 | window, limit, stream->out_flow,
			 (u64)tp->snd_cwnd << 32 | tp->total_retrans);
}

/* A socket that connects is a new one, whatever had its address before. */
static noinline u16 tc_tcp_transmit_syn(const struct sock *sk, const struct tc_packet *packet,
					const struct tc_sender *sender)
{
	if (before(packet->key, tcp_sk(sk)->snd_nxt))
		return TC_LEG_LOCAL | TC_LEG_RETRANSMIT;
	tc_stream_add(sk, packet->flow, tc_tuple_reverse_flow(packet->tuple));
	if (sender)
		tc_socket_record(TC_POINT_SOCKET_CONNECT, packet->flow, packet->key, packet->length, sender->send,
				 current->pid);
	return TC_LEG_LOCAL;
}

u16 tc_tcp_transmit(const struct sk_buff *skb, const struct tc_packet *packet,
		    const struct tc_sender *sender)
{
	const struct sock *sk = skb->sk;
	u32 seq = packet->key;
	struct tc_stream *stream;

	if (unlikely(packet->kind & (TC_LEG_SYN_ACK | TC_LEG_RESET)))
		return TC_LEG_LOCAL |
		       (sk->sk_state == TCP_NEW_SYN_RECV && inet_reqsk(sk)->num_timeout ? TC_LEG_RETRANSMIT : 0);
	/* From a raw socket: there is no telling a retransmission. */
	if (!sk_fullsock(sk) || sk->sk_type != SOCK_STREAM || sk->sk_protocol != IPPROTO_TCP)
		return 0;
	if (unlikely(packet->kind))
		return tc_tcp_transmit_syn(sk, packet, sender);
	stream = tc_stream_find(sk);
	if (!stream) {
		stream = tc_stream_add(sk, packet->flow, tc_tuple_reverse_flow(packet->tuple));
		if (stream && sender)
			tc_stream_send(stream, sk, sender);
	}
	/* snd_nxt moves on only after new data has been handed down. */
	if (before(seq, tcp_sk(sk)->snd_nxt)) {
		if (stream)
			tc_stream_describe(stream, sk, tcp_sk(sk)->snd_wnd);
		return TC_LEG_LOCAL | TC_LEG_RETRANSMIT;
	}
	if (stream && !after(seq + packet->length, stream->held_until))
		return TC_LEG_LOCAL | (stream->held & 7) << TC_LEG_HELD_SHIFT;
	if (stream)
		stream->held_until = seq;
	return TC_LEG_LOCAL;
}

noinline void __tc_tcp_stamp_send(struct tc_flight *flight, const struct sk_buff *skb,
				  const struct tc_packet *packet, const struct tc_sender *sender)
{
	const struct tc_stream *stream = tc_slots_find(&tc_streams, skb->sk);
	u32 last = (u32)packet->key + packet->length - 1;

	if ((flight->flags & (TC_LEG_LOCAL | TC_LEG_RETRANSMIT)) != TC_LEG_LOCAL || !stream ||
	    stream->out_flow != packet->flow || packet->kind)
		return;
	if (sender && last - sender->seq < sender->size)
		__tc_flight_log(flight, TC_POINT_SOCKET_SEND, sender->send, current->pid, 0, 0);
	else if (last - stream->send.seq < stream->send.end - stream->send.seq)
		__tc_flight_log(flight, TC_POINT_SOCKET_SEND, stream->send.tsc, stream->send.thread, 0, 0);
}

static void tc_tcp_send(const struct sock *sk, size_t size)
{
	struct tc_sender *sender = tc_sender_begin(sk);
	struct tc_stream *stream;

	if (!sender)
		return;
	sender->seq = READ_ONCE(tcp_sk(sk)->write_seq);
	sender->size = min_t(size_t, size, S32_MAX);
	stream = tc_stream_find(sk);
	if (stream)
		tc_stream_send(stream, sk, sender);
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

void tc_tcp_control_arrived(struct tc_flight *flight, const struct sk_buff *skb)
{
	tc_flight_stamp_now(flight, flight->flags & TC_LEG_RESET ? TC_POINT_TCP_RESET : TC_POINT_TCP_HANDSHAKE);
	tc_flight_finish(flight, skb);
}

__always_inline void tc_tcp_segment(const struct sock *sk, const struct sk_buff *skb)
{
	struct tc_flight *flight = tc_leg_find(skb);
	struct tc_stream *stream = tc_stream_find(sk);
	const struct tcp_skb_cb *cb = TCP_SKB_CB(skb);
	const struct tcp_sock *tp = tcp_sk(sk);
	u32 window;

	if (flight && unlikely(flight->flags & (TC_LEG_SYN | TC_LEG_RESET))) {
		tc_tcp_control_arrived(flight, skb);
		return;
	}
	if (flight) {
		if (!stream) {
			struct tc_tuple tuple;

			tc_socket_tuple(sk, &tuple);
			stream = tc_stream_add(sk, tc_tuple_flow(&tuple), flight->flow);
		}
		/* A needless retransmission has no read to come. TCP is about to drop it, which ends it. */
		if (after(cb->end_seq, tp->rcv_nxt)) {
			if (tc_is_always_on() && stream && !stream->unread.leg) {
				stream->unread = (struct tc_unread){ flight->id, cb->end_seq };
				tc_flight_pass(flight, skb, sk);
			} else {
				tc_flight_finish(flight, skb);
			}
		}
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
	/* A window that closes or opens is always recorded. */
	window = ntohs(tcp_hdr(skb)->window) << tp->rx_opt.snd_wscale;
	if (unlikely((u32)jiffies - stream->described >= TC_STATE_JIFFIES || !window != !tp->snd_wnd) &&
	    !tcp_hdr(skb)->rst)
		tc_stream_describe(stream, sk, window);
}

TC_HANDLER(tc_on_tcp_segment, (void *hook, struct sock *sk, struct sk_buff *skb), (hook, sk, skb))
{
	tc_tcp_segment(sk, skb);
}

static void tc_on_readable(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct sock *sk = tc_argument(regs, 1);
	struct tc_stream *stream = tc_stream_find(sk);

	if (!stream)
		return;
	if (!stream->unread_since && after(tcp_sk(sk)->rcv_nxt, stream->queued))
		stream->unread_since = tc_now();
	if (tc_is_always_on() && stream->unread.leg && !stream->unread.readable &&
	    !after(stream->unread.end, tcp_sk(sk)->rcv_nxt)) {
		stream->unread.readable = true;
		tc_held_go_on(sk, stream->unread.leg, TC_POINT_SOCKET_ENQUEUE, tc_now(), tc_thread(), 0);
	}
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
			tc_check_wait(stream->unread_since, tc_now());
		stream->unread_since = 0;
		if (tc_is_always_on() && stream->unread.leg && !after(stream->unread.end, tp->copied_seq)) {
			tc_held_go_on(sk, stream->unread.leg, TC_POINT_SOCKET_READ, tc_now(), tc_thread(), 0);
			stream->unread.leg = 0;
		}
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
	{ .groups = TC_GROUP_DEFAULT, .points = { TC_POINT_TCP_STATE } },
	TC_FUNCTION("tcp_sendmsg", "sock,_,number", tc_on_tcp_send, BOUNDARY, .argument = 3),
	/* sendfile() before 6.5. */
	TC_FUNCTION("tcp_sendpage", "sock,_,_,number", tc_on_tcp_send, BOUNDARY, .argument = 4),
	TC_FUNCTION("tcp_pace_kick", "hrtimer", tc_on_tcp_pace, DEFAULT),
	TC_FUNCTION("tcp_push", "sock", tc_on_tcp_push, FINE, .points = { TC_POINT_TCP_ACK }),
	TC_FUNCTION("tcp_push_one", "sock", tc_on_tcp_push, FINE),
	TC_FUNCTION("__tcp_push_pending_frames", "sock", tc_on_tcp_push, FINE),
	{}
};
