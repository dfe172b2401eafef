/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * A bounded, lock-free map from an address to a fixed-size value: the in-flight
 * table, and what we remember of threads, sockets and queues. The address is
 * only a key and is never followed.
 *
 * A key has four places, in one cache line. A full bucket gives up only a key
 * that has been unused for the table's lifetime, so a flood cannot push live
 * entries out. Whoever owns the keyed object owns the value; a race with
 * expiry can garble a value, so users check any index that they keep in one.
 */
#ifndef TC_SLOTS_H
#define TC_SLOTS_H

#include <linux/hash.h>
#include <linux/jiffies.h>

#define TC_WAYS 4

struct tc_bucket {
	unsigned long keys[TC_WAYS];
	unsigned long used[TC_WAYS];	/* jiffies */
} ____cacheline_aligned;

struct tc_slots {
	struct tc_bucket *buckets;
	void *values;
	unsigned int shift;		/* 64 - log2(buckets) */
	unsigned int value_size;
	unsigned long lifetime;
};

int tc_slots_init(struct tc_slots *slots, unsigned int count, size_t value_size,
		  unsigned long lifetime);
void tc_slots_uninit(struct tc_slots *slots);
void tc_slots_clear(struct tc_slots *slots);
int tc_slots_take(struct tc_slots *slots, unsigned long key, unsigned long *expired);
void *tc_slots_add(struct tc_slots *slots, unsigned long key);

static __always_inline unsigned long tc_slots_bucket(const struct tc_slots *slots, unsigned long key)
{
	return (key * GOLDEN_RATIO_64) >> slots->shift;
}

static __always_inline void *tc_slots_value(const struct tc_slots *slots, unsigned long index)
{
	return slots->values + index * slots->value_size;
}

static inline unsigned long *tc_slots_key(const struct tc_slots *slots, unsigned int index)
{
	return &slots->buckets[index / TC_WAYS].keys[index % TC_WAYS];
}

static __always_inline void *__tc_slots_find(const struct tc_slots *slots, unsigned long key,
					     bool touch)
{
	unsigned long index = tc_slots_bucket(slots, key);
	struct tc_bucket *bucket = &slots->buckets[index];
	unsigned int way;

	if (READ_ONCE(bucket->keys[0]) == key)
		way = 0;
	else if (READ_ONCE(bucket->keys[1]) == key)
		way = 1;
	else if (READ_ONCE(bucket->keys[2]) == key)
		way = 2;
	else if (READ_ONCE(bucket->keys[3]) == key)
		way = 3;
	else
		return NULL;
	if (touch && time_after(jiffies, READ_ONCE(bucket->used[way])))
		WRITE_ONCE(bucket->used[way], jiffies);
	return tc_slots_value(slots, index * TC_WAYS + way);
}

/* The key must not be 0, which marks a free place. */
static __always_inline void *tc_slots_find(const struct tc_slots *slots, const void *key)
{
	return __tc_slots_find(slots, (unsigned long)key, false);
}

/* Finds the key, or adds it with a value of zeros. NULL, and counted, if there is no place. */
static __always_inline void *tc_slots_get(struct tc_slots *slots, const void *key)
{
	return __tc_slots_find(slots, (unsigned long)key, true) ?:
	       tc_slots_add(slots, (unsigned long)key);
}

#endif
