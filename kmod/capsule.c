// SPDX-License-Identifier: GPL-2.0-only
/*
 * Both ends run in tracepoints, which cost a tenth of a netfilter hook and
 * need nothing undone when a device goes. net_dev_queue and netif_receive_skb
 * fire with bottom halves off, while the stack owns the skb and has cached no
 * pointer into it. We may move its data there, but never free or replace it.
 *
 * docs/kernel.md lists the harm that each rule here prevents.
 * tests/lab/test_harm.py takes each one out in turn, to show that harm.
 */
#include <linux/skbuff.h>
#include <net/checksum.h>
#include <net/sch_generic.h>
#include <net/sock.h>
#include <net/xfrm.h>

#include "capsule.h"
#include "order.h"

/* With IPsec's packet offload, the NIC gets a plain packet, and nothing in the skb says that it will wrap it. */
static __always_inline bool tc_may_encrypt(const struct net_device *dev)
{
#ifdef CONFIG_XFRM_OFFLOAD
	return dev->xfrmdev_ops && READ_ONCE(dev_net(dev)->xfrm.policy_count[XFRM_POLICY_OUT]);
#else
	return false;
#endif
}

/* A device or a stack that would count the trailer as part of the packet, or show it to the sender. */
static __always_inline bool tc_capsule_unsafe(struct sk_buff *skb, const struct tc_flight *flight,
					      const struct tc_packet *packet)
{
	if (skb_shared(skb) || skb->no_fcs || skb->len != packet->end || xfrm_offload(skb))
		return true;
	if (tc_may_encrypt(skb->dev))
		return true;
	/* MSG_ZEROCOPY would report that the data was copied, and applications give it up for that. */
	if (flight->flags & TC_LEG_LOCAL && skb_zcopy(skb))
		return true;
	/* SO_TIMESTAMPING loops the frame back to the application. */
	if (skb_shinfo(skb)->tx_flags & SKBTX_ANY_TSTAMP)
		return true;
	return tc_driver_needs_socket(skb);
}

static __always_inline bool tc_capsule_allowed(struct sk_buff *skb, const struct tc_flight *flight,
					       const struct tc_packet *packet)
{
	if (skb_is_gso(skb)) {
		tc_count(keyed_gso);
		return false;
	}
	if (packet->fragment) {
		tc_count(keyed_fragment);
		return false;
	}
	/* Only the socket's node knows a retransmission, which must be free to get through bare. */
	if (packet->protocol == IPPROTO_TCP &&
	    (!packet->push || !(flight->flags & (TC_LEG_LOCAL | TC_LEG_CAPSULE)) ||
	     flight->flags & TC_LEG_RETRANSMIT || packet->kind)) {
		tc_count(keyed_tcp);
		return false;
	}
	if (tc_capsule_unsafe(skb, flight, packet) || tc_flight_hop(flight) > TC_CAPSULE_LAST_HOP) {
		tc_count(keyed_unsafe);
		return false;
	}
	if (!tc_order_allows_capsule(skb, packet)) {
		tc_count(keyed_order);
		return false;
	}
	return true;
}

static __always_inline int tc_capsule_budget(const struct sk_buff *skb, const struct tc_device *device,
					     const struct tc_packet *packet)
{
	int mtu = min(READ_ONCE(skb->dev->mtu), tc_settings.path_mtu);
	int budget = mtu - (packet->end - ETH_HLEN);

	if (skb->len <= device->frame_limit)
		budget = min_t(int, budget, device->frame_limit - skb->len);
	return budget;
}

/* On failure the packet is still whole. */
static __always_inline int tc_capsule_make_room(struct sk_buff *skb, const struct tc_device *device,
						unsigned int size)
{
	int grow = skb->data_len + size - (skb->end - skb->tail);

	/* A clone's data is shared, and a netback skb's pages are the guest's, read-only. */
	if ((grow > 0 || skb_cloned(skb)) && pskb_expand_head(skb, 0, max(grow, 0), GFP_ATOMIC))
		return -ENOMEM;
	if (skb_linearize(skb) || skb_tailroom(skb) < size)
		return -ENOMEM;
	/* Some offload engines take the length to sum from the frame. */
	if (skb->ip_summed == CHECKSUM_PARTIAL) {
		int start = skb_checksum_start_offset(skb);

		if (start < 0 || start + skb->csum_offset + sizeof(__sum16) > skb->len)
			return -EINVAL;
		*(__sum16 *)(skb->data + start + skb->csum_offset) =
			csum_fold(csum_partial(skb->data + start, skb->len - start, 0)) ?: CSUM_MANGLED_0;
		/* A virtual device then tells the other side, as before, that there is nothing to check. */
		skb->ip_summed = device->kind == TC_NIC ? CHECKSUM_NONE : CHECKSUM_UNNECESSARY;
	}
	return 0;
}

__always_inline void tc_capsule_append(struct sk_buff *skb, const struct tc_device *device,
				       struct tc_flight *flight, const struct tc_packet *packet)
{
	unsigned int have = min_t(unsigned int, READ_ONCE(flight->count), TC_CAPSULE_STAMPS), count, size;
	struct tc_capsule *capsule;
	int budget;

	if (!tc_capsule_allowed(skb, flight, packet))
		return;
	budget = tc_capsule_budget(skb, device, packet) - (int)TC_CAPSULE_HEADER;
	if (budget < 0) {
		tc_count(no_room);
		return;
	}
	count = device->room == TC_ROOM_FULL && have * 8 <= budget ? have : have && budget >= 8;
	size = tc_capsule_size(count);
	if (tc_capsule_make_room(skb, device, size)) {
		tc_count(no_memory);
		return;
	}
	capsule = __skb_put(skb, size);
	tc_capsule_write(capsule, flight->id >> 16, tc_flight_hop(flight),
			 TC_CAPSULE_SAMPLED |
			 (device->room == TC_ROOM_FULL && count == have ? TC_CAPSULE_FULL : 0),
			 flight->groups, flight->stamps + have - count, count);
	/* Shapers charge this, not skb->len. */
	qdisc_skb_cb(skb)->pkt_len += size;
	tc_flight_locate(flight, skb, packet);
	tc_count(capsules_sent);
}

/* Allocates and frees nothing, so a trailer in a page must lie within the skb's own last fragment. */
static noinline bool tc_trim_in_place(struct sk_buff *skb, unsigned int end)
{
	struct skb_shared_info *shared = skb_shinfo(skb);
	unsigned int cut = skb->len - end;

	if (skb->data_len && (skb_cloned(skb) || skb_has_frag_list(skb) || !shared->nr_frags ||
			      skb_frag_size(&shared->frags[shared->nr_frags - 1]) <= cut))
		return false;
	if (skb->ip_summed == CHECKSUM_COMPLETE)
		skb->csum = csum_block_sub(skb->csum, skb_checksum(skb, end, cut, 0), end);
	if (skb->data_len) {
		skb_frag_size_sub(&shared->frags[shared->nr_frags - 1], cut);
		skb->data_len -= cut;
		skb->len = end;
	} else {
		__skb_trim(skb, end);
	}
	return true;
}

/*
 * Strips whatever has our magic, so that no capsule travels on by accident, and
 * returns it if it is sound. One in a page fragment is copied first: that may
 * be the sender's, which can write to it while we read. We only read and trim.
 * With pages_in_use the caller has a pointer into the skb's data, which stays where it is.
 */
__always_inline const struct tc_capsule *tc_capsule_lift(struct sk_buff *skb, const struct tc_packet *packet,
							 union tc_capsule_copy *copy, bool pages_in_use)
{
	unsigned int size = min_t(unsigned int, skb->len - packet->end, sizeof(*copy));
	const struct tc_capsule *capsule = (const void *)(skb->data + packet->end);
	enum tc_capsule_verdict verdict;

	/* We never append to a GSO skb, and must not change the length of one. */
	if (skb_is_gso(skb) || skb_shared(skb))
		return NULL;
	if (unlikely(skb->data_len)) {
		if (!tc_packet_copy(skb, packet->end, size, copy->bytes))
			return NULL;
		capsule = &copy->capsule;
	}
	verdict = tc_capsule_check(capsule, size);
	if (verdict == TC_CAPSULE_ABSENT)
		return NULL;
	/* A checksum that is yet to be written must not come to lie past the end. */
	if (skb->ip_summed == CHECKSUM_PARTIAL &&
	    skb_checksum_start_offset(skb) + skb->csum_offset + 2 > packet->end) {
		skb->ip_summed = CHECKSUM_NONE;
		verdict = TC_CAPSULE_INVALID;
	}
	if (likely(!skb->data_len && skb->ip_summed != CHECKSUM_COMPLETE)) {
		__skb_trim(skb, packet->end);
	} else if (!tc_trim_in_place(skb, packet->end)) {
		if (pages_in_use)
			return NULL;
		if (IS_ENABLED(CONFIG_PREEMPT_RT) || pskb_trim_rcsum(skb, packet->end))
			tc_count(no_memory);
	}
	if (verdict == TC_CAPSULE_INVALID) {
		tc_count(capsules_invalid);
		return NULL;
	}
	tc_count(capsules_lifted);
	return capsule;
}

noinline void tc_capsule_discard(struct sk_buff *skb)
{
	union tc_capsule_copy copy tc_uninitialized;
	struct tc_packet packet tc_uninitialized;

	if (!tc_packet_is_padded(skb))
		return;
	tc_packet_parse(skb, 0, skb->protocol, &packet);
	if (tc_capsule_possible(skb, &packet))
		tc_capsule_lift(skb, &packet, &copy, false);
}
