/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The capsule on the wire. It follows the IP datagram as padding would, and
 * its ones'-complement sum is zero, so a checksum taken over it is unchanged.
 * This file also builds in user space, where it is fuzzed.
 *
 *   0  magic (2)     3  stamps (1)         10  hop (1)              12  seal (2)
 *   2  version << 4  4  journey id (6)     11  annotation bits (1)  14  stamps (8 each)
 *      | flags
 *
 * A stamp is hop << 60 | point << 52 | the TSC's low 52 bits. All of it is
 * little-endian, like the only architecture that has a TSC.
 */
#ifndef TC_CAPSULE_FORMAT_H
#define TC_CAPSULE_FORMAT_H

#include <linux/types.h>

#define TC_CAPSULE_MAGIC	0xa97c
#define TC_CAPSULE_VERSION	1
#define TC_CAPSULE_SAMPLED	0x01
#define TC_CAPSULE_FULL		0x02
#define TC_CAPSULE_HEADER	14U
#define TC_CAPSULE_STAMPS	15U
#define TC_CAPSULE_MAX		(TC_CAPSULE_HEADER + 8 * TC_CAPSULE_STAMPS)
#define TC_CAPSULE_LAST_HOP	14
#define TC_STAMP_TSC_MASK	((1ULL << 52) - 1)

struct tc_capsule {
	__u16 magic;
	__u8 flags;
	__u8 count;
	__u32 journey_low;
	__u16 journey_high;
	__u8 hop;
	__u8 groups;
	__u16 seal;
	__u64 stamps[];
} __packed;

enum tc_capsule_verdict { TC_CAPSULE_ABSENT, TC_CAPSULE_INVALID, TC_CAPSULE_VALID };

static inline __u64 tc_stamp_pack(unsigned int hop, __u8 point, __u64 tsc)
{
	return (__u64)hop << 60 | (__u64)point << 52 | (tsc & TC_STAMP_TSC_MASK);
}

static inline unsigned int tc_capsule_size(unsigned int count)
{
	return TC_CAPSULE_HEADER + 8 * count;
}

static inline __u64 tc_capsule_journey(const struct tc_capsule *c)
{
	return (__u64)c->journey_high << 32 | c->journey_low;
}

/* Ones'-complement addition. 0xffff divides 2^64 - 1, so whole words can be added. */
static inline __u64 tc_capsule_add(__u64 sum, __u64 word)
{
	sum += word;
	return sum + (sum < word);
}

/* Needs tc_capsule_size(count) bytes at c. */
static __always_inline void tc_capsule_write(struct tc_capsule *c, __u64 journey, __u8 hop, __u8 flags,
					     __u8 groups, const __u64 *stamps, unsigned int count)
{
	__u8 version_flags = TC_CAPSULE_VERSION << 4 | flags;
	__u64 sum = TC_CAPSULE_MAGIC + (version_flags | count << 8) + (journey & ((1ULL << 48) - 1)) +
		    (hop | groups << 8);
	unsigned long i;

	c->magic = TC_CAPSULE_MAGIC;
	c->flags = version_flags;
	c->count = count;
	c->journey_low = journey;
	c->journey_high = journey >> 32;
	c->hop = hop;
	c->groups = groups;
	for (i = 0; i < count; i++) {
		__u64 stamp = stamps[i];

		c->stamps[i] = stamp;
		sum = tc_capsule_add(sum, stamp);
	}
	c->seal = ~(sum % 0xffff);
}

/* Judges len untrusted bytes, which may go on past the capsule. */
static __always_inline enum tc_capsule_verdict tc_capsule_check(const struct tc_capsule *c,
								unsigned int len)
{
	__u64 sum, later_hop;
	unsigned long i, count;

	if (len < TC_CAPSULE_HEADER || c->magic != TC_CAPSULE_MAGIC)
		return TC_CAPSULE_ABSENT;
	count = c->count;
	if (c->flags >> 4 != TC_CAPSULE_VERSION || count > TC_CAPSULE_STAMPS ||
	    tc_capsule_size(count) > len || c->hop > TC_CAPSULE_LAST_HOP)
		return TC_CAPSULE_INVALID;
	sum = (__u64)c->magic + (c->flags | count << 8) + c->journey_low + c->journey_high +
	      (c->hop | c->groups << 8) + c->seal;
	later_hop = tc_stamp_pack(c->hop + 1, 0, 0);
	for (i = 0; i < count; i++) {
		if (c->stamps[i] >= later_hop)
			return TC_CAPSULE_INVALID;
		sum = tc_capsule_add(sum, c->stamps[i]);
	}
	return sum % 0xffff ? TC_CAPSULE_INVALID : TC_CAPSULE_VALID;
}

#endif
