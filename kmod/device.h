/* SPDX-License-Identifier: GPL-2.0-only */
/* What a recording knows of each network device. Look-ups need preemption off, or the RTNL. */
#ifndef TC_DEVICE_H
#define TC_DEVICE_H

#include <linux/hashtable.h>
#include <linux/netdevice.h>
#include <linux/rtnetlink.h>
#include <net/sock.h>

#include "abi.h"
#include "stamp.h"

#define TC_DEVICE_BITS		10
#define TC_DEVICE_QUEUES	64

struct seq_file;

/* All but TC_VIRTUAL are edges: there a packet enters or leaves this kernel. */
enum tc_device_kind { TC_VIRTUAL, TC_NIC, TC_FRONTEND, TC_TAP, TC_MACVTAP, TC_VIF };

/* The packet whose transmit stamp a NIC is yet to give. The pointers are only compared. */
struct tc_awaited {
	raw_spinlock_t lock;	/* for the rest */
	const struct sk_buff *skb;
	const struct sock *sk;
	unsigned long since;
	u64 leg;
};

struct tc_device {
	struct hlist_node node;
	const struct net_device *dev;
	/*
	 * Called for each packet that enters here, with its leg if it is traced,
	 * to stamp the handovers before it. With a leg, interrupts are off.
	 * Returns what was ahead of the packet.
	 */
	struct tc_tally (*received)(const struct sk_buff *skb, struct tc_flight *flight);
	u32 number;		/* in stamps and histograms */
	u16 frame_limit;	/* a frame within this size must stay within it */
	u8 kind;
	u8 room;
	u8 receive_point;
	u8 transmit_point;
	bool armed;
	bool stamping;		/* its hardware stamps are wanted */
	u8 ask;			/* enum tc_ask */
	struct rcu_head rcu;

	/* Legs begun since the ring became crowded. */
	unsigned int begun ____cacheline_aligned;
	struct tc_awaited awaited;
	/* What a backend has passed on to its guest, of any flow. */
	struct {
		struct tc_tally tally;
	} ____cacheline_aligned taken[];
};

extern struct hlist_head tc_devices[1 << TC_DEVICE_BITS];

static __always_inline unsigned int tc_device_hash(const struct net_device *dev)
{
	return hash_32((unsigned long)dev, TC_DEVICE_BITS);
}

/* dev is only compared, so it may be garbage. */
static __always_inline struct tc_device *tc_device_find(const struct net_device *dev)
{
	struct tc_device *device;

	RCU_LOCKDEP_WARN(preemptible() && !lockdep_rtnl_is_held(), "a device may be freed under us");
	hlist_for_each_entry_rcu_notrace(device, &tc_devices[tc_device_hash(dev)], node)
		if (likely(device->dev == dev))
			return device;
	return NULL;
}

static inline bool tc_device_is_backend(const struct tc_device *device)
{
	return device->kind >= TC_TAP;
}

/* Whether the other side is part of the trace, so that its capsules decide for us. */
static inline bool tc_device_is_trusted(const struct tc_device *device)
{
	return device->armed || device->kind == TC_FRONTEND;
}

/* For backends only. */
static inline struct tc_tally *tc_device_taken(struct tc_device *device, const struct sk_buff *skb)
{
	return &device->taken[skb_get_queue_mapping(skb) % TC_DEVICE_QUEUES].tally;
}

/* The leg has just been stamped as it joins a backend's queue. */
static __always_inline void tc_flight_joins_backend(struct tc_device *device, const struct sk_buff *skb,
						    struct tc_flight *flight)
{
	flight->taken = *tc_device_taken(device, skb);
	flight->state = TC_FLIGHT_BACKEND;
	if (tc_is_always_on())
		tc_held_goes_to(flight->held, device->number);
}

/* A backend passes a traced skb to its guest. Call this before adding it to the tally. */
static __always_inline void tc_flight_taken(struct tc_device *device, const struct sk_buff *skb,
					    struct tc_flight *flight, u8 point, u64 tsc)
{
	const struct tc_tally *taken = tc_device_taken(device, skb);

	tc_flight_log(flight, point, tsc, tc_thread(), taken->packets - flight->taken.packets,
		      tc_stamp_detail(device->number, taken->bytes - flight->taken.bytes));
}

/* As with kTLS, which the NIC encrypts by the socket's keys. */
static __always_inline bool tc_driver_needs_socket(const struct sk_buff *skb)
{
#ifdef CONFIG_SOCK_VALIDATE_XMIT
	return skb->sk && sk_fullsock(skb->sk) && skb->sk->sk_validate_xmit_skb;
#else
	return false;
#endif
}

static inline bool tc_device_on_bus(const struct net_device *dev, const char *bus)
{
	const struct device *parent = dev->dev.parent;

	return parent && parent->bus && !strcmp(parent->bus->name, bus);
}

int tc_devices_start(const struct tc_config *config);
void tc_devices_stop(void);
void tc_devices_show(struct seq_file *file);

#endif
