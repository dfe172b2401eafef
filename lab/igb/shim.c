// SPDX-License-Identifier: GPL-2.0-only
/*
 * Makes the lab's emulated igb, which is eth0, stamp all IPv4 packets that it receives. Never load it elsewhere.
 *
 * That chip stamps only what it takes for PTP. We tell it that IPv4's EtherType is PTP's, and that the first
 * byte of an IPv4 header is the wanted message. The second byte must then pass for version 2, so the sending
 * host marks the TOS, and the receiving one takes the mark off before anything else sees the packet.
 */
#include <linux/ethtool.h>
#include <linux/ip.h>
#include <linux/module.h>
#include <linux/net_tstamp.h>
#include <linux/netdevice.h>
#include <linux/pci.h>
#include <linux/rtnetlink.h>
#include <linux/tracepoint.h>
#include <net/checksum.h>

#define ETQF0		0x5cb0
#define ETQF_PTP	(BIT(26) | BIT(30))
#define TSYNCRXCFG	0x5f50
#define RXSATRH		0xb630
#define MARK		0xf2
#define RING		256

static struct net_device *nic;
static void __iomem *registers;
static const struct net_device_ops *driver;
static const struct ethtool_ops *driver_ethtool;
static struct net_device_ops ours;
static struct ethtool_ops our_ethtool;
static bool all;

static int shown(int filter)
{
	return all ? HWTSTAMP_FILTER_ALL : filter;
}

static int told_to_driver(int filter)
{
	return filter == HWTSTAMP_FILTER_ALL ? HWTSTAMP_FILTER_PTP_V2_EVENT : filter;
}

static void follow(int filter)
{
	all = filter == HWTSTAMP_FILTER_ALL;
	writel(all ? ETQF_PTP | ETH_P_IP : 0, registers + ETQF0);
	if (all)
		writel(0x45 << 8, registers + TSYNCRXCFG);
	readl(registers + RXSATRH);
}

static int shim_ioctl(struct net_device *dev, struct ifreq *request, int command)
{
	int __user *filter = request->ifr_data + offsetof(struct hwtstamp_config, rx_filter);
	int wanted = 0, got, err;

	if (command == SIOCSHWTSTAMP && (get_user(wanted, filter) || put_user(told_to_driver(wanted), filter)))
		return -EFAULT;
	err = driver->ndo_eth_ioctl(dev, request, command);
	if (err || (command != SIOCSHWTSTAMP && command != SIOCGHWTSTAMP))
		return err;
	if (command == SIOCSHWTSTAMP)
		follow(wanted);
	return get_user(got, filter) ?: put_user(shown(got), filter);
}

#ifdef HAVE_HWTSTAMP_OPS
static int shim_get(struct net_device *dev, struct kernel_hwtstamp_config *config)
{
	int err = driver->ndo_hwtstamp_get(dev, config);

	config->rx_filter = shown(config->rx_filter);
	return err;
}

static int shim_set(struct net_device *dev, struct kernel_hwtstamp_config *config, struct netlink_ext_ack *ack)
{
	int wanted = config->rx_filter, err;

	config->rx_filter = told_to_driver(wanted);
	err = driver->ndo_hwtstamp_set(dev, config, ack);
	if (!err)
		follow(wanted);
	config->rx_filter = shown(config->rx_filter);
	return err;
}
#endif

static int shim_abilities(struct net_device *dev, struct kernel_ethtool_ts_info *info)
{
	int err = driver_ethtool->get_ts_info(dev, info);

	info->rx_filters |= BIT(HWTSTAMP_FILTER_ALL);
	return err;
}

static void set_tos(struct iphdr *ip, u8 tos)
{
	__be16 old = *(__be16 *)ip;

	ip->tos = tos;
	csum_replace2(&ip->check, old, *(__be16 *)ip);
}

static netdev_tx_t shim_transmit(struct sk_buff *skb, struct net_device *dev)
{
	if (skb->protocol == htons(ETH_P_IP) && skb_headlen(skb) >= ETH_HLEN + sizeof(struct iphdr) &&
	    !((struct iphdr *)(skb->data + ETH_HLEN))->tos && !skb_cow_head(skb, 0))
		set_tos((struct iphdr *)(skb->data + ETH_HLEN), MARK);
	return driver->ndo_start_xmit(skb, dev);
}

/* The chip holds one stamp until RXSATRH is read, which Linux never does. Its packet may have been dropped. */
static void shim_received(void *unused, const struct sk_buff *skb)
{
	static unsigned int unstamped;
	struct iphdr *ip = (struct iphdr *)skb->data;

	if (skb->dev != nic)
		return;
	if (skb_shinfo(skb)->hwtstamps.hwtstamp || ++unstamped > RING) {
		readl(registers + RXSATRH);
		unstamped = 0;
	}
	if (skb->protocol == htons(ETH_P_IP) && skb_headlen(skb) >= sizeof(*ip) && ip->tos == MARK)
		set_tos(ip, 0);
}

static void attach(struct tracepoint *tracepoint, void *err)
{
	if (!strcmp(tracepoint->name, "napi_gro_receive_entry"))
		*(int *)err = tracepoint_probe_register(tracepoint, shim_received, NULL);
}

static int __init shim_init(void)
{
	int err = -ENOENT;

	nic = dev_get_by_name(&init_net, "eth0");
	if (!nic || !nic->dev.parent || strcmp(dev_driver_string(nic->dev.parent), "igb"))
		return -ENODEV;
	registers = pci_iomap(to_pci_dev(nic->dev.parent), 0, 0);
	if (!registers)
		return -ENOMEM;
	for_each_kernel_tracepoint(attach, &err);
	if (err)
		return err;
	driver = nic->netdev_ops;
	ours = *driver;
	ours.ndo_start_xmit = shim_transmit;
	ours.ndo_eth_ioctl = shim_ioctl;
#ifdef HAVE_HWTSTAMP_OPS
	if (driver->ndo_hwtstamp_set) {
		ours.ndo_hwtstamp_get = shim_get;
		ours.ndo_hwtstamp_set = shim_set;
	}
#endif
	driver_ethtool = nic->ethtool_ops;
	our_ethtool = *driver_ethtool;
	our_ethtool.get_ts_info = shim_abilities;
	rtnl_lock();
	WRITE_ONCE(nic->netdev_ops, &ours);
	nic->ethtool_ops = &our_ethtool;
	rtnl_unlock();
	return 0;
}
module_init(shim_init);

MODULE_DESCRIPTION("Receive stamps for all IPv4 on the lab's emulated igb");
MODULE_LICENSE("GPL");
