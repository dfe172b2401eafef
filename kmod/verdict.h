/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What the filter has said of each recent flow of plain packets, so that most
 * packets are neither parsed nor filtered. Nothing is remembered for a filter
 * that looks at more than a packet's flow. Each CPU has its own table, and
 * uses it with bottom halves off.
 */
#ifndef TC_VERDICT_H
#define TC_VERDICT_H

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
	u32 ports;
	u32 shape;
	u32 verdict;
	u32 flow;
	struct tc_tuple tuple;
} __aligned(64);

extern struct tc_known_flow __percpu *tc_known_flows;

int tc_verdicts_init(void);
void tc_verdicts_uninit(void);
void tc_verdicts_start(const struct sock_filter *program, unsigned int length);
/* Runs the filter for a flow that is not known. NULL if the packet is not plain, or nothing is remembered. */
const struct tc_known_flow *tc_flow_learn(struct sk_buff *skb, int offset, __be16 type);

static __always_inline u32 tc_plain_ports(const void *ip, bool six)
{
	return *(const u32 *)(ip + tc_plain_header(six));
}

/* The header's first byte and its protocol, and IPv4's fragment bits. */
static __always_inline u32 tc_plain_shape(const void *ip, bool six)
{
	const u8 *bytes = ip;

	if (six)
		return bytes[offsetof(struct ipv6hdr, nexthdr)] << 8 | bytes[0];
	return (*(const u32 *)(bytes + offsetof(struct iphdr, frag_off)) & 0xff00ffff) | bytes[0] << 16;
}

/*
 * offset is the IP header's from skb->data: 0 in what is received, and past the link-layer header in what
 * is sent. That has slots of its own, so that a request and its reply never push each other out.
 */
static __always_inline struct tc_known_flow *tc_flow_slot(const void *ip, int offset, bool six)
{
	const u32 *destination = ip + tc_plain_header(six) - sizeof(u32), *source = destination - (six ? 4 : 1);
	u32 hash = hash_32(*source + swab32(*destination) + tc_plain_ports(ip, six), TC_VERDICT_BITS - 1);

	return this_cpu_ptr(tc_known_flows) + hash + (offset ? 1 << (TC_VERDICT_BITS - 1) : 0);
}

static __always_inline bool tc_has_addresses(const void *ip, bool six, const struct tc_tuple *tuple)
{
	const u64 *words = ip + offsetof(struct ipv6hdr, saddr);
	const struct iphdr *four = ip;

	if (!six)
		return (u32)tuple->source[0] == (__force u32)four->saddr &&
		       (u32)tuple->destination[0] == (__force u32)four->daddr;
	return tuple->source[0] == words[0] && tuple->source[1] == words[1] &&
	       tuple->destination[0] == words[2] && tuple->destination[1] == words[3];
}

/* Finding it also says that the packet at this offset is plain. */
static __always_inline const struct tc_known_flow *tc_flow_find(const struct sk_buff *skb, int offset, bool six)
{
	const void *ip = skb->data + offset;
	const struct tc_known_flow *known;

	if (unlikely(skb_headlen(skb) < offset + tc_plain_bytes(six)))
		return NULL;
	known = tc_flow_slot(ip, offset, six);
	if (unlikely(known->tuple.version != (six ? 6 : 4) || known->ports != tc_plain_ports(ip, six) ||
		     known->shape != tc_plain_shape(ip, six) || !tc_has_addresses(ip, six, &known->tuple)))
		return NULL;
	/* Spares the caller a test. */
	if (!known)
		__builtin_unreachable();
	return known;
}

static __always_inline const struct tc_known_flow *tc_flow_of(const struct sk_buff *skb, int offset, __be16 type)
{
	if (likely(type == htons(ETH_P_IP)))
		return tc_flow_find(skb, offset, false);
	return type == htons(ETH_P_IPV6) ? tc_flow_find(skb, offset, true) : NULL;
}

/* For a sampled flow: whether this datagram begins no journey. False if that cannot be told cheaply. */
static __always_inline bool tc_sample_passes_over(const struct sk_buff *skb, int offset, bool six)
{
	u32 key;

	return tc_packet_plain_key(skb, offset, six, &key) && !tc_sample_key(key);
}

static __always_inline bool tc_verdict_matches(enum tc_verdict verdict, struct sk_buff *skb,
					       const struct tc_packet *packet)
{
	return verdict == TC_VERDICT_UNKNOWN ? tc_filter_match(skb, packet) : verdict != TC_VERDICT_REFUSED;
}

#endif
