// SPDX-License-Identifier: GPL-2.0-only
#include <linux/nsproxy.h>

#include "hardware.h"
#include "napi.h"

/* A driver that will not stamp a packet does not say so. */
#define TC_STAMP_PATIENCE	(HZ / 20)

/* A packet socket's destructor would hand the frame's memory back to its owner. A tun's socket has no family. */
static bool tc_may_orphan(const struct sk_buff *skb)
{
	int family = skb->sk ? skb->sk->sk_family : AF_UNSPEC;

	if (skb->sk && !skb->destructor)
		return false;
	return !tc_driver_needs_socket(skb) && (family == AF_INET || family == AF_INET6 || family == AF_UNSPEC);
}

/*
 * A hardware stamp would take the place of an application's software stamp.
 * Copying and orphaning both may sleep on PREEMPT_RT.
 */
static bool tc_may_ask(const struct tc_device *device, struct sk_buff *skb)
{
	return READ_ONCE(device->ask) != TC_ASK_NEVER && !IS_ENABLED(CONFIG_PREEMPT_RT) && !skb_is_gso(skb) &&
	       !skb_shared(skb) && !skb_zcopy(skb) && !(skb_shinfo(skb)->tx_flags & SKBTX_ANY_TSTAMP) &&
	       tc_may_orphan(skb);
}

static bool tc_await_stamp(struct tc_awaited *awaited, const struct sk_buff *skb, const struct sock *sk, u64 leg)
{
	unsigned long flags;
	bool free;

	raw_spin_lock_irqsave(&awaited->lock, flags);
	free = !awaited->skb || time_after(jiffies, awaited->since + TC_STAMP_PATIENCE);
	if (free) {
		awaited->skb = skb;
		awaited->sk = sk;
		awaited->leg = leg;
		awaited->since = jiffies;
	}
	raw_spin_unlock_irqrestore(&awaited->lock, flags);
	if (!free)
		tc_count(stamps_busy);
	return free;
}

noinline void tc_hardware_transmit(struct tc_device *device, struct sk_buff *skb, u64 leg)
{
	/* The stamp that an application has asked for serves us too. */
	if (skb_shinfo(skb)->tx_flags & SKBTX_HW_TSTAMP) {
		tc_await_stamp(&device->awaited, skb, skb->sk, leg);
		return;
	}
	if (!tc_may_ask(device, skb)) {
		tc_count(stamps_unasked);
		return;
	}
	if (!tc_await_stamp(&device->awaited, skb, NULL, leg))
		return;
	/* The flags are shared with TCP's own copy, whose retransmission would ask too, and with a socket. */
	if (skb_unclone(skb, GFP_ATOMIC)) {
		tc_count(no_memory);
		return;
	}
	skb_orphan(skb);
	skb_shinfo(skb)->tx_flags |= SKBTX_HW_TSTAMP;
	tc_count(stamps_asked);
}

/* Drivers call this from any context. With no stamp, it is for a software one. */
static void tc_on_stamp_sent(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct skb_shared_hwtstamps *stamp = tc_argument(regs, 2);
	const struct sk_buff *skb = tc_argument(regs, 1);
	struct tc_device *device = stamp ? tc_device_find(skb->dev) : NULL;
	struct tc_awaited *awaited;
	unsigned long flags;

	if (!device || !device->stamping)
		return;
	awaited = &device->awaited;
	raw_spin_lock_irqsave(&awaited->lock, flags);
	if (awaited->skb == skb && awaited->sk == skb->sk) {
		awaited->skb = NULL;
		__tc_ring_write(TC_RECORD_STAMP, TC_POINT_NIC_HARDWARE_TRANSMIT, awaited->leg, tc_now(), 0,
				device->dev->ifindex, stamp->hwtstamp);
	}
	raw_spin_unlock_irqrestore(&awaited->lock, flags);
}

/* Of all packets, traced or not. Those for which we ask have no socket. */
TC_HANDLER(tc_on_stamp_wanted, (void *hook, const struct sk_buff *skb, const struct net_device *dev),
	   (hook, skb, dev))
{
	struct tc_device *device;

	if (likely(!(skb_shinfo(skb)->tx_flags & SKBTX_HW_TSTAMP)) || !skb->sk)
		return;
	device = tc_device_find(dev);
	if (device && READ_ONCE(device->ask) == TC_ASK_ALONE)
		WRITE_ONCE(device->ask, TC_ASK_NEVER);
}

/* A merged skb has the stamp of its first packet, and a journey follows its last. */
static struct tc_tally tc_hardware_received(const struct sk_buff *skb, struct tc_flight *flight)
{
	ktime_t stamp = flight && !skb_is_gso(skb) ? tc_receive_stamp(skb) : 0;

	if (stamp)
		__tc_ring_write(TC_RECORD_STAMP, TC_POINT_NIC_HARDWARE_RECEIVE, flight->id, tc_now(), 0,
				skb->dev->ifindex, stamp);
	return tc_nic_received(skb, flight);
}

static int tc_hardware_add(const struct tc_stamping *nic)
{
	const struct net_device *dev = __dev_get_by_index(current->nsproxy->net_ns, nic->ifindex);
	struct tc_device *device = dev ? tc_device_find(dev) : NULL;

	if (!device || device->kind != TC_NIC)
		return -ENODEV;
	if (nic->ask > TC_ASK_ALWAYS)
		return -EINVAL;
	raw_spin_lock_init(&device->awaited.lock);
	device->received = tc_hardware_received;
	device->ask = nic->ask;
	device->stamping = true;
	return 0;
}

int tc_hardware_start(const struct tc_config *config)
{
	struct tc_stamping nics[TC_MAX_STAMPING];
	int i, err = 0;

	if (config->stamping_count > TC_MAX_STAMPING || (config->stamping_count && !(config->groups & TC_GROUP_HARDWARE)))
		return -EINVAL;
	if (copy_from_user(nics, u64_to_user_ptr(config->stamping), config->stamping_count * sizeof(*nics)))
		return -EFAULT;
	rtnl_lock();
	for (i = 0; !err && i < config->stamping_count; i++)
		err = tc_hardware_add(&nics[i]);
	rtnl_unlock();
	return err;
}

struct tc_hook tc_hardware_hooks[] = {
	TC_TRACEPOINT("net_dev_start_xmit", "sk_buff,net_device", tc_on_stamp_wanted, HARDWARE, .essential = true),
	TC_FUNCTION("skb_tstamp_tx", "sk_buff,skb_shared_hwtstamps", tc_on_stamp_sent, HARDWARE,
		    .points = { TC_POINT_NIC_HARDWARE_TRANSMIT }),
	{ .groups = TC_GROUP_HARDWARE, .points = { TC_POINT_NIC_HARDWARE_RECEIVE, TC_POINT_NIC_CLOCK } },
	{}
};
