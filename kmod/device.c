// SPDX-License-Identifier: GPL-2.0-only
#include <linux/if_arp.h>
#include <linux/module.h>
#include <linux/nsproxy.h>
#include <linux/rtnetlink.h>
#include <linux/seq_file.h>

#include "device.h"
#include "napi.h"
#include "provider.h"
#include "settings.h"

/* Changed under the RTNL. */
struct hlist_head tc_devices[1 << TC_DEVICE_BITS];
EXPORT_SYMBOL_GPL(tc_devices);

/* The recorder's namespace, which is only compared, and how many backends there have been in others. */
static const struct net *tc_home;
static u32 tc_foreign;

/* Where each VM has a namespace, as with KubeVirt, all their taps have the same ifindex. No ifindex has the top bit. */
static u32 tc_device_number(const struct tc_device *device)
{
	if (!tc_device_is_backend(device) || net_eq(dev_net(device->dev), tc_home))
		return device->dev->ifindex;
	return BIT(31) | tc_foreign++;
}

static int tc_device_add(const struct net_device *dev)
{
	struct tc_device found = {
		.dev = dev,
		.receive_point = TC_POINT_DEVICE_RECEIVE,
		.transmit_point = TC_POINT_DEVICE_TRANSMIT,
	}, *device;

	/* A failover master has a virtio parent, but may send by an SR-IOV function. */
	if (!netif_is_failover(dev) && !tc_providers_classify(dev, &found) && dev->dev.parent) {
		found.kind = TC_NIC;
		found.receive_point = TC_POINT_NIC_RECEIVE;
		found.transmit_point = TC_POINT_NIC_TRANSMIT;
		found.received = tc_nic_received;
	}
	found.number = tc_device_number(&found);
	found.room = min(found.room, tc_settings.carry);
	device = kzalloc(struct_size(device, taken, tc_device_is_backend(&found) ? TC_DEVICE_QUEUES : 0),
			 GFP_KERNEL);
	if (!device)
		return -ENOMEM;
	*device = found;
	hlist_add_head_rcu(&device->node, &tc_devices[tc_device_hash(dev)]);
	return 0;
}

/*
 * A move to another namespace is an unregister and a register. Arming does not
 * survive that, nor pass to a new device of the same name: it may be another
 * guest's. A device that we have no memory for goes untraced; its creation
 * must not fail for our sake.
 */
static int tc_device_event(struct notifier_block *block, unsigned long event, void *data)
{
	const struct net_device *dev = netdev_notifier_info_to_dev(data);
	struct tc_device *device = tc_device_find(dev);

	if (event == NETDEV_REGISTER && !device && tc_device_add(dev)) {
		pr_warn("no memory to trace %s\n", dev->name);
	} else if (event == NETDEV_UNREGISTER && device) {
		hlist_del_rcu(&device->node);
		kfree_rcu(device, rcu);
	}
	return NOTIFY_DONE;
}

static struct notifier_block tc_device_notifier = { .notifier_call = tc_device_event };

static int tc_device_arm(u32 ifindex, u32 room)
{
	const struct net_device *dev = __dev_get_by_index(current->nsproxy->net_ns, ifindex);
	struct tc_device *device = dev ? tc_device_find(dev) : NULL;

	if (!device)
		return -ENODEV;
	if (room > TC_ROOM_FULL)
		return -EINVAL;
	/* Only behind an Ethernet header is a trailer just padding. */
	if (device->kind == TC_VIRTUAL || dev->type != ARPHRD_ETHER)
		return -EMEDIUMTYPE;
	if (room == TC_ROOM_NONE)
		room = device->kind == TC_NIC ? TC_ROOM_LAST : TC_ROOM_FULL;
	device->room = min_t(u8, room, tc_settings.carry);
	device->armed = true;
	return 0;
}

int tc_devices_start(const struct tc_config *config)
{
	int i, err;

	tc_home = current->nsproxy->net_ns;
	tc_foreign = 0;
	/* This replays a register for every device, and unregistering the opposite. */
	err = register_netdevice_notifier(&tc_device_notifier);
	if (err)
		return err;
	rtnl_lock();
	for (i = 0; !err && i < TC_MAX_ARMED && config->armed[i].ifindex; i++)
		err = tc_device_arm(config->armed[i].ifindex, config->armed[i].room);
	rtnl_unlock();
	if (err)
		tc_devices_stop();
	return err;
}

void tc_devices_stop(void)
{
	unregister_netdevice_notifier(&tc_device_notifier);
}

void tc_devices_show(struct seq_file *file)
{
	static const char *const kinds[] = { "virtual", "nic", "frontend", "tap", "macvtap", "vif" };
	static const char *const rooms[] = { "none", "last", "full" };
	const struct tc_device *device;
	unsigned int i;

	seq_puts(file, "#      name            ifindex netns      kind     room mac               number\n");
	rtnl_lock();
	hash_for_each(tc_devices, i, device, node) {
		const struct net_device *dev = device->dev;

		seq_printf(file, "device %-15s %-7d %-10u %-8s %-4s %pM %u\n", dev->name, dev->ifindex,
			   dev_net(dev)->ns.inum, kinds[device->kind], rooms[device->room],
			   dev->dev_addr, device->number);
	}
	rtnl_unlock();
}
