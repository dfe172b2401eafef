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

static inline __u16 tc_capsule_sum(const struct tc_capsule *c)
{
	__u64 sum = (__u64)c->magic + (c->flags | c->count << 8) + c->journey_low +
		    c->journey_high + (c->hop | c->groups << 8) + c->seal;
	unsigned int i;

	for (i = 0; i < c->count; i++)
		sum += (c->stamps[i] >> 32) + (__u32)c->stamps[i];
	return sum % 0xffff;
}

/* Needs tc_capsule_size(count) bytes at c. */
static inline void tc_capsule_write(struct tc_capsule *c, __u64 journey, __u8 hop, __u8 flags,
				    __u8 groups, const __u64 *stamps, unsigned int count)
{
	unsigned int i;

	c->magic = TC_CAPSULE_MAGIC;
	c->flags = TC_CAPSULE_VERSION << 4 | flags;
	c->count = count;
	c->journey_low = journey;
	c->journey_high = journey >> 32;
	c->hop = hop;
	c->groups = groups;
	c->seal = 0;
	for (i = 0; i < count; i++)
		c->stamps[i] = stamps[i];
	c->seal = ~tc_capsule_sum(c);
}

/* Judges len untrusted bytes, which may go on past the capsule. */
static inline enum tc_capsule_verdict tc_capsule_check(const struct tc_capsule *c, unsigned int len)
{
	unsigned int i;

	if (len < TC_CAPSULE_HEADER || c->magic != TC_CAPSULE_MAGIC)
		return TC_CAPSULE_ABSENT;
	if (c->flags >> 4 != TC_CAPSULE_VERSION || c->count > TC_CAPSULE_STAMPS ||
	    tc_capsule_size(c->count) > len || c->hop > TC_CAPSULE_LAST_HOP || tc_capsule_sum(c))
		return TC_CAPSULE_INVALID;
	for (i = 0; i < c->count; i++)
		if (c->stamps[i] >> 60 > c->hop)
			return TC_CAPSULE_INVALID;
	return TC_CAPSULE_VALID;
}

#endif
