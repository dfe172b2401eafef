// SPDX-License-Identifier: GPL-2.0-only
#include <linux/module.h>
#include <linux/vmalloc.h>

#include "ring.h"
#include "slots.h"

static size_t tc_slots_buckets(const struct tc_slots *slots)
{
	return slots->mask / sizeof(struct tc_bucket) + 1;
}

/* Returns the index of a place that now holds key, or -1. Its value is left as it was. */
int tc_slots_take(struct tc_slots *slots, unsigned long key, unsigned long *expired)
{
	struct tc_bucket *bucket = tc_slots_bucket(slots, key);
	unsigned int way;
	u32 now = jiffies;

	for (way = 0; way < TC_WAYS; way++) {
		unsigned long old = READ_ONCE(bucket->keys[way]);
		s32 age = now - READ_ONCE(bucket->used[way]);

		/* Another CPU's time may be a little later than ours. */
		if (old && age > -(s32)slots->lifetime && age < (s32)slots->lifetime)
			continue;
		if (way)
			WRITE_ONCE(bucket->overflowed, true);
		/* The time goes first, so that no one takes the new key for an expired one. */
		WRITE_ONCE(bucket->used[way], now);
		if (cmpxchg(&bucket->keys[way], old, key) == old) {
			*expired = old;
			return bucket->first + way;
		}
	}
	return -1;
}

tc_rare void *tc_slots_add(struct tc_slots *slots, const void *key)
{
	unsigned long expired;
	int index = tc_slots_take(slots, (unsigned long)key, &expired);

	if (index < 0) {
		tc_count(context_full);
		return NULL;
	}
	return memset(tc_slots_value(slots, index), 0, slots->value_size);
}
EXPORT_SYMBOL_GPL(tc_slots_add);

void tc_slots_clear(struct tc_slots *slots)
{
	size_t i, count = tc_slots_buckets(slots);

	for (i = 0; i < count; i++)
		slots->buckets[i] = (struct tc_bucket){
			.values = (void *)&slots->buckets[count] + i * TC_WAYS * slots->value_size,
			.first = i * TC_WAYS,
		};
}
EXPORT_SYMBOL_GPL(tc_slots_clear);

/* count is a power of two, from TC_WAYS to TC_WAYS << TC_BUCKET_BITS. Clear the table before use. */
int tc_slots_init(struct tc_slots *slots, unsigned int count, size_t value_size, u32 lifetime)
{
	size_t bucket_bytes = count / TC_WAYS * sizeof(struct tc_bucket);

	slots->mask = bucket_bytes - sizeof(struct tc_bucket);
	slots->value_size = ALIGN(value_size, SMP_CACHE_BYTES);
	slots->lifetime = lifetime;
	slots->buckets = vzalloc(bucket_bytes + (size_t)count * slots->value_size);
	return slots->buckets ? 0 : -ENOMEM;
}
EXPORT_SYMBOL_GPL(tc_slots_init);

void tc_slots_uninit(struct tc_slots *slots)
{
	vfree(slots->buckets);
}
EXPORT_SYMBOL_GPL(tc_slots_uninit);
