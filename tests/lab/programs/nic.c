// SPDX-License-Identifier: GPL-2.0-only
/*
 * Two NICs back to back, `near` and `far`, with habits of real ones that QEMU's lack: partial GSO, IPsec
 * offload, receiving through napi_gro_frags(), and one interrupt for all that comes within a while.
 * `upper` hands its packets to `near`, as Hyper-V's netvsc does to its virtual function.
 */
#include <linux/etherdevice.h>
#include <linux/hrtimer.h>
#include <linux/module.h>
#include <linux/platform_device.h>
#include <linux/rtnetlink.h>

#define WEIGHT 16

struct nic {
	struct napi_struct napi;
	struct sk_buff_head ring;
	struct hrtimer interrupt;
	struct net_device *peer;
};

static unsigned int delay_ms = 1;
module_param(delay_ms, uint, 0644);

static const char *const names[] = { "near", "far", "upper" };
static struct net_device *devices[ARRAY_SIZE(names)];
static struct platform_device *bus;
static const struct xfrmdev_ops ipsec;

static enum hrtimer_restart nic_interrupt(struct hrtimer *timer)
{
	napi_schedule(&container_of(timer, struct nic, interrupt)->napi);
	return HRTIMER_NORESTART;
}

static void nic_receive(struct napi_struct *napi, const struct sk_buff *frame)
{
	struct sk_buff *skb = napi_get_frags(napi);
	struct page *page = skb ? dev_alloc_page() : NULL;

	if (!page)
		return;
	skb_copy_bits(frame, 0, page_address(page), frame->len);
	skb_add_rx_frag(skb, 0, page, 0, frame->len, PAGE_SIZE);
	skb->ip_summed = CHECKSUM_COMPLETE;
	skb->csum = csum_partial(page_address(page) + ETH_HLEN, frame->len - ETH_HLEN, 0);
	napi_gro_frags(napi);
}

static int nic_poll(struct napi_struct *napi, int budget)
{
	struct nic *nic = container_of(napi, struct nic, napi);
	struct sk_buff *frame;
	int done;

	for (done = 0; done < budget && (frame = skb_dequeue(&nic->ring)); done++) {
		nic_receive(napi, frame);
		consume_skb(frame);
	}
	if (done < budget)
		napi_complete_done(napi, done);
	return done;
}

/* What is still GSO here leaves for nowhere. */
static netdev_tx_t nic_transmit(struct sk_buff *skb, struct net_device *dev)
{
	struct net_device *to = ((struct nic *)netdev_priv(dev))->peer;
	struct nic *peer = netdev_priv(to);

	if (dev == devices[2]) {
		skb->dev = to;
		dev_queue_xmit(skb);
	} else if (skb_is_gso(skb) || (skb->ip_summed == CHECKSUM_PARTIAL && skb_checksum_help(skb))) {
		dev->stats.tx_compressed += skb_is_gso(skb) && skb_shinfo(skb)->gso_type & SKB_GSO_PARTIAL;
		consume_skb(skb);
	} else {
		skb_orphan(skb);
		skb_queue_tail(&peer->ring, skb);
		if (!hrtimer_is_queued(&peer->interrupt))
			hrtimer_start(&peer->interrupt, ms_to_ktime(delay_ms), HRTIMER_MODE_REL);
	}
	return NETDEV_TX_OK;
}

static const struct net_device_ops nic_ops = { .ndo_start_xmit = nic_transmit };

/* The lab is thrown away afterwards, so there is no way to unload, and no cleaning up. */
static int __init nic_init(void)
{
	int i, err = 0;

	bus = platform_device_register_simple("timecapsule-nic", 0, NULL, 0);
	for (i = 0; i < ARRAY_SIZE(names); i++) {
		struct net_device *dev = alloc_netdev(sizeof(struct nic), names[i], NET_NAME_UNKNOWN, ether_setup);
		struct nic *nic;

		if (!dev || IS_ERR(bus))
			return -ENOMEM;
		devices[i] = dev;
		nic = netdev_priv(dev);
		SET_NETDEV_DEV(dev, &bus->dev);
		eth_hw_addr_random(dev);
		dev->netdev_ops = &nic_ops;
		dev->gso_partial_features = NETIF_F_GSO_UDP_L4;
		dev->features = NETIF_F_SG | NETIF_F_HW_CSUM | NETIF_F_GSO_PARTIAL | NETIF_F_GSO_UDP_L4;
		dev->xfrmdev_ops = &ipsec;
		skb_queue_head_init(&nic->ring);
		hrtimer_init(&nic->interrupt, CLOCK_MONOTONIC, HRTIMER_MODE_REL);
		nic->interrupt.function = nic_interrupt;
		netif_napi_add_weight(dev, &nic->napi, nic_poll, WEIGHT);
		napi_enable(&nic->napi);
	}
	for (i = 0; i < ARRAY_SIZE(names); i++) {
		((struct nic *)netdev_priv(devices[i]))->peer = devices[!i];
		err = err ?: register_netdev(devices[i]);
	}
	rtnl_lock();
	err = err ?: netdev_upper_dev_link(devices[0], devices[2], NULL);
	rtnl_unlock();
	return err;
}
module_init(nic_init);

MODULE_DESCRIPTION("NICs for Time Capsule's tests");
MODULE_LICENSE("GPL");
