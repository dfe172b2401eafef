// SPDX-License-Identifier: GPL-2.0-only
#include "abi.h"
#include "sample.h"
#include "settings.h"

/* TCP is sampled by blocks of this many sequence numbers, which NAT and segmentation keep. */
#define TC_BLOCK_SHIFT	5

static __always_inline u32 tc_sample_choice(u32 value)
{
	return reciprocal_scale(tc_mix_end(tc_mix(0, value)), tc_settings.sample);
}

__always_inline bool tc_sample_key(u64 key)
{
	return tc_settings.sample == 1 || !tc_sample_choice(key);
}

/* Of each run of `sample` blocks, a hash picks one. Is one of those in this range? */
bool tc_sample_range(u32 seq, u32 length)
{
	u32 first = seq >> TC_BLOCK_SHIFT, last = (seq + length - 1) >> TC_BLOCK_SHIFT;
	u32 sample = tc_settings.sample, run;

	if (sample == 1 || last < first || last - first >= 2 * sample)
		return true;
	for (run = first / sample; run <= last / sample; run++) {
		u32 picked = run * sample + tc_sample_choice(run);

		if (picked >= first && picked <= last)
			return true;
	}
	return false;
}

/* Every node comes to the same answer, with or without a capsule. */
bool tc_sample_packet(const struct sk_buff *skb, const struct tc_packet *packet, u16 *flags)
{
	unsigned int part, parts;

	if (packet->protocol == IPPROTO_TCP) {
		if (tc_sample_range((u32)packet->key + packet->length - 1, 1))
			return true;
		*flags |= TC_LEG_COVER;
		return !(*flags & TC_LEG_LOCAL) && tc_sample_range(packet->key, packet->length);
	}
	if (tc_sample_key(packet->key))
		return true;
	parts = tc_packet_parts(skb, packet);
	for (part = 1; part < parts; part++) {
		if (tc_sample_key(tc_packet_part_key(skb, packet, part))) {
			*flags |= TC_LEG_COVER;
			return true;
		}
	}
	return false;
}
