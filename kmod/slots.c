// SPDX-License-Identifier: GPL-2.0-only
#include <linux/module.h>
#include <linux/vmalloc.h>

#include "ring.h"
#include "slots.h"

static size_t tc_slots_buckets(const struct tc_slots *slots)
{
	return 1UL << (64 - slots->shift);
}

/* Returns the index of a place that now holds key, or -1. Its value is left as it was. */
int tc_slots_take(struct tc_slots *slots, unsigned long key, unsigned long *expired)
{
	unsigned long index = tc_slots_bucket(slots, key), now = jiffies;
	struct tc_bucket *bucket = &slots->buckets[index];
	unsigned int way;

	for (way = 0; way < TC_WAYS; way++) {
		unsigned long old = READ_ONCE(bucket->keys[way]);

		if (old && time_before(now, READ_ONCE(bucket->used[way]) + slots->lifetime))
			continue;
		/* The time goes first, so that no one takes the new key for an expired one. */
		WRITE_ONCE(bucket->used[way], now);
		if (cmpxchg(&bucket->keys[way], old, key) == old) {
			*expired = old;
			return index * TC_WAYS + way;
		}
	}
	return -1;
}

void *tc_slots_add(struct tc_slots *slots, unsigned long key)
{
	unsigned long expired;
	int index = tc_slots_take(slots, key, &expired);

	if (index < 0) {
		tc_count(context_full);
		return NULL;
	}
	return memset(tc_slots_value(slots, index), 0, slots->value_size);
}
EXPORT_SYMBOL_GPL(tc_slots_add);

void tc_slots_clear(struct tc_slots *slots)
{
	memset(slots->buckets, 0, tc_slots_buckets(slots) * sizeof(struct tc_bucket));
}
EXPORT_SYMBOL_GPL(tc_slots_clear);

/* count is a power of two, at least 8. */
int tc_slots_init(struct tc_slots *slots, unsigned int count, size_t value_size,
		  unsigned long lifetime)
{
	size_t bucket_bytes = count / TC_WAYS * sizeof(struct tc_bucket);

	slots->shift = 64 - ilog2(count / TC_WAYS);
	slots->value_size = ALIGN(value_size, SMP_CACHE_BYTES);
	slots->lifetime = lifetime;
	slots->buckets = vzalloc(bucket_bytes + (size_t)count * slots->value_size);
	slots->values = (void *)slots->buckets + bucket_bytes;
	return slots->buckets ? 0 : -ENOMEM;
}
EXPORT_SYMBOL_GPL(tc_slots_init);

void tc_slots_uninit(struct tc_slots *slots)
{
	vfree(slots->buckets);
}
EXPORT_SYMBOL_GPL(tc_slots_uninit);
