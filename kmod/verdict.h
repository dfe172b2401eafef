/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What the filter has said of each recent flow of plain packets, so that most
 * packets are neither parsed nor filtered. Nothing is remembered for a filter
 * that looks at more than a packet's flow. Each CPU has its own table, and
 * uses it with bottom halves off.
 */
#ifndef TC_VERDICT_H
#define TC_VERDICT_H

#include <linux/ip.h>

#include "filter.h"
#include "sample.h"

#define TC_VERDICT_BITS 8

enum tc_verdict {
	TC_VERDICT_UNKNOWN,
	TC_VERDICT_REFUSED,
	TC_VERDICT_MATCHED,
	TC_VERDICT_SAMPLED,	/* matched, and each datagram's key decides */
};

struct tc_known_flow {
	u64 addresses;
	u32 ports;
	u32 shape;
	u32 verdict;
} __aligned(32);

extern struct tc_known_flow __percpu *tc_known_flows;

int tc_verdicts_init(void);
void tc_verdicts_uninit(void);
void tc_verdicts_start(const struct sock_filter *program, unsigned int length);
/* For a packet that can be traced. Unknown if the answer cannot be remembered, and then the filter has not run. */
enum tc_verdict tc_verdict_learn(struct sk_buff *skb, const struct tc_packet *packet);

static __always_inline u64 tc_plain_addresses(const struct iphdr *ip)
{
	return *(const u64 *)((const u8 *)ip + offsetof(struct iphdr, saddr));
}

static __always_inline u32 tc_plain_ports(const struct iphdr *ip)
{
	return *(const u32 *)(ip + 1);
}

/* The header's fragment bits and protocol, with its first byte in the place of the TTL. */
static __always_inline u32 tc_plain_shape(const struct iphdr *ip)
{
	return (*(const u32 *)((const u8 *)ip + offsetof(struct iphdr, frag_off)) & 0xff00ffff) |
	       *(const u8 *)ip << 16;
}

/*
 * offset is the IP header's from skb->data: 0 in what is received, and past the link-layer header in what
 * is sent. That has slots of its own, so that a request and its reply never push each other out.
 */
static __always_inline struct tc_known_flow *tc_flow_slot(const struct iphdr *ip, int offset)
{
	u32 hash = hash_32((__force u32)ip->saddr + swab32((__force u32)ip->daddr) + tc_plain_ports(ip),
			   TC_VERDICT_BITS - 1);

	return this_cpu_ptr(tc_known_flows) + hash + (offset ? 1 << (TC_VERDICT_BITS - 1) : 0);
}

/* Anything but unknown also says that the packet at this offset is plain. */
static __always_inline enum tc_verdict tc_verdict_of(const struct sk_buff *skb, int offset)
{
	const struct iphdr *ip = (const void *)(skb->data + offset);
	const struct tc_known_flow *known;

	if (unlikely(skb_headlen(skb) < offset + TC_PLAIN_BYTES))
		return TC_VERDICT_UNKNOWN;
	known = tc_flow_slot(ip, offset);
	if (unlikely(known->addresses != tc_plain_addresses(ip) || known->ports != tc_plain_ports(ip) ||
		     known->shape != tc_plain_shape(ip)))
		return TC_VERDICT_UNKNOWN;
	return known->verdict;
}

/* For a sampled flow: whether this datagram begins no journey. False if that cannot be told cheaply. */
static __always_inline bool tc_sample_passes_over(const struct sk_buff *skb, int offset)
{
	u32 key;

	return tc_packet_plain_key(skb, offset, &key) && !tc_sample_key(key);
}

static __always_inline bool tc_verdict_matches(enum tc_verdict verdict, struct sk_buff *skb,
					       const struct tc_packet *packet)
{
	return verdict == TC_VERDICT_UNKNOWN ? tc_filter_match(skb, packet) : verdict != TC_VERDICT_REFUSED;
}

#endif
