// SPDX-License-Identifier: GPL-2.0-only
#include <linux/random.h>
#include <linux/siphash.h>

#include "names.h"

DEFINE_PER_CPU(struct tc_named [TC_NAMES_CACHED], tc_named);

static siphash_key_t tc_secret;

/* Captures are shared, so they get a keyed hash and never an address. */
u32 tc_name_address(const void *address)
{
	return siphash_1u64((unsigned long)address, &tc_secret);
}

void tc_name_write(u8 kind, u32 key, u32 variant, const void *text, size_t size)
{
	unsigned long flags;
	bool whole = true;
	u16 piece;

	/* Keeps the pieces together. */
	local_irq_save(flags);
	for (piece = 0; whole && size; piece++) {
		u64 words[2] = {};
		size_t taken = min(size, sizeof(words));

		memcpy(words, text, taken);
		whole = tc_ring_write(TC_RECORD_NAME, kind, words[0], tc_now(), piece, key, words[1]);
		text += taken;
		size -= taken;
	}
	if (whole)
		*tc_name_entry(kind, key) = (struct tc_named){ tc_name_tag(kind, key, variant),
							       jiffies + HZ };
	local_irq_restore(flags);
}

void tc_names_reset(void)
{
	int cpu;

	get_random_bytes(&tc_secret, sizeof(tc_secret));
	for_each_possible_cpu(cpu)
		memset(per_cpu_ptr(&tc_named, cpu), 0, sizeof(struct tc_named) * TC_NAMES_CACHED);
}
