// SPDX-License-Identifier: GPL-2.0-only
#include <linux/hash.h>
#include <linux/uaccess.h>
#include <linux/vmalloc.h>

#include "histogram.h"
#include "ring.h"

#define TC_ROW_TRIES		32
/* For a CPU that firmware lists, and that may never be plugged in. */
#define TC_ROWS_OF_ABSENT	64

struct tc_histograms {
	struct tc_row *filling, *spare;
	struct tc_row *memory;
	unsigned int mask;
};

static DEFINE_PER_CPU(struct tc_histograms, tc_histograms);

/* In ticks. The last is larger than any. */
static u64 tc_bounds[TC_BOUNDS + 1] __read_mostly;
/* By a number's highest bit, the first bucket that it can be in. */
static u8 tc_first_buckets[64] __read_mostly;

static tc_rare struct tc_row *tc_row_search(u64 key, unsigned long first)
{
	struct tc_row *rows = __this_cpu_read(tc_histograms.filling);
	unsigned int try;

	for (try = 0; try < TC_ROW_TRIES; try++) {
		struct tc_row *row = rows + ((first + try) & __this_cpu_read(tc_histograms.mask));

		if (!row->key)
			row->key = key;
		if (row->key == key)
			return row;
	}
	return NULL;
}

__always_inline void __tc_histogram_add(u64 key, u64 ticks)
{
	unsigned long first = hash_64(key, ilog2(TC_ROWS)) & __this_cpu_read(tc_histograms.mask);
	struct tc_row *row = __this_cpu_read(tc_histograms.filling) + first;
	unsigned long bucket = tc_first_buckets[__fls(ticks | 1)];

	if (unlikely(row->key != key))
		row = tc_rarely2(tc_row_search, key, first);
	/* CPUs whose TSCs disagree can make a segment negative. */
	if (unlikely(!row || (s64)ticks < 0)) {
		tc_count(segments_uncounted);
		return;
	}
	while (ticks > tc_bounds[bucket])
		bucket++;
	row->counts[bucket]++;
	row->sum += ticks;
	if (unlikely(ticks > row->max))
		row->max = ticks;
}

long tc_histograms_take(struct tc_row __user *rows)
{
	struct tc_row *row;
	long count = 0;
	int cpu;

	for_each_possible_cpu(cpu) {
		struct tc_histograms *own = per_cpu_ptr(&tc_histograms, cpu);

		if (!own->memory)
			return -EINVAL;
		own->spare = xchg(&own->filling, own->spare);
	}
	/* Hooks run with preemption off. */
	synchronize_rcu();
	for_each_possible_cpu(cpu) {
		struct tc_histograms *own = per_cpu_ptr(&tc_histograms, cpu);

		for (row = own->spare; row <= own->spare + own->mask; row++) {
			if (!row->key)
				continue;
			if (copy_to_user(rows + count++, row, sizeof(*row)))
				return -EFAULT;
			memset(row, 0, sizeof(*row));
		}
		cond_resched();
	}
	return count;
}

int tc_histograms_start(void)
{
	unsigned int bucket, bit;
	int cpu;

	for (bucket = 0; bucket < TC_BOUNDS; bucket++)
		tc_bounds[bucket] = tc_bound_ns(bucket) * tsc_khz / USEC_PER_SEC;
	tc_bounds[TC_BOUNDS] = U64_MAX;
	for (bit = 1, bucket = 0; bit < ARRAY_SIZE(tc_first_buckets); bit++) {
		while (BIT_ULL(bit) > tc_bounds[bucket])
			bucket++;
		tc_first_buckets[bit] = bucket;
	}
	for_each_possible_cpu(cpu) {
		unsigned int count = cpu_present(cpu) ? TC_ROWS : TC_ROWS_OF_ABSENT;
		struct tc_row *rows = vzalloc_node(2 * count * sizeof(*rows), tc_ring_node(cpu));

		if (!rows)
			return -ENOMEM;
		per_cpu(tc_histograms, cpu) = (struct tc_histograms){ rows, rows + count, rows, count - 1 };
	}
	return 0;
}

void tc_histograms_free(void)
{
	int cpu;

	for_each_possible_cpu(cpu) {
		vfree(per_cpu(tc_histograms, cpu).memory);
		per_cpu(tc_histograms, cpu).memory = NULL;
	}
}
