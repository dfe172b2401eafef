// SPDX-License-Identifier: GPL-2.0-only
#include <linux/module.h>

#include "capsule.h"
#include "filter.h"
#include "fine.h"
#include "receive.h"

/* NAPI ids are handed out in order, so they rarely share a place. */
#define TC_NAPIS		1024
/* Once a ring is half full, each guest may begin one more leg for this many of its records. */
#define TC_CROWDED_SHARE	256

static struct tc_napi tc_napis[TC_NAPIS];

void tc_receive_reset(void)
{
	memset(tc_napis, 0, sizeof(tc_napis));
}

struct tc_napi *tc_napi_of(unsigned int id)
{
	struct tc_napi *state = &tc_napis[id % TC_NAPIS];

	if (unlikely(state->id != id))
		*state = (struct tc_napi){ .id = id };
	return state;
}
EXPORT_SYMBOL_GPL(tc_napi_of);

/* Every NAPI driver's interrupt handler comes here, so no driver needs a hook of its own. */
void tc_napi_scheduled(const struct napi_struct *napi)
{
	tc_napis[napi->napi_id % TC_NAPIS] = (struct tc_napi){
		.id = napi->napi_id,
		.interrupt = hardirq_count() ? tc_now() : 0,
	};
}
EXPORT_SYMBOL_GPL(tc_napi_scheduled);

struct tc_tally tc_napi_received(const struct sk_buff *skb, struct tc_flight *flight, u8 point)
{
	struct tc_napi *state = &tc_napis[skb->napi_id % TC_NAPIS];

	if (state->id != skb->napi_id || !state->id)
		return (struct tc_tally){};
	/* Past one poll's worth, or in a busy poll, the packet may have come long after the interrupt. */
	if (flight && !(flight->flags & TC_LEG_BUSY_POLL)) {
		if (state->interrupt && state->run.packets < NAPI_POLL_WEIGHT)
			tc_flight_stamp(flight, point, state->interrupt, 0, 0, 0);
		if (state->poll)
			tc_flight_stamp(flight, TC_POINT_NAPI_POLL, state->poll, tc_thread(), 0, 0);
	}
	return tc_tally_add(&state->run, skb);
}
EXPORT_SYMBOL_GPL(tc_napi_received);

struct tc_tally tc_nic_received(const struct sk_buff *skb, struct tc_flight *flight)
{
	return tc_napi_received(skb, flight, TC_POINT_NIC_INTERRUPT);
}

/* Keeps half of the ring for the guests that send little. */
static bool tc_over_share(struct tc_device *device, unsigned int packets)
{
	if (likely(!tc_ring_crowded())) {
		if (unlikely(device->begun))
			device->begun = 0;
		return false;
	}
	if (device->begun <= this_cpu_read(tc_rings.mask) / TC_CROWDED_SHARE) {
		device->begun += packets;
		return false;
	}
	tc_count(throttled);
	return true;
}

static struct tc_flight *tc_receive_begin(struct sk_buff *skb, struct tc_device *device,
					  struct tc_packet *packet, const struct tc_capsule *capsule,
					  u64 now)
{
	bool trusted = capsule && tc_device_is_trusted(device);
	struct tc_flight *flight;
	u16 flags = 0;

	if (!tc_packet_identify(skb, packet))
		return NULL;
	if (unlikely(tc_filter.by_place || tc_filter.by_task) && !tc_filter_in_scope(skb, packet, false))
		return NULL;
	if (!trusted && tc_session.sample != 1 && !tc_sample_packet(skb, packet, &flags))
		return NULL;
	if (tc_device_is_backend(device)) {
		if (tc_over_share(device, tc_packet_parts(skb, packet)))
			return NULL;
	} else if (device->kind != TC_VIRTUAL && in_task() && !(current->flags & PF_KTHREAD)) {
		flags |= TC_LEG_BUSY_POLL;
	}
	flight = tc_flight_begin(skb, packet, flags, capsule, now);
	if (flight && trusted)
		flight->groups &= capsule->groups | TC_GROUP_BOUNDARY | TC_GROUP_PROBE;
	return flight;
}

/* The first node decides what is traced, but only a device that is part of the trace may say so. */
static noinline struct tc_flight *tc_receive_trailer(struct sk_buff *skb, struct tc_device *device,
						     struct tc_packet *packet, bool traceable, u64 now)
{
	union tc_capsule_copy copy;
	const struct tc_capsule *capsule = tc_capsule_lift(skb, packet, &copy);
	bool trusted = capsule && tc_device_is_trusted(device);

	if (!traceable || (trusted && !(capsule->flags & TC_CAPSULE_SAMPLED)))
		return NULL;
	if (trusted || tc_filter_match(skb, packet))
		return tc_receive_begin(skb, device, packet, capsule, now);
	if (capsule)
		tc_count(capsules_foreign);
	return NULL;
}

static __always_inline void __tc_receive_edge(struct sk_buff *skb, struct tc_device *device,
					      struct tc_packet *packet, bool traceable)
{
	struct tc_flight *flight = tc_slots_find(&tc_flights, skb);
	struct tc_tally ahead;
	u64 now = 0;

	if (unlikely(flight))
		tc_flight_evict(flight);
	flight = NULL;
	if (tc_capsule_possible(skb, packet)) {
		now = tc_now();
		flight = tc_receive_trailer(skb, device, packet, traceable, now);
	} else if (traceable && tc_filter_match(skb, packet)) {
		now = tc_now();
		flight = tc_receive_begin(skb, device, packet, NULL, now);
	}
	if (!flight && !(tc_session.groups & TC_GROUP_DEFAULT))
		return;
	ahead = device->received(skb, flight);
	if (unlikely(tc_session.prelude))
		tc_prelude_flush(skb, NULL);
	if (flight)
		tc_flight_stamp(flight, device->receive_point, now, tc_thread(), ahead.packets,
				tc_place(skb->dev, ahead.bytes));
}

void tc_receive_edge(struct sk_buff *skb, struct tc_device *device, struct tc_packet *packet,
		     bool traceable)
{
	__tc_receive_edge(skb, device, packet, traceable);
}

/* A bridge, a veth, a tunnel: the packet has usually been seen on this node already. */
static noinline void tc_receive_inner(struct sk_buff *skb, struct tc_device *device)
{
	struct tc_flight *flight = tc_slots_find(&tc_flights, skb);
	struct tc_packet packet;
	bool traceable = tc_packet_parse(skb, 0, skb->protocol, &packet);
	u64 now;

	if (flight)
		flight = tc_flight_confirm(flight, skb,
					   traceable && tc_packet_identify(skb, &packet) ? &packet : NULL);
	if (!flight && !traceable)
		return;
	now = tc_now();
	if (!flight && (skb_cloned(skb) || packet.fragment || tc_session.seen_gso) &&
	    tc_packet_identify(skb, &packet))
		flight = tc_flight_fork(skb, &packet, now);
	if (flight) {
		flight->state = TC_FLIGHT_MOVING;
		tc_flight_stamp(flight, TC_POINT_DEVICE_RECEIVE, now, tc_thread(), 0, tc_place(skb->dev, 0));
	} else if (tc_filter_match(skb, &packet) && !tc_too_late_to_begin()) {
		flight = tc_receive_begin(skb, device, &packet, NULL, now);
		/* A leg needs a first stamp, whichever points are on. */
		if (flight)
			tc_leg_stamp(flight->id, TC_POINT_DEVICE_RECEIVE, now, tc_thread(), 0);
	}
}

/* skb->data is just past the link-layer header. */
static void tc_on_receive(void *hook, struct sk_buff *skb)
{
	struct tc_device *device = tc_device_find(skb->dev);
	struct tc_packet packet;

	if (unlikely(!device))
		return;
	/* An input device is set already when ifb hands the packet in a second time. */
	if (device->kind == TC_VIRTUAL || device->kind == TC_MACVTAP || skb->skb_iif)
		tc_receive_inner(skb, device);
	else
		__tc_receive_edge(skb, device, &packet, tc_packet_parse(skb, 0, skb->protocol, &packet));
}

static void tc_on_napi_schedule(const struct tc_hook *hook, const struct pt_regs *regs)
{
	tc_napi_scheduled(tc_argument(regs, 1));
}

/* The skb is freed, and the packet comes back from user space in a new one. */
static void tc_on_upcall(const struct tc_hook *hook, const struct pt_regs *regs)
{
	struct tc_flight *flight = tc_flight_find(tc_argument(regs, 2));

	if (flight) {
		tc_flight_stamp_now(flight, TC_POINT_OVS_UPCALL);
		flight->state = TC_FLIGHT_UPCALL;
	}
}

/* Runs for every packet of the datapath; those back from user space have no input device. */
static void tc_on_execute(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct sk_buff *skb = tc_argument(regs, 2);
	struct tc_flight *flight;

	if (skb->skb_iif || skb->sk || !in_task())
		return;
	flight = tc_flight_find(skb) ?: tc_flight_find_forked(skb);
	if (flight && flight->state == TC_FLIGHT_UPCALL) {
		flight->state = TC_FLIGHT_MOVING;
		tc_flight_stamp_now(flight, TC_POINT_OVS_EXECUTE);
	}
}

struct tc_hook tc_receive_hooks[] = {
	TC_FUNCTION("__napi_schedule", tc_on_napi_schedule, DEFAULT, .points = { TC_POINT_NIC_INTERRUPT }),
	TC_FUNCTION("__napi_schedule_irqoff", tc_on_napi_schedule, DEFAULT),
	TC_FUNCTION("ovs_dp_upcall", tc_on_upcall, BOUNDARY, .module = "openvswitch",
		    .points = { TC_POINT_OVS_UPCALL }),
	TC_FUNCTION("ovs_execute_actions", tc_on_execute, DEFAULT, .module = "openvswitch",
		    .points = { TC_POINT_OVS_EXECUTE }),
	{}
};

struct tc_hook tc_ingress_hooks[] = {
	TC_TRACEPOINT("netif_receive_skb", tc_on_receive, BOUNDARY, .essential = true,
		      .points = { TC_POINT_NIC_RECEIVE }),
	{ .groups = TC_GROUP_FINE, .points = { TC_POINT_DEVICE_RECEIVE } },
	{}
};
