// SPDX-License-Identifier: GPL-2.0-only
/*
 * tap, macvtap and vhost-net. Their structures are private, so we learn from
 * context: a packet that a thread sends belongs to that thread's last start,
 * and the packets that it has dequeued to its next signal.
 */
#include <linux/if_vlan.h>
#include <linux/module.h>
#include <linux/wait.h>
#include <net/rtnetlink.h>

#include "device.h"
#include "exits.h"
#include "leg.h"
#include "session.h"
#include "vcpu.h"

struct tc_kick {
	u64 tsc;		/* the first since the worker last started; 0 if none */
	u32 thread;
};

struct tc_worker {
	struct tc_kick kick;
	u64 start;
	struct tc_tally run;	/* sent since the start */
	bool signalled;		/* the batch waits only for its interrupt */
	struct tc_batch batch;
};

static struct tc_slots tc_kicks __read_mostly, tc_workers __read_mostly;

/* Also fires for refills and a tap's wake-ups, whose entries no one takes. */
static void tc_on_kick(const struct tc_hook *hook, const struct pt_regs *regs)
{
	struct tc_kick *kick = in_task() ? tc_slots_get(&tc_kicks, tc_argument(regs, 1)) : NULL;

	if (kick && !READ_ONCE(kick->tsc)) {
		kick->thread = current->pid;
		WRITE_ONCE(kick->tsc, tc_now());
	}
}

/*
 * The kick had &poll->wait and this has &poll->work. Without BTF, that is taken
 * to be the next field. Both are only keys: if it is not, vhost.kick never fires.
 */
static void tc_on_worker(const struct tc_hook *hook, const struct pt_regs *regs)
{
	struct tc_kick *kick = tc_slots_find(&tc_kicks, tc_argument(regs, 1) - tc_settings.vhost_work);
	struct tc_worker *worker = tc_slots_get(&tc_workers, current);

	if (!worker)
		return;
	worker->kick.tsc = kick ? xchg(&kick->tsc, 0) : 0;
	worker->kick.thread = kick ? kick->thread : 0;
	worker->start = tc_now();
	worker->run = (struct tc_tally){};
}

static struct tc_tally tc_tap_received(const struct sk_buff *skb, struct tc_flight *flight)
{
	/* With RPS this runs in a softirq, on top of any thread. */
	struct tc_worker *worker = in_task() ? tc_slots_find(&tc_workers, current) : NULL;

	/* With vhost=off no thread has a start. */
	if (!worker || !worker->start)
		return (struct tc_tally){};
	if (flight) {
		if (worker->kick.tsc)
			__tc_flight_stamp(flight, TC_POINT_VHOST_KICK, worker->kick.tsc, worker->kick.thread, 0, 0);
		__tc_flight_stamp(flight, TC_POINT_VHOST_WORKER, worker->start, current->pid, 0, 0);
	}
	return tc_tally_add(&worker->run, skb);
}

/* A macvtap takes its guest's packets from the receive path, so they travel by key. */
static void tc_on_macvtap_enqueue(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct sk_buff *skb = *(struct sk_buff **)tc_argument(regs, 1);
	struct tc_device *device = tc_device_find(skb->dev);
	struct tc_flight *flight = tc_leg_find(skb);

	if (!flight || !device || device->kind != TC_MACVTAP)
		return;
	tc_flight_stamp(flight, TC_POINT_TAP_ENQUEUE, tc_now(), tc_thread(), 0, tc_stamp_detail(device->number, 0));
	tc_flight_joins_backend(device, skb, flight);
}

static noinline void tc_dequeue_traced(struct tc_device *device, const struct sk_buff *skb,
				       struct tc_flight *flight)
{
	struct tc_worker *worker = tc_slots_get(&tc_workers, current);
	u64 now = tc_now();

	if (worker) {
		/* QEMU's own threads never signal, and a guest that polls gets no interrupt. */
		if (worker->signalled || (!(current->flags & TC_WORKER_FLAGS) &&
					  worker->batch.count >= TC_BATCH))
			worker->batch.count = 0;
		worker->signalled = false;
		tc_batch_add(&worker->batch, flight->id, flight->groups, now);
	}
	tc_flight_taken(device, skb, flight, TC_POINT_VHOST_DEQUEUE, now);
	tc_tally_add(tc_device_taken(device, skb), skb);
	if (tc_is_always_on() && worker && worker->batch.count == 1)
		tc_flight_pass(flight, skb, &worker->batch);
	else
		tc_flight_finish(flight, skb);
}

/* Fires for every socket's skbs, whose dev may hold anything. */
TC_HANDLER(tc_on_copy, (void *hook, const struct sk_buff *skb, int length), (hook, skb, length))
{
	struct tc_device *device = tc_device_find(skb->dev);
	struct tc_flight *flight;

	if (!device || (device->kind != TC_TAP && device->kind != TC_MACVTAP))
		return;
	/* A tagged frame is copied in two calls, of which the first has only its addresses. */
	if (unlikely(length == 2 * ETH_ALEN) && skb_vlan_tag_present(skb))
		return;
	flight = tc_leg_find(skb);
	if (flight && flight->state == TC_FLIGHT_BACKEND)
		tc_dequeue_traced(device, skb, flight);
	else
		tc_tally_add(tc_device_taken(device, skb), skb);
}

static noinline void tc_signal_traced(struct tc_worker *worker)
{
	u64 now = tc_now();

	tc_check_wait(worker->batch.since, now);
	tc_batch_stamp(&worker->batch, TC_POINT_VHOST_SIGNAL, now, tc_batch_count(&worker->batch));
	worker->batch.since = now;
	worker->signalled = true;
}

/* vhost_signal() is inlined. This also serves transmit completions, when the batch is empty. */
static void tc_on_signal(const struct tc_hook *hook, const struct pt_regs *regs)
{
	struct tc_worker *worker = tc_slots_find(&tc_workers, current);

	if (!worker || !worker->batch.count)
		return;
	if (worker->signalled)
		worker->batch.count = 0;
	else
		tc_signal_traced(worker);
}

static noinline void tc_interrupt_traced(struct tc_worker *worker, u32 vcpu_id)
{
	tc_vcpu_interrupt(vcpu_id, &worker->batch);
	worker->batch.count = 0;
}

/* An irqfd delivers an MSI in the thread that signalled it. */
TC_HANDLER(tc_on_interrupt, (void *hook, u32 vcpu_id), (hook, vcpu_id))
{
	struct tc_worker *worker = tc_slots_find(&tc_workers, current);

	if (worker && worker->batch.count && in_task())
		tc_interrupt_traced(worker, vcpu_id);
}

static bool tc_tap_classify(const struct net_device *dev, struct tc_device *device)
{
	const char *kind = dev->rtnl_link_ops ? dev->rtnl_link_ops->kind : "";

	/* A tun has no Ethernet header, and leads to a VPN rather than to a guest. */
	if (!strcmp(kind, "tun") && dev->addr_len)
		device->kind = TC_TAP;
	else if (!strcmp(kind, "macvtap"))
		device->kind = TC_MACVTAP;
	else
		return false;
	device->receive_point = TC_POINT_TAP_RECEIVE;
	device->transmit_point = TC_POINT_TAP_ENQUEUE;
	device->received = tc_tap_received;
	return true;
}

static void tc_vhost_reset(void)
{
	tc_slots_clear(&tc_kicks);
	tc_slots_clear(&tc_workers);
	tc_vcpu_reset();
}

static struct tc_hook tc_vhost_hooks[] = {
	{ .groups = TC_GROUP_BOUNDARY, .points = { TC_POINT_TAP_RECEIVE, TC_POINT_TAP_ENQUEUE } },
	{ .groups = TC_GROUP_DEFAULT, .points = { TC_POINT_VHOST_WORKER } },
	{ .groups = TC_GROUP_FINE, .points = { TC_POINT_VCPU_INTERRUPT } },
	TC_FUNCTION("handle_tx_kick", "~vhost_work", tc_on_worker, BOUNDARY, .module = "vhost_net"),
	TC_FUNCTION("vhost_poll_wakeup", "~wait_queue_entry", tc_on_kick, BOUNDARY, .module = "vhost",
		    .points = { TC_POINT_VHOST_KICK }),
	TC_FUNCTION("vhost_add_used_and_signal_n", "-", tc_on_signal, BOUNDARY, .module = "vhost",
		    .points = { TC_POINT_VHOST_SIGNAL }),
	TC_FUNCTION("tap_handle_frame", "sk_buff*", tc_on_macvtap_enqueue, BOUNDARY, .module = "tap"),
	TC_TRACEPOINT("skb_copy_datagram_iovec", "sk_buff,number", tc_on_copy, BOUNDARY, .essential = true,
		      .points = { TC_POINT_VHOST_DEQUEUE }),
	TC_TRACEPOINT("kvm_apic_accept_irq", "number", tc_on_interrupt, DEFAULT, .module = "kvm"),
	{}
};

static struct tc_provider tc_vhost = {
	.hooks = { tc_vhost_hooks, tc_vcpu_hooks, tc_exit_hooks },
	.classify = tc_tap_classify,
	.reset = tc_vhost_reset,
};

static int __init tc_vhost_init(void)
{
	int err = tc_slots_init(&tc_kicks, tc_sizes.threads, sizeof(struct tc_kick), 120 * HZ);

	if (err)
		return err;
	err = tc_slots_init(&tc_workers, tc_sizes.threads / 4, sizeof(struct tc_worker), 10 * HZ);
	if (err)
		goto uninit_kicks;
	err = tc_vcpu_init();
	if (err)
		goto uninit_workers;
	tc_provider_register(&tc_vhost);
	return 0;

uninit_workers:
	tc_slots_uninit(&tc_workers);
uninit_kicks:
	tc_slots_uninit(&tc_kicks);
	return err;
}
module_init(tc_vhost_init);

static void __exit tc_vhost_exit(void)
{
	tc_provider_unregister(&tc_vhost);
	tc_vcpu_uninit();
	tc_slots_uninit(&tc_workers);
	tc_slots_uninit(&tc_kicks);
}
module_exit(tc_vhost_exit);

MODULE_DESCRIPTION("Time Capsule: points in KVM hosts");
MODULE_LICENSE("GPL");
MODULE_VERSION(TC_VERSION);
