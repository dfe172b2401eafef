// SPDX-License-Identifier: GPL-2.0-only
#include "busy.h"
#include "capsule.h"
#include "leg.h"
#include "napi.h"
#include "prelude.h"
#include "receive.h"

/* Once a ring is half full, each guest may begin one more leg for this many of its records. */
#define TC_CROWDED_SHARE	256

/* Keeps half of the ring for the guests that send little. */
static __always_inline bool tc_over_share(struct tc_device *device, unsigned int packets)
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

/* The packet has been identified. */
static __always_inline struct tc_flight *__tc_receive_begin(struct sk_buff *skb, struct tc_device *device,
							    const struct tc_packet *packet,
							    const struct tc_capsule *capsule, bool inner,
							    u64 now)
{
	bool trusted = capsule && tc_device_is_trusted(device);
	struct tc_flight *flight;
	u16 flags = 0;

	if (unlikely(tc_filter.by_device || tc_filter.by_task) && !tc_filter_in_scope(skb, packet, false))
		return NULL;
	if (!trusted && tc_settings.sample != 1 && !tc_sample_packet(skb, packet, &flags))
		return NULL;
	if (inner && tc_crowded_out())
		return NULL;
	if (tc_device_is_backend(device)) {
		if (tc_over_share(device, tc_packet_parts(skb, packet)))
			return NULL;
	} else if (in_task() && device->kind != TC_VIRTUAL && !(current->flags & PF_KTHREAD)) {
		flags |= TC_LEG_BUSY_POLL;
	}
	flight = __tc_leg_begin(skb, packet, flags, capsule, now);
	if (flight && trusted)
		flight->groups &= capsule->groups | TC_GROUP_BOUNDARY | TC_GROUP_PROBE;
	return flight;
}

static __always_inline void tc_receive_untraced(struct sk_buff *skb, struct tc_device *device)
{
	if (tc_settings.groups & TC_GROUP_DEFAULT)
		device->received(skb, NULL);
}

static __always_inline void tc_receive_parsed(struct sk_buff *skb, struct tc_device *device,
					      struct tc_packet *packet, bool traceable,
					      enum tc_verdict verdict, bool identified)
{
	struct tc_flight *flight = tc_slots_find(&tc_flights, skb);
	union tc_capsule_copy copy tc_uninitialized;
	const struct tc_capsule *capsule = NULL;
	unsigned long interrupts;
	struct tc_tally ahead;
	u64 now = tc_now();

	if (flight)
		capsule = tc_flight_claim_capsule(flight, skb, traceable ? packet : NULL, &copy);
	if (unlikely(tc_settings.prelude))
		tc_prelude_flush(skb, NULL);
	if (tc_capsule_possible(skb, packet))
		capsule = tc_capsule_lift(skb, packet, &copy, false);
	/* The first node decides what is traced, but only a device that is part of the trace may say so. */
	if (capsule && tc_device_is_trusted(device)) {
		traceable = traceable && capsule->flags & TC_CAPSULE_SAMPLED;
	} else if (traceable && !tc_verdict_matches(verdict, skb, packet)) {
		if (capsule)
			tc_count(capsules_foreign);
		traceable = false;
	}
	if (!traceable || (!identified && !tc_packet_identify(skb, packet))) {
		tc_receive_untraced(skb, device);
		return;
	}
	local_irq_save(interrupts);
	flight = __tc_receive_begin(skb, device, packet, capsule, false, now);
	if (flight) {
		ahead = device->received(skb, flight);
		if (tc_is_always_on())
			tc_held_entered(flight->held, ahead.packets, tc_device_is_backend(device) ? device->number : 0);
		__tc_flight_stamp(flight, device->receive_point, now, tc_thread(), ahead.packets,
				  tc_stamp_detail(device->number, ahead.bytes));
		__tc_busy_received();
	} else {
		tc_receive_untraced(skb, device);
	}
	local_irq_restore(interrupts);
}

noinline void tc_receive_edge(struct sk_buff *skb, struct tc_device *device, struct tc_packet *packet,
			      bool traceable)
{
	tc_receive_parsed(skb, device, packet, traceable, TC_VERDICT_UNKNOWN, false);
}

static noinline void tc_receive_any(struct sk_buff *skb, struct tc_device *device)
{
	struct tc_packet packet;

	tc_receive_edge(skb, device, &packet, tc_packet_parse(skb, 0, skb->protocol, &packet));
}

static noinline void tc_receive_plain(struct sk_buff *skb, struct tc_device *device,
				      const struct tc_known_flow *known)
{
	struct tc_packet packet tc_uninitialized;

	if (likely(tc_packet_read_plain(skb, 0, &known->tuple, known->flow, &packet)))
		tc_receive_parsed(skb, device, &packet, true,
				  known->verdict == TC_VERDICT_REFUSED ? TC_VERDICT_REFUSED : TC_VERDICT_MATCHED, true);
	else
		tc_receive_any(skb, device);
}

/* A bridge, a veth, a tunnel: the packet has usually been seen on this node already. */
static noinline void tc_receive_inner(struct sk_buff *skb, struct tc_device *device, enum tc_verdict verdict)
{
	struct tc_flight *flight = tc_slots_find(&tc_flights, skb);
	struct tc_packet packet;
	bool traceable = tc_packet_parse(skb, 0, skb->protocol, &packet) && tc_packet_identify(skb, &packet);
	unsigned long interrupts;
	u64 now;

	if (flight)
		flight = tc_leg_confirm(flight, skb, traceable ? &packet : NULL);
	if (!flight && !traceable)
		return;
	now = tc_now();
	if (!flight && (skb_cloned(skb) || tc_splits_expected() || packet.fragment))
		flight = tc_leg_fork(skb, &packet, now);
	if (flight) {
		flight->state = TC_FLIGHT_MOVING;
		tc_flight_stamp(flight, TC_POINT_DEVICE_RECEIVE, now, tc_thread(), 0, tc_stamp_detail(skb->dev->ifindex, 0));
		return;
	}
	if (!tc_verdict_matches(verdict, skb, &packet))
		return;
	local_irq_save(interrupts);
	flight = __tc_receive_begin(skb, device, &packet, NULL, true, now);
	/* A leg needs a first stamp, whichever points are on. */
	if (flight)
		__tc_flight_write(flight, TC_POINT_DEVICE_RECEIVE, now, tc_thread(), 0, 0);
	local_irq_restore(interrupts);
}

/* An input device is set already when ifb hands the packet in a second time. */
static __always_inline bool tc_is_inner(const struct sk_buff *skb, const struct tc_device *device)
{
	return device->kind == TC_VIRTUAL || device->kind == TC_MACVTAP || skb->skb_iif;
}

static __always_inline void tc_receive_by_verdict(struct sk_buff *skb, struct tc_device *device,
						  const struct tc_known_flow *known, bool passed_over)
{
	passed_over = passed_over && !tc_slots_find(&tc_flights, skb);
	if (tc_is_inner(skb, device)) {
		if (!passed_over || skb_cloned(skb) || tc_may_be_piece(known))
			tc_receive_inner(skb, device, known->verdict);
	} else if (passed_over && skb->len == tc_plain_length(skb->data, unlikely(known->tuple.version == 6))) {
		tc_receive_untraced(skb, device);
	} else {
		tc_receive_plain(skb, device, known);
	}
}

static noinline void tc_receive_sampled(struct sk_buff *skb, struct tc_device *device,
					const struct tc_known_flow *known)
{
	tc_receive_by_verdict(skb, device, known, tc_sample_passes_over(skb, 0, known->tuple.version == 6));
}

static __always_inline void tc_receive_known(struct sk_buff *skb, struct tc_device *device,
					     const struct tc_known_flow *known)
{
	if (known->verdict == TC_VERDICT_REFUSED)
		tc_receive_by_verdict(skb, device, known, true);
	else if (known->verdict == TC_VERDICT_SAMPLED)
		tc_receive_sampled(skb, device, known);
	else
		tc_receive_by_verdict(skb, device, known, false);
}

static noinline void tc_receive_new_flow(struct sk_buff *skb, struct tc_device *device)
{
	const struct tc_known_flow *known = tc_flow_learn(skb, 0, skb->protocol);

	if (known)
		tc_receive_known(skb, device, known);
	else if (tc_is_inner(skb, device))
		tc_receive_inner(skb, device, TC_VERDICT_UNKNOWN);
	else
		tc_receive_any(skb, device);
}

/* skb->data is just past the link-layer header. */
TC_HANDLER(tc_on_receive, (void *hook, struct sk_buff *skb), (hook, skb))
{
	const struct tc_known_flow *known;
	struct tc_device *device;

	if (unlikely(!tc_is_live())) {
		tc_capsule_discard(skb);
		return;
	}
	device = tc_device_find(skb->dev);
	if (unlikely(!device))
		return;
	known = tc_flow_of(skb, 0, skb->protocol);
	if (likely(known))
		tc_receive_known(skb, device, known);
	else
		tc_receive_new_flow(skb, device);
}

static void tc_on_napi_schedule(const struct tc_hook *hook, const struct pt_regs *regs)
{
	tc_napi_scheduled(tc_argument(regs, 1));
}

/*
 * A poll that used up its budget is followed by another, which no interrupt
 * asked for. After any other, the next interrupt may have come already.
 */
TC_HANDLER(tc_on_poll_end, (void *hook, struct napi_struct *napi, int work, int budget),
	   (hook, napi, work, budget))
{
	struct tc_napi *state = work >= budget ? tc_napi_of(napi->napi_id) : NULL;

	if (state)
		state->interrupt = 0;
	tc_napi_polling(0);
	tc_busy_polled();
}

/* The timer of gro_flush_timeout has run out. Since it was started, no interrupt has asked for a poll. */
static void tc_on_deferral_end(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct napi_struct *napi = container_of(tc_argument(regs, 1), struct napi_struct, timer);

	if (napi->dev)
		tc_event(TC_POINT_NIC_DEFERRED, tc_flush_timeout(napi), 0, napi->dev->ifindex, 0);
}

/* The skb is freed, and the packet comes back from user space in a new one. */
static void tc_on_upcall(const struct tc_hook *hook, const struct pt_regs *regs)
{
	struct tc_flight *flight = tc_leg_find(tc_argument(regs, 2));

	if (flight) {
		tc_flight_stamp_now(flight, TC_POINT_OVS_UPCALL);
		flight->state = TC_FLIGHT_UPCALL;
		tc_fingerprints_share(flight, flight->fingerprint, flight->flow);
	}
}

/* Runs for every packet of the datapath; those back from user space have no input device. */
static void tc_on_execute(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct sk_buff *skb = tc_argument(regs, 2);
	struct tc_flight *flight;

	if (skb->skb_iif || skb->sk || !in_task())
		return;
	flight = tc_leg_find(skb) ?: tc_leg_find_forked(skb);
	if (flight && flight->state == TC_FLIGHT_UPCALL) {
		flight->state = TC_FLIGHT_MOVING;
		tc_flight_stamp_now(flight, TC_POINT_OVS_EXECUTE);
	}
}

struct tc_hook tc_receive_hooks[] = {
	TC_FUNCTION("__napi_schedule", "napi_struct", tc_on_napi_schedule, DEFAULT, .points = { TC_POINT_NIC_INTERRUPT }),
	TC_FUNCTION("__napi_schedule_irqoff", "napi_struct", tc_on_napi_schedule, DEFAULT),
	TC_FUNCTION("napi_watchdog", "hrtimer", tc_on_deferral_end, DEFAULT, .points = { TC_POINT_NIC_DEFERRED }),
	TC_TRACEPOINT("napi_poll", "napi_struct,number,number", tc_on_poll_end, BOUNDARY),
	TC_FUNCTION("ovs_dp_upcall", "_,sk_buff", tc_on_upcall, BOUNDARY, .module = "openvswitch",
		    .points = { TC_POINT_OVS_UPCALL }),
	TC_FUNCTION("ovs_execute_actions", "_,sk_buff", tc_on_execute, BOUNDARY, .module = "openvswitch",
		    .points = { TC_POINT_OVS_EXECUTE }),
	{}
};

struct tc_hook tc_ingress_hooks[] = {
	TC_TRACEPOINT("netif_receive_skb", "sk_buff", tc_on_receive, BOUNDARY, .essential = true,
		      .points = { TC_POINT_NIC_RECEIVE }),
	{ .groups = TC_GROUP_FINE, .points = { TC_POINT_DEVICE_RECEIVE } },
	{}
};
