// SPDX-License-Identifier: GPL-2.0-only
#include <linux/uaccess.h>
#include <net/ipv6.h>

#include "device.h"
#include "order.h"
#include "table.h"

#define TC_ORDER_BITS	20
#define TC_ORDER_BYTES	(BIT(TC_ORDER_BITS) / BITS_PER_BYTE)

/* A bit for each flow that has sent a bare packet. It is written once. */
static struct tc_table tc_bare_flows __read_mostly;
static struct in6_addr tc_lifted_to[TC_MAX_LIFTED] __read_mostly;
static unsigned int tc_lifted_count __read_mostly;

__always_inline void tc_order_bare_datagram(const struct sk_buff *skb, u32 ports)
{
	unsigned int bit = hash_32(ports, TC_ORDER_BITS);
	const struct tc_device *device;

	if (test_bit(bit, tc_bare_flows.start) || tc_settings.carry == TC_ROOM_NONE)
		return;
	device = tc_device_find(skb->dev);
	if (device && unlikely(device->room != TC_ROOM_NONE))
		set_bit(bit, tc_bare_flows.start);
}

__always_inline void tc_order_bare(const struct sk_buff *skb, const struct tc_packet *packet)
{
	u32 ports;

	if (tc_packet_may_be_passed(skb, packet, true, &ports))
		tc_order_bare_datagram(skb, ports);
}

static noinline bool tc_is_lifted_all_the_way(const struct tc_packet *packet)
{
	struct in6_addr destination;
	unsigned int i;

	/* A tunnel may cross routers that the recorder knows nothing of. */
	if (tc_packet_is_tunnelled(packet))
		return false;
	if (packet->version == 4)
		ipv6_addr_set_v4mapped((__force __be32)packet->tuple->destination[0], &destination);
	else
		memcpy(&destination, packet->tuple->destination, sizeof(destination));
	for (i = 0; i < tc_lifted_count; i++)
		if (ipv6_addr_equal(&destination, &tc_lifted_to[i]))
			return true;
	return false;
}

__always_inline bool tc_order_allows_capsule(const struct sk_buff *skb, const struct tc_packet *packet)
{
	u32 ports;

	return !tc_packet_may_be_passed(skb, packet, false, &ports) ||
	       !test_bit(hash_32(ports, TC_ORDER_BITS), tc_bare_flows.start) ||
	       tc_is_lifted_all_the_way(packet);
}

int tc_order_start(const struct tc_config *config)
{
	if (config->lifted_count > TC_MAX_LIFTED)
		return -EINVAL;
	if (copy_from_user(tc_lifted_to, u64_to_user_ptr(config->lifted),
			   config->lifted_count * sizeof(*tc_lifted_to)))
		return -EFAULT;
	tc_lifted_count = config->lifted_count;
	memset(tc_bare_flows.start, 0, TC_ORDER_BYTES);
	return 0;
}

int tc_order_init(void)
{
	return tc_table_alloc(&tc_bare_flows, TC_ORDER_BYTES) ? 0 : -ENOMEM;
}

void tc_order_uninit(void)
{
	tc_table_free(&tc_bare_flows);
}
