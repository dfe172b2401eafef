// SPDX-License-Identifier: GPL-2.0-only
/*
 * xen-netback. From a guest, an event schedules NAPI, whose poll hands up the
 * packets. To a guest, a thread copies a batch, notifies, and only then frees
 * the skbs, through kfree_skb as if it had dropped them. So those frees tell
 * us what was in the batch, and the stamps get the times kept from before.
 */
#include <linux/module.h>

#include "device.h"
#include "leg.h"
#include "napi.h"
#include "session.h"

struct tc_copier {
	u64 copy;
	u64 notify;		/* 0 if the guest was polling, and needed none */
	u32 gathered;
	u32 batch;
	bool flushing;
};

static struct tc_slots tc_copiers __read_mostly;
static DEFINE_PER_CPU(const struct net_device *, tc_polled);
/* The last place that was found to be the flush, and the last that was not. */
static void *tc_flush_place, *tc_other_place;

static void tc_on_event(const struct tc_hook *hook, const struct pt_regs *regs)
{
	tc_napi_scheduled(tc_argument(regs, 1));
}

static void tc_on_poll(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct napi_struct *napi = tc_argument(regs, 1);
	struct tc_napi *state = tc_napi_of(napi->napi_id);

	if (state)
		state->poll = tc_now();
	tc_napi_polling(napi->napi_id);
	__this_cpu_write(tc_polled, napi->dev);
}

static struct tc_tally tc_vif_received(const struct sk_buff *skb, struct tc_flight *flight)
{
	struct tc_napi *state = tc_napi_polled();

	/* With RPS the packet may be another vif's, handed up long after its poll. */
	if (!state || __this_cpu_read(tc_polled) != skb->dev)
		return (struct tc_tally){};
	if (flight) {
		if (state->interrupt)
			__tc_flight_stamp(flight, TC_POINT_NETBACK_EVENT, state->interrupt, 0, 0, 0);
		if (state->poll)
			__tc_flight_stamp(flight, TC_POINT_NETBACK_POLL, state->poll, tc_thread(), 0, 0);
	}
	return tc_tally_add(&state->run, skb);
}

static void tc_on_gather(const struct tc_hook *hook, const struct pt_regs *regs)
{
	struct tc_copier *copier = tc_slots_get(&tc_copiers, current);

	if (copier)
		copier->gathered++;
}

static void tc_on_flush(const struct tc_hook *hook, const struct pt_regs *regs)
{
	struct tc_copier *copier = tc_slots_get(&tc_copiers, current);

	if (copier)
		*copier = (struct tc_copier){ .copy = tc_now(), .batch = copier->gathered, .flushing = true };
}

static void tc_on_notify(const struct tc_hook *hook, const struct pt_regs *regs)
{
	struct tc_copier *copier = in_task() ? tc_slots_find(&tc_copiers, current) : NULL;

	if (copier && copier->flushing) {
		copier->notify = tc_now();
		copier->flushing = false;
	}
}

/* The same thread also frees the packets that its guest was too slow for. Those are drops. */
static bool tc_is_flush(void *place)
{
	static const char flush[] = "xenvif_rx_copy_flush";
	char name[sizeof(flush)];
	bool found;

	if (place == READ_ONCE(tc_flush_place) || place == READ_ONCE(tc_other_place))
		return place == READ_ONCE(tc_flush_place);
	snprintf(name, sizeof(name), "%ps", place);
	found = !strcmp(name, flush);
	WRITE_ONCE(*(found ? &tc_flush_place : &tc_other_place), place);
	return found;
}

static bool tc_vif_delivered(struct sk_buff *skb, void *place)
{
	struct tc_copier *copier = in_task() ? tc_slots_find(&tc_copiers, current) : NULL;
	struct tc_device *device = tc_device_find(skb->dev);
	struct tc_flight *flight;

	if (!device || device->kind != TC_VIF || !tc_is_flush(place))
		return false;
	flight = tc_leg_find(skb);
	if (flight && copier && copier->copy) {
		tc_flight_taken(device, skb, flight, TC_POINT_NETBACK_COPY, copier->copy);
		if (copier->notify)
			tc_flight_log(flight, TC_POINT_NETBACK_NOTIFY, copier->notify, current->pid, copier->batch, 0);
	}
	if (flight)
		tc_flight_finish(flight, skb);
	if (copier)
		copier->flushing = false;
	tc_tally_add(tc_device_taken(device, skb), skb);
	return true;
}

static bool tc_vif_classify(const struct net_device *dev, struct tc_device *device)
{
	if (!tc_device_on_bus(dev, "xen-backend"))
		return false;
	device->kind = TC_VIF;
	device->receive_point = TC_POINT_VIF_RECEIVE;
	device->transmit_point = TC_POINT_NETBACK_ENQUEUE;
	device->received = tc_vif_received;
	return true;
}

static void tc_netback_reset(void)
{
	tc_slots_clear(&tc_copiers);
	tc_flush_place = NULL;
	tc_other_place = NULL;
}

static struct tc_hook tc_netback_hooks[] = {
	{ .groups = TC_GROUP_BOUNDARY,
	  .points = { TC_POINT_VIF_RECEIVE, TC_POINT_NETBACK_ENQUEUE, TC_POINT_NETBACK_EVENT } },
	{ .groups = TC_GROUP_DEFAULT, .points = { TC_POINT_NETBACK_POLL } },
	/* With the default points, the core hooks this function. */
	TC_FUNCTION("__napi_schedule", "napi_struct", tc_on_event, BOUNDARY, .unless = TC_GROUP_DEFAULT),
	TC_FUNCTION("xenvif_poll", "napi_struct", tc_on_poll, BOUNDARY, .module = "xen_netback"),
	TC_FUNCTION("xenvif_rx_skb", "-", tc_on_gather, DEFAULT, .module = "xen_netback"),
	TC_FUNCTION("xenvif_rx_copy_flush", "-", tc_on_flush, BOUNDARY, .module = "xen_netback",
		    .points = { TC_POINT_NETBACK_COPY }),
	TC_FUNCTION("notify_remote_via_irq", "-", tc_on_notify, BOUNDARY, .points = { TC_POINT_NETBACK_NOTIFY }),
	{}
};

static struct tc_provider tc_netback = {
	.hooks = { tc_netback_hooks },
	.classify = tc_vif_classify,
	.reset = tc_netback_reset,
	.delivered = tc_vif_delivered,
};

static int __init tc_netback_init(void)
{
	int err = tc_slots_init(&tc_copiers, tc_sizes.threads / 4, sizeof(struct tc_copier), 10 * HZ);

	if (!err)
		tc_provider_register(&tc_netback);
	return err;
}
module_init(tc_netback_init);

static void __exit tc_netback_exit(void)
{
	tc_provider_unregister(&tc_netback);
	tc_slots_uninit(&tc_copiers);
}
module_exit(tc_netback_exit);

MODULE_DESCRIPTION("Time Capsule: points in Xen's dom0");
MODULE_LICENSE("GPL");
MODULE_VERSION(TC_VERSION);
