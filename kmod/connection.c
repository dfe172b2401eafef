// SPDX-License-Identifier: GPL-2.0-only
/*
 * A listener with a full queue frees a SYN as if it had used it, and most
 * kernels give no reason for the ACK or the data that it refuses. So we make
 * the kernel's own test as the function begins. That can be wrong if another
 * CPU accepts or adds a connection in the few instructions between.
 */
#include "connection.h"
#include "drop.h"
#include "leg.h"
#include "stamp.h"
#include "stream.h"
#include "tcp.h"

/*
 * The flows whose traced SYN a listener has taken. There is no socket yet to remember them by.
 * One that another pushes out is followed from its first data on.
 */
static struct tc_table tc_greeted __read_mostly;

static u32 *tc_greeted_slot(u32 flow)
{
	return (u32 *)tc_greeted.start + (flow & (tc_sizes.streams - 1));
}

static void tc_on_connect(const struct tc_hook *hook, const struct pt_regs *regs)
{
	struct tc_sender *sender = tc_sender_begin(tc_argument(regs, 1));

	if (sender)
		sender->size = 0;
}

static void tc_overflowed(const struct sock *listener, u32 flow, u32 waiting)
{
	tc_event(TC_POINT_TCP_OVERFLOW, listener->sk_num, min_t(u32, waiting, U16_MAX), flow,
		 READ_ONCE(listener->sk_max_ack_backlog));
}

static void tc_on_syn(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct sock *listener = tc_argument(regs, 3);
	const struct sk_buff *skb = tc_argument(regs, 4);
	struct tc_flight *flight = tc_leg_find(skb);

	if (!flight)
		return;
	if (sk_acceptq_is_full(listener)) {
		tc_overflowed(listener, flight->flow, READ_ONCE(listener->sk_ack_backlog));
		tc_drop_foreseen(flight, skb, TC_REASON_LISTEN_OVERFLOW, hook);
	} else if (!READ_ONCE(sock_net(listener)->ipv4.sysctl_tcp_syncookies) &&
		   inet_csk_reqsk_queue_is_full(listener)) {
		tc_overflowed(listener, flight->flow, inet_csk_reqsk_queue_len(listener));
		tc_drop_foreseen(flight, skb, TC_REASON_REQ_Q_FULL, hook);
	} else {
		WRITE_ONCE(*tc_greeted_slot(flight->flow), flight->flow);
		tc_tcp_control_arrived(flight, skb);
	}
}

/* A SYN that comes again is answered, and then freed as if it were dropped. */
static void tc_on_half_open(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct sk_buff *skb = tc_argument(regs, 2);
	struct tc_flight *flight = tc_leg_find(skb);

	if (flight && flight->flags & (TC_LEG_SYN | TC_LEG_RESET))
		tc_tcp_control_arrived(flight, skb);
}

/* The handshake's last ACK, or data in its place. The third argument is the half-open socket. */
static void tc_on_last_ack(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct sock *listener = tc_argument(regs, 1);
	const struct sk_buff *skb = tc_argument(regs, 2);
	struct tc_flight *flight;
	struct tc_tuple tuple;
	u32 flow;

	if (!sk_acceptq_is_full(listener))
		return;
	flight = tc_leg_find(skb);
	tc_socket_tuple(req_to_sk(tc_argument(regs, 3)), &tuple);
	flow = tc_tuple_reverse_flow(&tuple);
	if (flight || READ_ONCE(*tc_greeted_slot(flow)) == flow)
		tc_overflowed(listener, flow, READ_ONCE(listener->sk_ack_backlog));
	if (flight)
		tc_drop_foreseen(flight, skb, TC_REASON_LISTEN_OVERFLOW, hook);
}

/* IPv4 that comes to an IPv6 listener goes on to IPv4's function. */
static void tc_on_last_ack6(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct sk_buff *skb = tc_argument(regs, 2);

	if (skb->protocol != htons(ETH_P_IP))
		tc_on_last_ack(hook, regs);
}

static void tc_joins_accept_queue(const struct sock *sk)
{
	struct tc_stream *stream;
	struct tc_tuple tuple;
	u32 flow;

	tc_socket_tuple(sk, &tuple);
	flow = tc_tuple_reverse_flow(&tuple);
	if (READ_ONCE(*tc_greeted_slot(flow)) != flow)
		return;
	WRITE_ONCE(*tc_greeted_slot(flow), 0);
	stream = tc_stream_add(sk, tc_tuple_flow(&tuple), flow);
	if (stream)
		stream->unaccepted_since = tc_now();
}

static void tc_connect_answered(const struct sock *sk, const struct sk_buff *skb)
{
	struct tc_stream *stream = tc_stream_find(sk);
	struct tc_flight *flight = tc_leg_find(skb);

	if (stream) {
		stream->read = TCP_SKB_CB(skb)->seq + 1;
		stream->queued = stream->read;
		stream->woken = stream->read;
	}
	if (flight && flight->flags & (TC_LEG_SYN | TC_LEG_RESET))
		tc_tcp_control_arrived(flight, skb);
}

/*
 * tcp_probe fires only for an established socket. Data also comes with the last ACK, and after a shutdown.
 * What comes after a close is about to be dropped.
 */
static void tc_on_other_state(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct sock *sk = tc_argument(regs, 1);
	const struct sk_buff *skb = tc_argument(regs, 2);

	if (sk->sk_state == TCP_SYN_RECV)
		tc_joins_accept_queue(sk);
	if (sk->sk_state == TCP_SYN_SENT)
		tc_connect_answered(sk, skb);
	else if (sk->sk_state != TCP_LISTEN && sk->sk_state != TCP_CLOSE && !sock_flag(sk, SOCK_DEAD))
		tc_tcp_segment(sk, skb);
}

/* accept() gives a socket of any family its file here, and has it locked. */
static void tc_on_accept(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct sock *sk = tc_argument(regs, 1);
	struct tc_stream *stream = tc_stream_find(sk);
	u64 now;

	if (!stream || sk->sk_type != SOCK_STREAM || sk->sk_protocol != IPPROTO_TCP)
		return;
	now = tc_now();
	tc_socket_record(TC_POINT_SOCKET_ACCEPT, stream->in_flow, stream->read, tcp_sk(sk)->rcv_nxt - stream->read,
			 now, tc_thread());
	if (stream->unaccepted_since) {
		tc_event(TC_POINT_TCP_ACCEPTED, tc_thread(), 0, stream->in_flow, now - stream->unaccepted_since);
		tc_check_wait(stream->unaccepted_since, now);
	}
	stream->unaccepted_since = 0;
}

static void tc_on_close(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct tc_stream *stream = tc_stream_find(tc_argument(regs, 1));

	if (stream && tc_settings.sample == 1)
		tc_event(TC_POINT_TCP_CLOSE, tc_thread(), 0, stream->out_flow, 0);
}

struct tc_hook tc_connection_hooks[] = {
	TC_FUNCTION("tcp_v4_connect", "~sock", tc_on_connect, BOUNDARY, .points = { TC_POINT_SOCKET_CONNECT }),
	TC_FUNCTION("tcp_v6_connect", "~sock", tc_on_connect, BOUNDARY, .module = "ipv6"),
	TC_FUNCTION("tcp_conn_request", "_,_,sock,sk_buff", tc_on_syn, BOUNDARY, .points = { TC_POINT_TCP_OVERFLOW }),
	TC_FUNCTION("tcp_check_req", "_,sk_buff", tc_on_half_open, BOUNDARY),
	TC_FUNCTION("tcp_v4_syn_recv_sock", "sock,sk_buff,request_sock", tc_on_last_ack, BOUNDARY),
	TC_FUNCTION("tcp_v6_syn_recv_sock", "sock,sk_buff,request_sock", tc_on_last_ack6, BOUNDARY, .module = "ipv6"),
	TC_FUNCTION("tcp_rcv_state_process", "sock,sk_buff", tc_on_other_state, BOUNDARY,
		    .points = { TC_POINT_TCP_HANDSHAKE, TC_POINT_TCP_RESET }),
	TC_FUNCTION("security_sock_graft", "sock", tc_on_accept, BOUNDARY,
		    .points = { TC_POINT_SOCKET_ACCEPT, TC_POINT_TCP_ACCEPTED }),
	TC_FUNCTION("tcp_close", "sock", tc_on_close, BOUNDARY, .points = { TC_POINT_TCP_CLOSE }),
	{}
};

void tc_connection_reset(void)
{
	memset(tc_greeted.start, 0, tc_sizes.streams * sizeof(u32));
}

int tc_connection_init(void)
{
	return tc_table_alloc(&tc_greeted, tc_sizes.streams * sizeof(u32)) ? 0 : -ENOMEM;
}

void tc_connection_uninit(void)
{
	tc_table_free(&tc_greeted);
}
