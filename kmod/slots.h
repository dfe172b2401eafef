/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * A bounded, lock-free map from an address to a fixed-size value: the in-flight
 * table, and what we remember of threads, sockets and queues. The address is
 * only a key and is never followed.
 *
 * A key has four slots in one cache line, its bucket, and may spill into the
 * next few. When those are full, it gets only the slot of a key that has been
 * unused for the table's lifetime, or of a weak one, so a flood cannot push live
 * entries out. Whoever owns the keyed object owns the value; a race with
 * expiry can garble a value, so users check any index that they keep in one.
 */
#ifndef TC_SLOTS_H
#define TC_SLOTS_H

#include <linux/hash.h>
#include <linux/jiffies.h>

#include "rare.h"
#include "table.h"

#define TC_WAYS 4

/* A weak key is no address: those have the top bit set. */
#define TC_WEAK_KEY(number) (1UL << 32 | (u32)(number))

struct tc_bucket {
	unsigned long keys[TC_WAYS];
	u32 used[TC_WAYS];		/* jiffies */
	void *values;
	bool overflowed;		/* has ever needed more than its first slot */
	bool spilled;			/* and more than its own */
} __aligned(64);

struct tc_slots {
	struct tc_bucket *buckets;
	u32 shift;			/* from a hash to a bucket's number */
	u32 value_size;
	u32 lifetime;
	u32 count;			/* of buckets */
	struct tc_table table;
};

/* A slot that has just been taken. */
struct tc_slot {
	unsigned long *key;
	unsigned long old;		/* the key that had to go, or 0 */
	bool expired;			/* that one's time was up */
};

int tc_slots_init(struct tc_slots *slots, unsigned int count, size_t value_size, u32 lifetime);
void tc_slots_uninit(struct tc_slots *slots);
void tc_slots_clear(struct tc_slots *slots);
void *tc_slots_take(struct tc_slots *slots, unsigned long key, struct tc_slot *slot);
bool tc_slots_any(const struct tc_slots *slots, bool (*test)(const void *value));
tc_rare void *tc_slots_add(struct tc_slots *slots, const void *key);
tc_rare void *tc_slots_find_spilled(const struct tc_slots *slots, const void *key);

/* Only the key's low half counts. */
static __always_inline struct tc_bucket *tc_slots_bucket(const struct tc_slots *slots, unsigned long key)
{
	return slots->buckets + (__hash_32(key) >> slots->shift);
}

/* Lets a key expire this many jiffies from now, which is less than the table's lifetime. */
static inline void tc_slots_shorten(const struct tc_slots *slots, unsigned long *key, u32 lifetime)
{
	struct tc_bucket *bucket = (void *)round_down((unsigned long)key, sizeof(*bucket));

	WRITE_ONCE(bucket->used[key - bucket->keys], jiffies - slots->lifetime + lifetime);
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
	if (likely(!bucket->overflowed))
		return NULL;
	for (way = 1; way < TC_WAYS; way++)
		if (READ_ONCE(bucket->keys[way]) == (unsigned long)key)
			return tc_slots_found(slots, bucket, way, touch);
	/* To be touched, a spilled key is found by tc_slots_add(). */
	return !touch && unlikely(bucket->spilled) ? tc_rarely2(tc_slots_find_spilled, slots, key) : NULL;
}

/* The key must not be 0, which marks a free slot. */
static __always_inline void *tc_slots_find(const struct tc_slots *slots, const void *key)
{
	return tc_slots_look_up(slots, key, false);
}

/* Finds the key, or adds it with a value of zeros. NULL, and counted, if there is no slot. */
static __always_inline void *tc_slots_get(struct tc_slots *slots, const void *key)
{
	return tc_slots_look_up(slots, key, true) ?: tc_rarely2(tc_slots_add, slots, key);
}

/* The usual case of tc_slots_take(): the bucket's first slot is free. */
static __always_inline bool tc_bucket_take_first(struct tc_bucket *bucket, unsigned long key)
{
	unsigned long none = 0;

	if (unlikely(READ_ONCE(bucket->keys[0])))
		return false;
	WRITE_ONCE(bucket->used[0], jiffies);
	return likely(try_cmpxchg(&bucket->keys[0], &none, key));
}

#endif
