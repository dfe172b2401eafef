// SPDX-License-Identifier: GPL-2.0-only
#include "filter.h"
#include "fine.h"
#include "fingerprint.h"
#include "names.h"
#include "socket.h"

struct tc_slots tc_senders __read_mostly;

__always_inline struct tc_sender *tc_sender_begin(const struct sock *sk)
{
	struct tc_sender *sender = in_task() ? tc_slots_get(&tc_senders, current) : NULL;

	if (!sender)
		return NULL;
	sender->sk = sk;
	sender->send = tc_now();
	sender->syscall = 0;
	if (unlikely(sender->entered)) {
		if (sender->number == task_pt_regs(current)->orig_ax)
			sender->syscall = sender->entered;
		sender->entered = 0;
	}
	return sender;
}

/* The send that this thread is in, if it made the skb. A datagram uses it up. */
__always_inline const struct tc_sender *tc_sender_take(const struct sk_buff *skb, u8 protocol)
{
	struct tc_sender *sender = in_task() ? tc_slots_find(&tc_senders, current) : NULL;

	if (!sender || sender->sk != skb->sk)
		return NULL;
	if (protocol != IPPROTO_TCP)
		sender->sk = NULL;
	return sender;
}

static void tc_on_send(const struct tc_hook *hook, const struct pt_regs *regs)
{
	tc_sender_begin(tc_argument(regs, 1));
}

/* Reassembly, multicast and UDP GSO each deliver an skb other than the one that we saw come in. */
static __always_inline struct tc_flight *tc_delivered_flight(const struct sk_buff *skb)
{
	struct tc_flight *flight = tc_flight_find(skb);

	if (!flight && unlikely(skb_cloned(skb) || READ_ONCE(tc_splits)))
		return tc_rarely1(tc_flight_find_forked, skb);
	return flight;
}

static noinline void tc_udp_enqueued(struct tc_flight *flight, const struct sock *sk)
{
	flight->state = TC_FLIGHT_MOVING;
	if (tc_flight_wants(flight, TC_POINT_SOCKET_ENQUEUE))
		tc_flight_log(flight, TC_POINT_SOCKET_ENQUEUE, tc_now(), tc_thread(), 0, 0);
	if (unlikely(flight->groups & TC_GROUP_FINE))
		tc_fine_enqueued(flight, sk);
}

static void tc_on_udp_enqueue(const struct tc_hook *hook, const struct pt_regs *regs)
{
	struct tc_flight *flight = tc_delivered_flight(tc_argument(regs, 2));

	if (flight)
		tc_udp_enqueued(flight, tc_argument(regs, 1));
}

static noinline void tc_udp_read(struct tc_flight *flight, const struct sk_buff *skb)
{
	tc_flight_log(flight, TC_POINT_SOCKET_READ, tc_now(), tc_thread(), 0, 0);
	tc_flight_end(flight, skb);
}

static noinline void tc_adopt_read(const struct sk_buff *skb)
{
	struct tc_packet packet;

	if (tc_filter_owns_current() && tc_packet_recover(skb, &packet))
		tc_filter_adopt(&packet.tuple);
}

/* The data has been copied. An skb that is shared has only been peeked at. */
static void tc_on_udp_read(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct sk_buff *skb = tc_argument(regs, 2);
	struct tc_flight *flight = tc_flight_find(skb);

	if (flight && !skb_shared(skb))
		tc_udp_read(flight, skb);
	else if (unlikely(tc_filter.by_task))
		tc_adopt_read(skb);
}

static void tc_on_icmp(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct sk_buff *skb = tc_argument(regs, 1);
	struct tc_flight *flight = tc_delivered_flight(skb);

	if (flight) {
		tc_flight_stamp_now(flight, TC_POINT_ICMP_RECEIVE);
		tc_flight_end(flight, skb);
	}
}

struct tc_hook tc_socket_hooks[] = {
	TC_FUNCTION("skb_consume_udp", "_,sk_buff,_", tc_on_udp_read, BOUNDARY, .points = { TC_POINT_SOCKET_READ }),
	TC_FUNCTION("__udp_enqueue_schedule_skb", "~sock,sk_buff", tc_on_udp_enqueue, BOUNDARY),
	TC_FUNCTION("icmp_rcv", "sk_buff", tc_on_icmp, BOUNDARY, .points = { TC_POINT_ICMP_RECEIVE }),
	TC_FUNCTION("icmpv6_rcv", "sk_buff", tc_on_icmp, BOUNDARY, .module = "ipv6"),
	TC_FUNCTION("udp_sendmsg", "~sock", tc_on_send, BOUNDARY, .points = { TC_POINT_SOCKET_SEND }),
	TC_FUNCTION("udpv6_sendmsg", "~sock", tc_on_send, BOUNDARY, .module = "ipv6"),
	TC_FUNCTION("raw_sendmsg", "~sock", tc_on_send, BOUNDARY),
	TC_FUNCTION("rawv6_sendmsg", "~sock", tc_on_send, BOUNDARY, .module = "ipv6"),
	TC_FUNCTION("ping_v4_sendmsg", "~sock", tc_on_send, BOUNDARY),
	TC_FUNCTION("ping_v6_sendmsg", "~sock", tc_on_send, BOUNDARY, .module = "ipv6"),
	{}
};

void tc_socket_reset(void)
{
	tc_slots_clear(&tc_senders);
}

int tc_socket_init(void)
{
	return tc_slots_init(&tc_senders, tc_sizes.threads, sizeof(struct tc_sender), HZ);
}

void tc_socket_uninit(void)
{
	tc_slots_uninit(&tc_senders);
}
