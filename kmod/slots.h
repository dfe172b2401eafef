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

#include "rare.h"

#define TC_WAYS 4

/* The most buckets that a table can have, as a power of two. */
#define TC_BUCKET_BITS 13

struct tc_bucket {
	unsigned long keys[TC_WAYS];
	u32 used[TC_WAYS];		/* jiffies */
	void *values;
	u16 first;			/* the index of its first place */
	bool overflowed;		/* has ever needed more than that place */
} __aligned(64);

struct tc_slots {
	struct tc_bucket *buckets;
	u32 mask;			/* of a bucket's offset in bytes */
	u32 value_size;
	u32 lifetime;
};

int tc_slots_init(struct tc_slots *slots, unsigned int count, size_t value_size, u32 lifetime);
void tc_slots_uninit(struct tc_slots *slots);
void tc_slots_clear(struct tc_slots *slots);
int tc_slots_take(struct tc_slots *slots, unsigned long key, unsigned long *expired);
tc_rare void *tc_slots_add(struct tc_slots *slots, const void *key);

/* Only the key's low half counts. */
static __always_inline struct tc_bucket *tc_slots_bucket(const struct tc_slots *slots, unsigned long key)
{
	u32 offset = __hash_32(key) >> (32 - TC_BUCKET_BITS - ilog2(sizeof(struct tc_bucket)));

	return (void *)slots->buckets + (offset & slots->mask);
}

static __always_inline void *tc_slots_value(const struct tc_slots *slots, unsigned int index)
{
	return slots->buckets[index / TC_WAYS].values + index % TC_WAYS * slots->value_size;
}

static inline unsigned long *tc_slots_key(const struct tc_slots *slots, unsigned int index)
{
	return &slots->buckets[index / TC_WAYS].keys[index % TC_WAYS];
}

static __always_inline void *tc_slots_found(const struct tc_slots *slots, struct tc_bucket *bucket,
					    unsigned int way, bool touch)
{
	void *value = bucket->values + way * slots->value_size;
	u32 now = touch ? jiffies : 0;

	if (touch && unlikely(bucket->used[way] != now))
		WRITE_ONCE(bucket->used[way], now);
	/* Spares the caller a test. */
	if (!value)
		__builtin_unreachable();
	return value;
}

static __always_inline void *tc_slots_look_up(const struct tc_slots *slots, const void *key, bool touch)
{
	struct tc_bucket *bucket = tc_slots_bucket(slots, (unsigned long)key);
	unsigned int way;

	if (READ_ONCE(bucket->keys[0]) == (unsigned long)key)
		return tc_slots_found(slots, bucket, 0, touch);
	if (unlikely(bucket->overflowed))
		for (way = 1; way < TC_WAYS; way++)
			if (READ_ONCE(bucket->keys[way]) == (unsigned long)key)
				return tc_slots_found(slots, bucket, way, touch);
	return NULL;
}

/* The key must not be 0, which marks a free place. */
static __always_inline void *tc_slots_find(const struct tc_slots *slots, const void *key)
{
	return tc_slots_look_up(slots, key, false);
}

/* Finds the key, or adds it with a value of zeros. NULL, and counted, if there is no place. */
static __always_inline void *tc_slots_get(struct tc_slots *slots, const void *key)
{
	return tc_slots_look_up(slots, key, true) ?: tc_rarely2(tc_slots_add, slots, key);
}

/* The usual case of tc_slots_take(): the bucket's first place is free. */
static __always_inline bool tc_bucket_take_first(struct tc_bucket *bucket, unsigned long key)
{
	unsigned long none = 0;

	if (unlikely(READ_ONCE(bucket->keys[0])))
		return false;
	WRITE_ONCE(bucket->used[0], jiffies);
	return likely(try_cmpxchg(&bucket->keys[0], &none, key));
}

#endif
