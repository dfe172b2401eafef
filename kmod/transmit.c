// SPDX-License-Identifier: GPL-2.0-only
#include <net/neighbour.h>
#include <net/sch_generic.h>

#include "capsule.h"
#include "fine.h"
#include "fingerprint.h"
#include "hardware.h"
#include "leg.h"
#include "order.h"
#include "prelude.h"
#include "receive.h"
#include "sender.h"
#include "tcp.h"
#include "transmit.h"
#include "verdict.h"

/* Up to this many CPUs, a qdisc's per-CPU counters are summed for each packet. */
#define TC_FEW_CPUS 16

struct tc_backlog {
	const struct Qdisc *qdisc;	/* only compared */
	unsigned long tick;
	u32 packets;
};

static DEFINE_PER_CPU(struct tc_backlog, tc_backlog);

/*
 * A forwarded packet has an input device; a clone or a packet back from Open
 * vSwitch has no socket; and a macvtap's socket has no protocol family.
 */
static __always_inline bool tc_is_local(const struct sk_buff *skb)
{
	return skb->sk && !skb->skb_iif && skb->sk->sk_family != AF_UNSPEC;
}

/* Before 6.12, tc can leave a queue number in the skb that the device does not have. */
static __always_inline struct Qdisc *tc_qdisc_of(const struct net_device *dev, const struct sk_buff *skb)
{
	unsigned int queue = skb_get_queue_mapping(skb);

	return rcu_dereference_bh(netdev_get_tx_queue(dev, queue < dev->num_tx_queues ? queue : 0)->qdisc);
}

static __always_inline struct tc_flight *__tc_transmit_begin(struct sk_buff *skb, struct tc_packet *packet,
							     const struct tc_sender *sender, u64 now)
{
	bool local = tc_is_local(skb);
	u16 flags = local ? TC_LEG_LOCAL : 0;
	struct tc_flight *flight;

	if (unlikely(tc_filter.by_device || tc_filter.by_task) && !tc_filter_in_scope(skb, packet, local))
		return NULL;
	/* A SYN cookie has no socket, and nor have some resets. */
	if (local && packet->protocol == IPPROTO_TCP)
		flags = tc_tcp_transmit(skb, packet, sender);
	else if (unlikely(packet->kind & (TC_LEG_SYN_ACK | TC_LEG_RESET)) && !skb->skb_iif && !skb->sk)
		flags = TC_LEG_LOCAL;
	if (tc_settings.sample != 1 && !tc_sample_packet(skb, packet, &flags))
		return NULL;
	if (!local && tc_crowded_out())
		return NULL;
	flight = __tc_leg_begin(skb, packet, flags, NULL, now);
	if (flight && sender && packet->protocol != IPPROTO_TCP) {
		if (unlikely(sender->syscall))
			tc_flight_stamp(flight, TC_POINT_SYSCALL_ENTER, sender->syscall, current->pid, 0, 0);
		__tc_flight_stamp(flight, TC_POINT_SOCKET_SEND, sender->send, current->pid, 0, 0);
	} else if (tc_is_always_on() && flight && local && packet->protocol == IPPROTO_TCP) {
		__tc_tcp_stamp_send(flight, skb, packet, sender);
	}
	return flight;
}

/* pfifo_fast has a counter on every CPU. With many, one sum serves for a tick. */
static noinline u32 tc_qdisc_packets(const struct Qdisc *qdisc)
{
	struct tc_backlog *last = this_cpu_ptr(&tc_backlog);
	unsigned long tick = jiffies;

	if (!qdisc_is_percpu_stats(qdisc) || nr_cpu_ids <= TC_FEW_CPUS)
		return qdisc_qlen_sum(qdisc);
	if (last->tick != tick || last->qdisc != qdisc)
		*last = (struct tc_backlog){ qdisc, tick, qdisc_qlen_sum(qdisc) };
	return last->packets;
}

static __always_inline void __tc_stamp_enqueue(struct tc_flight *flight, const struct sk_buff *skb,
					       const struct tc_device *device, u64 now, bool first)
{
	struct Qdisc *qdisc = tc_qdisc_of(skb->dev, skb);
	u32 packets = 0, bytes = 0;

	if (qdisc->enqueue) {
		packets = tc_qdisc_deferred(qdisc);
		if (unlikely(!qdisc_is_empty(qdisc))) {
			packets += tc_qdisc_packets(qdisc);
			bytes = qdisc_is_percpu_stats(qdisc) ? 0 : READ_ONCE(qdisc->qstats.backlog);
		}
	} else if (device->kind == TC_VIRTUAL && !first) {
		return;
	}
	__tc_flight_stamp(flight, TC_POINT_QDISC_ENQUEUE, now, tc_thread(), packets,
			  tc_stamp_detail(skb->dev->ifindex, bytes));
}

/* The packet has been identified. */
static __always_inline void tc_queue_identified(struct sk_buff *skb, struct tc_packet *packet,
						enum tc_verdict verdict)
{
	struct tc_flight *flight = tc_slots_find(&tc_flights, skb);
	struct tc_device *device = tc_device_find(skb->dev);
	const struct tc_sender *sender = NULL;
	bool local = tc_is_local(skb), first;
	unsigned long interrupts;
	u64 now = tc_now();

	if (unlikely(!device))
		return;
	if (local)
		sender = tc_sender_take(skb, packet->protocol);
	if (flight) {
		/* A new send is a new packet, however like the last one it is. */
		bool fresh = flight->state == TC_FLIGHT_SENT || (sender && packet->protocol != IPPROTO_TCP);

		flight = tc_leg_confirm(flight, skb, fresh ? NULL : packet);
	}
	if (!flight && !local)
		flight = tc_leg_fork(skb, packet, now);
	first = !flight && tc_verdict_matches(verdict, skb, packet);
	local_irq_save(interrupts);
	if (first)
		flight = __tc_transmit_begin(skb, packet, sender, now);
	if (unlikely(tc_settings.prelude))
		tc_prelude_flush(skb, first && local ? flight : NULL);
	if (flight && tc_flight_wants(flight, TC_POINT_QDISC_ENQUEUE))
		__tc_stamp_enqueue(flight, skb, device, now, first);
	local_irq_restore(interrupts);
	if (!flight)
		return;
	flight->state = flight->flags & TC_LEG_GSO ? TC_FLIGHT_QUEUED : TC_FLIGHT_MOVING;
	if (device->room != TC_ROOM_NONE)
		tc_capsule_append(skb, device, flight, packet);
}

/* What a guest sends through a macvtap enters this kernel as a transmit. */
static noinline bool tc_queue_macvtap(struct sk_buff *skb, struct tc_packet *packet, bool traceable)
{
	struct tc_device *device = tc_device_find(skb->dev);
	unsigned int before = skb->len;

	if (!device || device->kind != TC_MACVTAP)
		return false;
	tc_receive_edge(skb, device, packet, traceable);
	qdisc_skb_cb(skb)->pkt_len -= before - skb->len;
	return true;
}

/* Whether the skb has a leg, or may have forked from one that NAT has since changed. */
static __always_inline bool tc_may_have_leg(const struct sk_buff *skb)
{
	return tc_slots_find(&tc_flights, skb) || (!tc_is_local(skb) && (skb_cloned(skb) || !skb->skb_iif));
}

static __always_inline void tc_queue_parsed(struct sk_buff *skb, struct tc_packet *packet)
{
	enum tc_verdict verdict = TC_VERDICT_UNKNOWN;

	if (!tc_may_have_leg(skb) && !packet->fragment) {
		if (!tc_filter_match(skb, packet)) {
			if (unlikely(tc_settings.prelude))
				tc_prelude_flush(skb, NULL);
			return;
		}
		verdict = TC_VERDICT_MATCHED;
	}
	if (tc_packet_identify(skb, packet))
		tc_queue_identified(skb, packet, verdict);
}

static noinline void tc_queue_any(struct sk_buff *skb)
{
	struct tc_packet packet;
	bool traceable = tc_packet_parse_frame(skb, &packet), live = tc_is_live();
	unsigned int bare = skb->len;
	struct tc_flight *stale;

	if (unlikely(netif_is_macvlan(skb->dev)) && live && tc_queue_macvtap(skb, &packet, traceable))
		return;
	if (!traceable) {
		stale = tc_slots_find(&tc_flights, skb);
		if (unlikely(stale))
			tc_flight_evict(stale, skb);
		return;
	}
	if (likely(live))
		tc_queue_parsed(skb, &packet);
	if (skb->len == bare)
		tc_order_bare(skb, &packet);
}

static __always_inline void tc_queue_bare_plain(const struct sk_buff *skb, const struct tc_known_flow *known)
{
	if (known->tuple.protocol == IPPROTO_UDP)
		tc_order_bare_datagram(skb, known->ports);
}

static noinline void tc_queue_plain(struct sk_buff *skb, const struct tc_known_flow *known)
{
	struct tc_packet packet tc_uninitialized;
	unsigned int bare = skb->len;

	if (unlikely(!tc_packet_read_plain(skb, ETH_HLEN, &known->tuple, known->flow, &packet))) {
		tc_queue_any(skb);
		return;
	}
	tc_queue_identified(skb, &packet, known->verdict == TC_VERDICT_REFUSED ? TC_VERDICT_REFUSED : TC_VERDICT_MATCHED);
	if (skb->len == bare)
		tc_queue_bare_plain(skb, known);
}

static noinline void tc_queue_sampled(struct sk_buff *skb, const struct tc_known_flow *known)
{
	if (!tc_sample_passes_over(skb, ETH_HLEN, known->tuple.version == 6) || tc_may_have_leg(skb))
		tc_queue_plain(skb, known);
	else
		tc_queue_bare_plain(skb, known);
}

static __always_inline void tc_queue_known(struct sk_buff *skb, const struct tc_known_flow *known)
{
	if (known->verdict == TC_VERDICT_REFUSED && !tc_may_have_leg(skb))
		tc_queue_bare_plain(skb, known);
	else if (known->verdict == TC_VERDICT_SAMPLED)
		tc_queue_sampled(skb, known);
	else
		tc_queue_plain(skb, known);
}

/* 0 for what is no Ethernet frame. */
static __always_inline __be16 tc_frame_type(const struct sk_buff *skb, const struct net_device *dev)
{
	return likely(dev->type == ARPHRD_ETHER && skb_headlen(skb) >= ETH_HLEN) ? ((struct ethhdr *)skb->data)->h_proto : 0;
}

static noinline void tc_queue_new_flow(struct sk_buff *skb)
{
	__be16 type = netif_is_macvlan(skb->dev) || !tc_is_live() ? 0 : tc_frame_type(skb, skb->dev);
	const struct tc_known_flow *known = tc_flow_learn(skb, ETH_HLEN, type);

	if (known)
		tc_queue_known(skb, known);
	else
		tc_queue_any(skb);
}

/* The qdisc_enqueue tracepoint is skipped when the qdisc is empty; this one never is. */
TC_HANDLER(tc_on_queue, (void *hook, struct sk_buff *skb), (hook, skb))
{
	const struct tc_known_flow *known = tc_flow_of(skb, ETH_HLEN, tc_frame_type(skb, skb->dev));

	if (likely(known && !netif_is_macvlan(skb->dev) && tc_is_live()))
		tc_queue_known(skb, known);
	else
		tc_queue_new_flow(skb);
}

/* Hyper-V's netvsc hands its packets to a virtual function, and a DSA switch's ports to their conduit. */
static __always_inline bool tc_passes_on(const struct tc_device *device)
{
	return device->kind == TC_VIRTUAL || (device->kind == TC_NIC && !list_empty(&device->dev->adj_list.lower));
}

static noinline void tc_transmit_traced(struct tc_flight *flight, struct sk_buff *skb, const struct net_device *dev)
{
	struct tc_device *device = tc_device_find(dev);

	/* SENT: the driver was busy and gets it a second time. */
	if (!device || device->kind == TC_MACVTAP || flight->state == TC_FLIGHT_SENT)
		return;
	flight->state = TC_FLIGHT_MOVING;
	if (tc_passes_on(device)) {
		if (!tc_qdisc_of(dev, skb)->enqueue)
			return;
		tc_flight_stamp(flight, TC_POINT_DEVICE_TRANSMIT, tc_now(), tc_thread(), 0, tc_stamp_detail(device->number, 0));
		tc_fingerprints_follow(flight);
		return;
	}
	if (unlikely(device->stamping))
		tc_hardware_transmit(device, skb, flight->id);
	tc_flight_log(flight, device->transmit_point, tc_now(), tc_thread(), 0, tc_stamp_detail(device->number, 0));
	if (tc_device_is_backend(device))
		tc_flight_joins_backend(device, skb, flight);
	else if (unlikely(flight->groups & TC_GROUP_FINE))
		tc_fine_sent(flight, skb);
	else
		tc_flight_finish(flight, skb);
}

static noinline void tc_transmit_piece(struct sk_buff *skb, const struct net_device *dev)
{
	struct tc_flight *flight;

	if (!tc_may_be_piece(tc_flow_of(skb, ETH_HLEN, tc_frame_type(skb, dev))))
		return;
	flight = tc_leg_find_forked(skb);
	if (flight)
		tc_transmit_traced(flight, skb, dev);
}

/* Software GSO runs between the two hooks, so segments are first seen here. */
TC_HANDLER(tc_on_transmit, (void *hook, struct sk_buff *skb, const struct net_device *dev), (hook, skb, dev))
{
	struct tc_flight *flight = tc_leg_find(skb);

	if (flight)
		tc_transmit_traced(flight, skb, dev);
	else if (unlikely(tc_splits_expected()))
		tc_transmit_piece(skb, dev);
}

/* For a packet that has not come to a device's queue. */
static struct tc_flight *tc_transmit_begin_early(struct sk_buff *skb)
{
	unsigned long interrupts;
	struct tc_flight *flight;
	struct tc_packet packet;

	if (!tc_is_local(skb) || !tc_packet_recover(skb, &packet) || packet.network < 0 ||
	    !tc_filter_match(skb, &packet))
		return NULL;
	local_irq_save(interrupts);
	flight = __tc_transmit_begin(skb, &packet, tc_sender_take(skb, packet.protocol), tc_now());
	local_irq_restore(interrupts);
	return flight;
}

/* A packet that waits for ARP or ND goes on from another context, which knows nothing of its send. */
static void tc_on_neighbour(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct neighbour *neighbour = tc_argument(regs, 1);
	struct sk_buff *skb = tc_argument(regs, 2);
	struct tc_flight *flight;
	u64 address[2] = {}, now;
	unsigned int length;

	if (!skb || !skb->dev || READ_ONCE(neighbour->nud_state) & NUD_VALID || !tc_is_live())
		return;
	flight = tc_leg_find(skb) ?: tc_transmit_begin_early(skb);
	if (unlikely(tc_settings.prelude))
		tc_prelude_flush(skb, flight);
	if (!flight || !tc_flight_wants(flight, TC_POINT_NEIGHBOUR_WAIT))
		return;
	length = min_t(unsigned int, neighbour->tbl->key_len, sizeof(address));
	memcpy(address, neighbour->primary_key, length);
	now = tc_now();
	tc_flight_stamp(flight, TC_POINT_NEIGHBOUR_WAIT, now, tc_thread(), 0, 0);
	tc_ring_write(TC_RECORD_EVENT, TC_POINT_NEIGHBOUR_SOUGHT, address[0], now, length, skb->dev->ifindex, address[1]);
}

/* Such a packet may have no device yet, by which to tell whether it is in scope. */
noinline struct tc_flight *tc_transmit_refused(struct sk_buff *skb)
{
	return tc_is_live() && !tc_filter.by_device ? tc_transmit_begin_early(skb) : NULL;
}

struct tc_hook tc_transmit_hooks[] = {
	TC_TRACEPOINT("net_dev_start_xmit", "sk_buff,net_device", tc_on_transmit, BOUNDARY, .essential = true,
		      .points = { TC_POINT_NIC_TRANSMIT }),
	TC_FUNCTION("__neigh_event_send", "neighbour,sk_buff", tc_on_neighbour, BOUNDARY),
	{ .groups = TC_GROUP_DEFAULT, .points = { TC_POINT_NEIGHBOUR_WAIT, TC_POINT_NEIGHBOUR_SOUGHT } },
	{}
};

struct tc_hook tc_egress_hooks[] = {
	TC_TRACEPOINT("net_dev_queue", "sk_buff", tc_on_queue, BOUNDARY, .essential = true),
	{ .groups = TC_GROUP_DEFAULT, .points = { TC_POINT_QDISC_ENQUEUE, TC_POINT_DEVICE_TRANSMIT } },
	{}
};
