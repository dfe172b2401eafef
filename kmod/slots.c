// SPDX-License-Identifier: GPL-2.0-only
#include <linux/module.h>

#include "ring.h"
#include "slots.h"

/* How many buckets after its own a key may spill into. */
#define TC_SPILL 3

/* Another CPU's time may be a little later than ours. */
static s32 tc_slot_age(const struct tc_bucket *bucket, unsigned int way)
{
	return abs((s32)((u32)jiffies - READ_ONCE(bucket->used[way])));
}

/* n counts the slots from the first of the key's own bucket. */
static void *tc_slots_claim(struct tc_slots *slots, unsigned int n, unsigned long key, struct tc_slot *slot)
{
	struct tc_bucket *own = tc_slots_bucket(slots, key), *bucket = own + n / TC_WAYS;

	if (n)
		WRITE_ONCE(own->overflowed, true);
	if (n >= TC_WAYS)
		WRITE_ONCE(own->spilled, true);
	slot->key = &bucket->keys[n % TC_WAYS];
	/* The time goes first, so that no one takes the new key for an expired one. */
	WRITE_ONCE(bucket->used[n % TC_WAYS], jiffies);
	if (cmpxchg(slot->key, slot->old, key) != slot->old)
		return NULL;
	return tc_slots_found(slots, bucket, n % TC_WAYS, false);
}

/* Returns the value of a slot that now holds key, as it was left, or NULL. */
void *tc_slots_take(struct tc_slots *slots, unsigned long key, struct tc_slot *slot)
{
	struct tc_bucket *own = tc_slots_bucket(slots, key);
	unsigned int n, weakest = 0;
	unsigned long weak_key = 0;
	s32 oldest = -1;

	for (n = 0; n < (1 + TC_SPILL) * TC_WAYS; n++) {
		unsigned long old = READ_ONCE(own[n / TC_WAYS].keys[n % TC_WAYS]);
		s32 age = tc_slot_age(own + n / TC_WAYS, n % TC_WAYS);
		void *value;

		if (!old || age >= slots->lifetime) {
			*slot = (struct tc_slot){ .old = old, .expired = old };
			value = tc_slots_claim(slots, n, key, slot);
			if (value)
				return value;
		} else if (old == TC_WEAK_KEY(old) && age > oldest) {
			oldest = age;
			weakest = n;
			weak_key = old;
		}
	}
	*slot = (struct tc_slot){ .old = weak_key };
	return weak_key ? tc_slots_claim(slots, weakest, key, slot) : NULL;
}

static void *tc_slots_search_spill(const struct tc_slots *slots, const void *key, bool touch)
{
	struct tc_bucket *own = tc_slots_bucket(slots, (unsigned long)key);
	unsigned int n;

	for (n = TC_WAYS; own->spilled && n < (1 + TC_SPILL) * TC_WAYS; n++)
		if (READ_ONCE(own[n / TC_WAYS].keys[n % TC_WAYS]) == (unsigned long)key)
			return tc_slots_found(slots, own + n / TC_WAYS, n % TC_WAYS, touch);
	return NULL;
}

tc_rare void *tc_slots_find_spilled(const struct tc_slots *slots, const void *key)
{
	return tc_slots_search_spill(slots, key, false);
}
EXPORT_SYMBOL_GPL(tc_slots_find_spilled);

/* The key is not in its own bucket. */
tc_rare void *tc_slots_add(struct tc_slots *slots, const void *key)
{
	void *value = tc_slots_search_spill(slots, key, true);
	struct tc_slot slot;

	if (value)
		return value;
	value = tc_slots_take(slots, (unsigned long)key, &slot);
	if (!value) {
		tc_count(context_full);
		return NULL;
	}
	return memset(value, 0, slots->value_size);
}
EXPORT_SYMBOL_GPL(tc_slots_add);

/* Whether the test holds for any entry that has not expired. May sleep. */
bool tc_slots_any(const struct tc_slots *slots, bool (*test)(const void *value))
{
	struct tc_bucket *bucket;
	unsigned int way;

	for (bucket = slots->buckets; bucket < slots->buckets + slots->count; bucket++) {
		for (way = 0; way < TC_WAYS; way++)
			if (READ_ONCE(bucket->keys[way]) && tc_slot_age(bucket, way) < slots->lifetime &&
			    test(tc_slots_found(slots, bucket, way, false)))
				return true;
		if ((bucket - slots->buckets) % 1024 == 0)
			cond_resched();
	}
	return false;
}

void tc_slots_clear(struct tc_slots *slots)
{
	size_t i;

	for (i = 0; i < slots->count; i++)
		slots->buckets[i] = (struct tc_bucket){
			.values = (void *)&slots->buckets[slots->count] + i * TC_WAYS * slots->value_size,
		};
}
EXPORT_SYMBOL_GPL(tc_slots_clear);

/* count is a power of two, and at least 2 * TC_WAYS. Clear the table before use. */
int tc_slots_init(struct tc_slots *slots, unsigned int count, size_t value_size, u32 lifetime)
{
	slots->shift = 32 - ilog2(count / TC_WAYS);
	slots->count = count / TC_WAYS + TC_SPILL;
	slots->value_size = ALIGN(value_size, SMP_CACHE_BYTES);
	slots->lifetime = lifetime;
	slots->buckets = tc_table_alloc(&slots->table,
					slots->count * (sizeof(struct tc_bucket) + TC_WAYS * slots->value_size));
	return slots->buckets ? 0 : -ENOMEM;
}
EXPORT_SYMBOL_GPL(tc_slots_init);

void tc_slots_uninit(struct tc_slots *slots)
{
	tc_table_free(&slots->table);
}
EXPORT_SYMBOL_GPL(tc_slots_uninit);
