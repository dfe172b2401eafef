// SPDX-License-Identifier: GPL-2.0-only
/* Every byte here may come from a hostile guest: each access is checked against the skb. */
#include <linux/icmp.h>
#include <linux/icmpv6.h>
#include <linux/if_arp.h>
#include <linux/if_vlan.h>
#include <linux/tcp.h>
#include <linux/udp.h>
#include <net/ip.h>
#include <net/ipv6.h>

#include "abi.h"
#include "capsule_format.h"
#include "packet.h"

#define TC_MAX_VLANS		2
#define TC_MAX_EXTENSIONS	4
#define TC_MAX_PARTS		128U
#define TC_ECHO_HEADER		8
#define TC_TUNNEL_HEADER	8
#define TC_PORT_VXLAN		4789
#define TC_PORT_VXLAN_LINUX	8472
#define TC_PORT_GENEVE		6081

/* Many drivers leave all but the Ethernet header in one page, which is read at a fraction of the general cost. */
noinline const void *tc_packet_copy(const struct sk_buff *skb, int offset, int size, void *copy)
{
	const skb_frag_t *first = skb_shinfo(skb)->frags;
	int within = offset - skb_headlen(skb);

	if (within >= 0 && skb_shinfo(skb)->nr_frags && within + size <= skb_frag_size(first) && skb_frag_page(first))
		return memcpy(copy, skb_frag_address(first) + within, size);
	return offset < 0 || skb_copy_bits(skb, offset, copy, size) ? NULL : copy;
}

/* offset is at least minus the headroom. */
static __always_inline const void *tc_header(const struct sk_buff *skb, int offset, int size, void *copy)
{
	if (likely(offset + size <= (int)skb_headlen(skb)))
		return skb->data + offset;
	return tc_packet_copy(skb, offset, size, copy);
}

/* The IP parsers return the datagram's end, or 0. A later fragment gets no protocol. */
static __always_inline int tc_parse_ipv4(const struct sk_buff *skb, int offset, struct tc_packet *packet)
{
	struct iphdr copy;
	const struct iphdr *ip = tc_header(skb, offset, sizeof(copy), &copy);

	if (!ip || ip->version != 4 || ip->ihl < 5)
		return 0;
	packet->version = 4;
	packet->protocol = ip->protocol;
	packet->transport = offset + ip->ihl * 4;
	if (unlikely(ip_is_fragment(ip))) {
		packet->fragment = true;
		if (ip->frag_off & htons(IP_OFFSET))
			packet->protocol = NEXTHDR_NONE;
	}
	/* BIG TCP leaves the length 0. */
	if (unlikely(!ip->tot_len || tc_is_partly_cut(skb)))
		return skb_is_gso(skb) ? skb->len : 0;
	return offset + ntohs(ip->tot_len);
}

static noinline int tc_parse_ipv6(const struct sk_buff *skb, int offset, struct tc_packet *packet)
{
	struct ipv6hdr copy;
	const struct ipv6hdr *ip = tc_header(skb, offset, sizeof(copy), &copy);
	int i, end;
	u8 next;

	if (!ip || ip->version != 6)
		return 0;
	offset += sizeof(*ip);
	end = offset + ntohs(ip->payload_len);
	if (skb_is_gso(skb) && (!ip->payload_len || tc_is_partly_cut(skb)))
		end = skb->len;
	next = ip->nexthdr;
	for (i = 0; i < TC_MAX_EXTENSIONS; i++) {
		struct frag_hdr extension_copy;
		const struct frag_hdr *extension;

		if (next != NEXTHDR_HOP && next != NEXTHDR_ROUTING && next != NEXTHDR_DEST &&
		    next != NEXTHDR_FRAGMENT)
			break;
		extension = tc_header(skb, offset, sizeof(*extension), &extension_copy);
		if (!extension)
			return 0;
		if (next == NEXTHDR_FRAGMENT) {
			packet->fragment = true;
			offset += sizeof(*extension);
			next = extension->frag_off & htons(IP6_OFFSET) ? NEXTHDR_NONE : extension->nexthdr;
		} else {
			offset += ipv6_optlen((const struct ipv6_opt_hdr *)extension);
			next = extension->nexthdr;
		}
	}
	packet->version = 6;
	packet->extended = i;
	packet->protocol = next;
	packet->transport = offset;
	return end;
}

static noinline int tc_skip_vlans(const struct sk_buff *skb, int offset, __be16 *type)
{
	int i;

	for (i = 0; i < TC_MAX_VLANS && eth_type_vlan(*type); i++) {
		struct vlan_hdr copy;
		const struct vlan_hdr *vlan = tc_header(skb, offset, sizeof(copy), &copy);

		if (!vlan)
			break;
		*type = vlan->h_vlan_encapsulated_proto;
		offset += sizeof(copy);
	}
	return offset;
}

static __always_inline bool tc_is_echo(const struct tc_packet *packet, u8 type)
{
	if (packet->version == 4)
		return packet->protocol == IPPROTO_ICMP && (type == ICMP_ECHO || type == ICMP_ECHOREPLY);
	return packet->protocol == IPPROTO_ICMPV6 &&
	       (type == ICMPV6_ECHO_REQUEST || type == ICMPV6_ECHO_REPLY);
}

/* One IP datagram. Sets *port for UDP. */
static __always_inline bool tc_parse_datagram(const struct sk_buff *skb, int offset, __be16 type,
					      struct tc_packet *packet, __be16 *port)
{
	struct tcphdr copy;
	bool control = false;
	int end, header;

	packet->end = 0;
	packet->fragment = false;
	packet->extended = false;
	if (unlikely(eth_type_vlan(type))) {
		__be16 inner = type;

		offset = tc_skip_vlans(skb, offset, &inner);
		type = inner;
	}
	if (type == htons(ETH_P_IP))
		end = tc_parse_ipv4(skb, offset, packet);
	else if (type == htons(ETH_P_IPV6))
		end = tc_parse_ipv6(skb, offset, packet);
	else
		return false;
	/* After UDP's header has been pulled, an empty datagram ends at 0. */
	if (end > (int)skb->len || (!end && offset >= 0) || end < packet->transport)
		return false;
	packet->outer = offset;
	packet->network = offset;
	packet->end = end;

	if (packet->protocol == IPPROTO_UDP) {
		const struct udphdr *udp = tc_header(skb, packet->transport, sizeof(*udp), &copy);

		if (!udp)
			return false;
		*port = udp->dest;
		header = sizeof(*udp);
	} else if (packet->protocol == IPPROTO_TCP) {
		const struct tcphdr *tcp = tc_header(skb, packet->transport, sizeof(*tcp), &copy);

		if (!tcp || tcp->doff < 5)
			return false;
		header = tcp->doff * 4;
		control = tcp->syn || tcp->rst;
		/* Any other segment with no payload has no send and no read. */
		if (!control && packet->transport + header == end)
			return false;
	} else {
		const u8 *icmp = tc_header(skb, packet->transport, TC_ECHO_HEADER, &copy);

		if (!icmp || !tc_is_echo(packet, *icmp))
			return false;
		header = TC_ECHO_HEADER;
	}
	packet->payload = packet->transport + header;
	packet->length = end - packet->payload + control;
	return packet->payload <= end;
}

static __always_inline bool tc_is_tunnel_port(__be16 port)
{
	return port == htons(TC_PORT_VXLAN) || port == htons(TC_PORT_VXLAN_LINUX) ||
	       port == htons(TC_PORT_GENEVE);
}

/* A datagram that only looks like a tunnel's stays what it is. */
static noinline bool tc_parse_tunnel(const struct sk_buff *skb, struct tc_packet *packet, __be16 port)
{
	u8 copy[TC_TUNNEL_HEADER];
	const u8 *tunnel = tc_header(skb, packet->payload, sizeof(copy), copy);
	int offset = packet->payload + sizeof(copy) + ETH_HLEN;
	struct tc_packet inner = {};
	const __be16 *type;
	bool traceable;

	if (!tunnel || packet->fragment)
		return true;
	if (port == htons(TC_PORT_GENEVE) && tunnel[0] < 0x40 && (tunnel[2] << 8 | tunnel[3]) == ETH_P_TEB)
		offset += tunnel[0] * 4;
	else if (port == htons(TC_PORT_GENEVE) || !(tunnel[0] & 0x08))
		return true;
	type = tc_header(skb, offset - sizeof(*type), sizeof(*type), copy);
	if (!type)
		return true;
	traceable = tc_parse_datagram(skb, offset, *type, &inner, &port);
	if (!inner.end || inner.end > packet->end)
		return true;
	inner.outer = packet->outer;
	inner.end = packet->end;
	*packet = inner;
	return traceable;
}

/* Returns true for a packet that can be traced. packet->end is set either way. */
bool tc_packet_parse(const struct sk_buff *skb, int offset, __be16 type, struct tc_packet *packet)
{
	__be16 port = 0;

	packet->transport = 1;
	if (!tc_parse_datagram(skb, offset, type, packet, &port))
		return false;
	if (unlikely(tc_is_tunnel_port(port)))
		return tc_parse_tunnel(skb, packet, port);
	return true;
}

/* For an skb on its way to skb->dev. */
bool tc_packet_parse_frame(const struct sk_buff *skb, struct tc_packet *packet)
{
	int offset = skb_network_offset(skb);
	__be16 type = skb->protocol;

	if (likely(skb->dev->type == ARPHRD_ETHER && skb_headlen(skb) >= ETH_HLEN)) {
		offset = ETH_HLEN;
		type = ((const struct ethhdr *)skb->data)->h_proto;
	}
	return tc_packet_parse(skb, offset, type, packet);
}

bool tc_packet_recover(const struct sk_buff *skb, struct tc_packet *packet)
{
	return tc_packet_parse(skb, skb_network_offset(skb), skb->protocol, packet) &&
	       tc_packet_identify(skb, packet);
}

__always_inline bool tc_packet_is_padded(const struct sk_buff *skb)
{
	__be16 copy;
	const __be16 *length;

	if (likely(skb->protocol == htons(ETH_P_IP))) {
		length = tc_header(skb, offsetof(struct iphdr, tot_len), sizeof(copy), &copy);
		return length && ntohs(*length) + TC_CAPSULE_HEADER <= skb->len;
	}
	if (skb->protocol == htons(ETH_P_IPV6)) {
		length = tc_header(skb, offsetof(struct ipv6hdr, payload_len), sizeof(copy), &copy);
		return length && sizeof(struct ipv6hdr) + ntohs(*length) + TC_CAPSULE_HEADER <= skb->len;
	}
	return eth_type_vlan(skb->protocol);
}

static __always_inline u64 tc_header_word(const struct sk_buff *skb, int offset)
{
	u64 copy;
	const u64 *word = tc_header(skb, offset, sizeof(copy), &copy);

	return word ? *word : 0;
}

__always_inline u64 tc_packet_mark(const struct sk_buff *skb, const struct tc_packet *packet)
{
	return tc_mix(tc_header_word(skb, packet->network), tc_header_word(skb, packet->transport));
}

__always_inline bool tc_packet_may_be_passed(const struct sk_buff *skb, const struct tc_packet *packet,
					     bool bare, u32 *ports)
{
	if (packet->protocol != IPPROTO_UDP) {
		struct tcphdr copy;
		const struct tcphdr *tcp;

		if (packet->protocol != IPPROTO_TCP || !tc_packet_is_tunnelled(packet))
			return false;
		/* GRO never keeps a segment with one of these flags. */
		tcp = tc_header(skb, packet->transport, sizeof(copy), &copy);
		if (bare && tcp && (tcp->psh || tcp->syn || tcp->rst))
			return false;
	}
	*ports = tc_header_word(skb, packet->transport);
	return true;
}

static __always_inline u32 tc_flow_hash(const struct tc_tuple *tuple, const u64 *source,
					const u64 *destination, u16 source_port, u16 destination_port)
{
	u64 hash = tc_mix(0, (u64)tuple->protocol << 32 | (u32)source_port << 16 | destination_port);

	hash = tc_mix(tc_mix(hash, source[0]), destination[0]);
	if (tuple->version == 6)
		hash = tc_mix(tc_mix(hash, source[1]), destination[1]);
	return tc_mix_end(hash);
}

__always_inline u32 tc_tuple_flow(const struct tc_tuple *tuple)
{
	return tc_flow_hash(tuple, tuple->source, tuple->destination, tuple->source_port,
			    tuple->destination_port);
}

u32 tc_tuple_reverse_flow(const struct tc_tuple *tuple)
{
	return tc_flow_hash(tuple, tuple->destination, tuple->source, tuple->destination_port,
			    tuple->source_port);
}

static __always_inline u32 tc_digest_words(const u64 *words, u64 seed)
{
	return tc_mix_end(tc_mix(tc_mix(tc_mix(tc_mix(tc_mix(0, seed), words[0]), words[1]), words[2]),
				 words[3]));
}

/* The start of the length bytes at offset, with zeros after it. */
static const u64 *tc_payload_copy(const struct sk_buff *skb, int offset, u32 length, u64 *copy)
{
	memset(copy, 0, TC_DIGEST_BYTES);
	tc_packet_copy(skb, offset, min_t(u32, length, TC_DIGEST_BYTES), copy);
	return copy;
}

/* How many UDP datagrams the skb holds. */
__always_inline unsigned int tc_packet_parts(const struct sk_buff *skb, const struct tc_packet *packet)
{
	if (packet->protocol != IPPROTO_UDP || likely(!skb_is_gso(skb)) ||
	    !(skb_shinfo(skb)->gso_type & SKB_GSO_UDP_L4) || !packet->length)
		return 1;
	return min(DIV_ROUND_UP(packet->length, skb_shinfo(skb)->gso_size), TC_MAX_PARTS);
}

/*
 * The IPv4 id is all that tells like datagrams apart. But GRO merges datagrams
 * that have DF whatever their ids, and keeps only the first. So with DF, the id
 * counts only where the payload is too short or too uniform to be unique, and
 * not where it is an unconnected socket's: 0, or up to 127 once GSO has cut it.
 */
static __always_inline u64 tc_udp_key_of(const u64 *words, u32 length, u16 ip_id, bool dont_fragment)
{
	bool uniform = words[0] == words[1] && words[1] == words[2] && words[2] == words[3];

	if (dont_fragment && ((!uniform && length >= TC_DIGEST_BYTES) || ip_id < TC_MAX_PARTS))
		ip_id = 0;
	return (u64)length << 32 | tc_digest_words(words, (u64)length << 16 | ip_id);
}

static noinline u64 tc_udp_key_copy(const struct sk_buff *skb, int offset, u32 present, u32 length, u16 ip_id,
				    bool dont_fragment)
{
	u64 copy[TC_DIGEST_BYTES / 8];

	return tc_udp_key_of(tc_payload_copy(skb, offset, present, copy), length, ip_id, dont_fragment);
}

/* Of the datagram's length bytes of payload, those that are present lie at offset. */
static __always_inline u64 tc_udp_key(const struct sk_buff *skb, int offset, u32 present, u32 length,
				      u16 ip_id, bool dont_fragment)
{
	if (unlikely(present < TC_DIGEST_BYTES || offset + TC_DIGEST_BYTES > (int)skb_headlen(skb)))
		return tc_udp_key_copy(skb, offset, present, length, ip_id, dont_fragment);
	return tc_udp_key_of((const u64 *)(skb->data + offset), length, ip_id, dont_fragment);
}

/* The key that this datagram will have once it is cut out of the GSO skb. */
u64 tc_packet_part_key(const struct sk_buff *skb, const struct tc_packet *packet, unsigned int part)
{
	u32 size = skb_shinfo(skb)->gso_size, length = min(size, packet->length - part * size);

	return tc_udp_key(skb, packet->payload + part * size, length, length,
			  packet->version == 4 ? packet->ip_id + part : 0, packet->dont_fragment);
}

static __always_inline void tc_identify_tcp(const struct tcphdr *tcp, struct tc_packet *packet)
{
	u32 seq = ntohl(tcp->seq);

	if (unlikely(tcp->rst))
		packet->kind = TC_LEG_RESET;
	else if (unlikely(tcp->syn))
		packet->kind = TC_LEG_SYN | (tcp->ack ? TC_LEG_SYN_ACK : 0);
	packet->push = tcp->psh;
	packet->key = (u64)packet->length << 32 | seq;
	packet->fingerprint = tc_mix_end(tc_mix(seq + packet->length, (__force u32)tcp->ack_seq));
}

static __always_inline void tc_identify_udp(const struct sk_buff *skb, const struct udphdr *udp,
					    struct tc_packet *packet)
{
	u32 length = packet->fragment ? (u16)(ntohs(udp->len) - sizeof(*udp)) : packet->length;

	if (unlikely(tc_packet_parts(skb, packet) > 1))
		packet->key = tc_packet_part_key(skb, packet, 0);
	else
		packet->key = tc_udp_key(skb, packet->payload, packet->length, length, packet->ip_id,
					 packet->dont_fragment);
	packet->fingerprint = packet->key;
}

bool tc_packet_identify(const struct sk_buff *skb, struct tc_packet *packet)
{
	struct tc_tuple *tuple = &packet->own_tuple;
	union {
		struct iphdr ip;
		struct ipv6hdr ipv6;
		struct tcphdr tcp;
	} copy;
	const struct udphdr *udp;

	*tuple = (struct tc_tuple){ .version = packet->version, .protocol = packet->protocol };
	packet->ip_id = 0;
	packet->dont_fragment = false;
	packet->kind = 0;
	if (packet->version == 4) {
		const struct iphdr *ip = tc_header(skb, packet->network, sizeof(*ip), &copy);

		if (!ip)
			return false;
		tuple->source[0] = (__force u32)ip->saddr;
		tuple->destination[0] = (__force u32)ip->daddr;
		packet->ip_id = ntohs(ip->id);
		packet->dont_fragment = ip->frag_off & htons(IP_DF);
	} else {
		const struct ipv6hdr *ip = tc_header(skb, packet->network, sizeof(*ip), &copy);

		if (!ip)
			return false;
		memcpy(tuple->source, &ip->saddr, sizeof(tuple->source));
		memcpy(tuple->destination, &ip->daddr, sizeof(tuple->destination));
	}

	udp = tc_header(skb, packet->transport,
			packet->protocol == IPPROTO_TCP ? sizeof(copy.tcp) : sizeof(*udp), &copy);
	if (!udp)
		return false;
	tuple->source_port = ntohs(udp->source);
	tuple->destination_port = ntohs(udp->dest);
	if (packet->protocol == IPPROTO_TCP) {
		tc_identify_tcp((const struct tcphdr *)udp, packet);
	} else if (packet->protocol == IPPROTO_UDP) {
		tc_identify_udp(skb, udp, packet);
	} else {
		const struct icmphdr *icmp = (const struct icmphdr *)udp;
		u64 words[TC_DIGEST_BYTES / 8];

		tuple->source_port = ntohs(icmp->un.echo.id);
		tuple->destination_port = tuple->source_port;
		if (icmp->type == ICMP_ECHOREPLY || icmp->type == ICMPV6_ECHO_REPLY)
			packet->kind = TC_LEG_ECHO_REPLY;
		packet->fingerprint = tc_digest_words(tc_payload_copy(skb, packet->payload, packet->length, words),
						      (u64)icmp->type << 32 |
						      (u32)ntohs(icmp->un.echo.sequence) << 16 | packet->ip_id);
		packet->key = (u64)packet->length << 32 | packet->fingerprint;
	}
	packet->tuple = tuple;
	packet->flow = tc_tuple_flow(tuple);
	return true;
}

/* False if the packet is not plain. The caller has checked that enough of it is linear. */
__always_inline bool tc_packet_plain_tuple(const struct sk_buff *skb, int offset, bool six, struct tc_tuple *tuple)
{
	const struct iphdr *ip = (const void *)(skb->data + offset);
	const struct ipv6hdr *ipv6 = (const void *)ip;
	const struct udphdr *udp = (const void *)ip + tc_plain_header(six);
	u8 protocol = six ? ipv6->nexthdr : ip->protocol;

	if (six ? ipv6->version != 6 : (ip->version != 4 || ip->ihl != 5 || ip_is_fragment(ip)))
		return false;
	if (protocol != IPPROTO_TCP && (protocol != IPPROTO_UDP || tc_is_tunnel_port(udp->dest)))
		return false;
	*tuple = (struct tc_tuple){ six ? 6 : 4, protocol, ntohs(udp->source), ntohs(udp->dest) };
	if (six) {
		memcpy(tuple->source, &ipv6->saddr, sizeof(tuple->source));
		memcpy(tuple->destination, &ipv6->daddr, sizeof(tuple->destination));
	} else {
		tuple->source[0] = (__force u32)ip->saddr;
		tuple->destination[0] = (__force u32)ip->daddr;
	}
	return true;
}

/* False leaves the packet to tc_packet_parse(): it is malformed, a SYN or a reset, has no payload or is BIG TCP. */
__always_inline bool tc_packet_read_plain(const struct sk_buff *skb, int offset, const struct tc_tuple *tuple,
					  u32 flow, struct tc_packet *packet)
{
	const struct iphdr *ip = (const void *)(skb->data + offset);
	bool six = unlikely(tuple->version == 6);
	int end = offset + tc_plain_length(ip, six), transport = offset + tc_plain_header(six);
	const struct udphdr *udp = (const void *)(skb->data + transport);
	const struct tcphdr *tcp = (const void *)udp;
	int payload = transport + sizeof(*udp);
	u8 protocol = tuple->protocol;

	if (protocol == IPPROTO_TCP) {
		if (transport + sizeof(*tcp) > skb_headlen(skb) || tcp->doff < 5 || tcp->syn || tcp->rst)
			return false;
		payload = transport + tcp->doff * 4;
	}
	if (unlikely(end <= payload || end > (int)skb->len))
		return false;
	/* Field by field: for an initializer, the compiler first clears it all with a slow string store. */
	packet->outer = offset;
	packet->network = offset;
	packet->transport = transport;
	packet->payload = payload;
	packet->end = end;
	packet->length = end - payload;
	packet->version = tuple->version;
	packet->protocol = protocol;
	packet->fragment = false;
	packet->extended = false;
	packet->push = false;
	packet->kind = 0;
	packet->ip_id = six ? 0 : ntohs(ip->id);
	packet->dont_fragment = !six && ip->frag_off & htons(IP_DF);
	packet->tuple = tuple;
	packet->flow = flow;
	if (protocol == IPPROTO_TCP)
		tc_identify_tcp(tcp, packet);
	else
		tc_identify_udp(skb, udp, packet);
	return true;
}

__always_inline bool tc_packet_plain_key(const struct sk_buff *skb, int offset, bool six, u32 *key)
{
	const struct iphdr *ip = (const void *)(skb->data + offset);
	int length = tc_plain_length(ip, six) - tc_plain_bytes(six), payload = offset + tc_plain_bytes(six);

	if (length < TC_DIGEST_BYTES || payload + TC_DIGEST_BYTES > (int)skb_headlen(skb) || skb_is_gso(skb))
		return false;
	*key = tc_udp_key(skb, payload, length, length, six ? 0 : ntohs(ip->id), !six && ip->frag_off & htons(IP_DF));
	return true;
}
