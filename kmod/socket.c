// SPDX-License-Identifier: GPL-2.0-only
#include "filter.h"
#include "fine.h"
#include "fingerprint.h"
#include "leg.h"
#include "sender.h"
#include "socket.h"
#include "stamp.h"

static void tc_on_send(const struct tc_hook *hook, const struct pt_regs *regs)
{
	tc_sender_begin(tc_argument(regs, 1));
}

/* Reassembly, multicast and UDP GSO each deliver an skb other than the one that we saw come in. */
static __always_inline struct tc_flight *tc_delivered_flight(const struct sk_buff *skb)
{
	struct tc_flight *flight = tc_leg_find(skb);

	if (!flight && unlikely(skb_cloned(skb) || READ_ONCE(tc_splits.datagrams)))
		return tc_rarely1(tc_leg_find_forked, skb);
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
	tc_flight_finish(flight, skb);
}

static noinline void tc_adopt_read(const struct sk_buff *skb)
{
	struct tc_packet packet;

	if (tc_filter_owns_current() && tc_packet_recover(skb, &packet))
		tc_filter_adopt(packet.tuple);
}

/* The data has been copied. An skb that is shared has only been peeked at. */
static void tc_on_udp_read(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct sk_buff *skb = tc_argument(regs, 2);
	struct tc_flight *flight = tc_leg_find(skb);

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
		tc_flight_finish(flight, skb);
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
