/* SPDX-License-Identifier: GPL-2.0-only */
/* Reading a packet's headers, and the flow and key that follow from them. */
#ifndef TC_PACKET_H
#define TC_PACKET_H

#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/skbuff.h>

#define TC_DIGEST_BYTES 32

/* As a flow's name record gives it. */
struct tc_tuple {
	u8 version;
	u8 protocol;
	u16 source_port;
	u16 destination_port;
	u16 zero;
	u64 source[2];
	u64 destination[2];
} __aligned(8);

/* Offsets count from skb->data, and may be negative. All but end describe the innermost packet. */
struct tc_packet {
	int outer;		/* the outermost IP header */
	int end;		/* the end of that datagram; 0 if there is none */
	int network;
	int transport;
	int payload;
	u32 length;		/* of the payload that this skb holds, and 1 more for a SYN or a reset */
	u8 version;
	u8 protocol;
	bool fragment;
	bool extended;		/* has IPv6 extension headers */

	/* Set by tc_packet_identify(). */
	bool push;
	bool dont_fragment;
	u16 kind;		/* TC_LEG_* for an echo's reply, a SYN or a reset; else 0 */
	u16 ip_id;
	u32 flow;
	u64 key;
	u32 fingerprint;	/* what a clone, NAT and the last TCP segment keep */
	const struct tc_tuple *tuple;	/* the next field, or the same among the known flows */
	struct tc_tuple own_tuple;
};

/* How much has passed, or lies ahead. */
struct tc_tally {
	u32 packets;
	u32 bytes;
};

/* Returns copy, or NULL if the skb has no such bytes. */
const void *tc_packet_copy(const struct sk_buff *skb, int offset, int size, void *copy);
bool tc_packet_parse(const struct sk_buff *skb, int offset, __be16 type, struct tc_packet *packet);
bool tc_packet_parse_frame(const struct sk_buff *skb, struct tc_packet *packet);
bool tc_packet_identify(const struct sk_buff *skb, struct tc_packet *packet);
/*
 * A plain packet is a whole UDP or TCP datagram with no IP options, extension
 * headers or tunnel, and is linear up to 8 bytes past its IP header.
 */
bool tc_packet_plain_tuple(const struct sk_buff *skb, int offset, bool six, struct tc_tuple *tuple);
/* Parses and identifies a plain packet of this flow, with far less to check. */
bool tc_packet_read_plain(const struct sk_buff *skb, int offset, const struct tc_tuple *tuple, u32 flow,
			  struct tc_packet *packet);
/* The low half of a plain UDP datagram's key, where that is quick to work out. */
bool tc_packet_plain_key(const struct sk_buff *skb, int offset, bool six, u32 *key);
/* For a hook that cannot know where skb->data points. Parses and identifies. */
bool tc_packet_recover(const struct sk_buff *skb, struct tc_packet *packet);
/* Whether a capsule could fit behind the datagram at skb->data. It may say so wrongly. */
bool tc_packet_is_padded(const struct sk_buff *skb);
/* For a parsed packet: what stays the same in one skb's headers, and little else has. */
u64 tc_packet_mark(const struct sk_buff *skb, const struct tc_packet *packet);
/* For a parsed packet: whether GRO may keep it back in a way that padding can pass, and if so its ports. */
bool tc_packet_may_be_passed(const struct sk_buff *skb, const struct tc_packet *packet, bool bare, u32 *ports);
unsigned int tc_packet_parts(const struct sk_buff *skb, const struct tc_packet *packet);
u64 tc_packet_part_key(const struct sk_buff *skb, const struct tc_packet *packet, unsigned int part);
u32 tc_tuple_flow(const struct tc_tuple *tuple);
u32 tc_tuple_reverse_flow(const struct tc_tuple *tuple);

static __always_inline int tc_plain_header(bool six)
{
	return six ? sizeof(struct ipv6hdr) : sizeof(struct iphdr);
}

static __always_inline int tc_plain_bytes(bool six)
{
	return tc_plain_header(six) + 8;
}

/* Of the datagram, as its header gives it. */
static __always_inline int tc_plain_length(const void *ip, bool six)
{
	return six ? sizeof(struct ipv6hdr) + ntohs(((const struct ipv6hdr *)ip)->payload_len) :
		     ntohs(((const struct iphdr *)ip)->tot_len);
}

static inline bool tc_packet_is_tunnelled(const struct tc_packet *packet)
{
	return packet->network != packet->outer;
}

/* Cut from a GSO skb for a NIC that cuts it further. Its headers have the length of one segment. */
static inline bool tc_is_partly_cut(const struct sk_buff *skb)
{
	return skb_is_gso(skb) && skb_shinfo(skb)->gso_type & SKB_GSO_PARTIAL;
}

static inline struct tc_tally tc_tally_add(struct tc_tally *tally, const struct sk_buff *skb)
{
	struct tc_tally before = *tally;

	tally->packets++;
	tally->bytes += skb->len;
	return before;
}

/* Flows, keys and sampling must agree between nodes, so a change here needs a new TC_KEYS. */
static inline u64 tc_mix(u64 hash, u64 word)
{
	return (rol64(hash, 29) ^ word) * 0x9e3779b97f4a7c15ULL;
}

static inline u32 tc_mix_end(u64 hash)
{
	return tc_mix(hash, hash >> 32) >> 32;
}

#endif
