// SPDX-License-Identifier: MIT
#include <search.h>
#include <stdlib.h>

#include "histograms.h"
#include "rings.h"
#include "util.h"

#define TAKE_NS (10 * NS_PER_S)

struct sum {
	uint64_t key;
	double ticks;
	uint64_t max;
	uint64_t counts[TC_BOUNDS + 1];
	struct sum *next;
};

static void *by_key;
static struct sum *sums, **end = &sums;
static uint64_t take_at;

static int compare_keys(const void *one, const void *other)
{
	uint64_t a = *(const uint64_t *)one, b = *(const uint64_t *)other;

	return (a > b) - (a < b);
}

static struct sum *sum_of(uint64_t key)
{
	struct sum **found = tfind(&key, &by_key, compare_keys), *sum;

	if (found)
		return *found;
	sum = *end = allocated(calloc(1, sizeof(*sum)));
	sum->key = key;
	end = &sum->next;
	allocated(tsearch(sum, &by_key, compare_keys));
	return sum;
}

static void take(void)
{
	static struct tc_row *rows;
	size_t count;

	rows = rows ?: allocated(calloc((size_t)rings_count() * TC_ROWS, sizeof(*rows)));
	count = rings_take(rows);
	take_at = monotonic_ns() + TAKE_NS;
	for (const struct tc_row *row = rows; row < rows + count; row++) {
		struct sum *sum = sum_of(row->key);

		sum->ticks += row->sum;
		if (row->max > sum->max)
			sum->max = row->max;
		for (int bucket = 0; bucket <= TC_BOUNDS; bucket++)
			sum->counts[bucket] += row->counts[bucket];
	}
}

void histograms_tend(void)
{
	if (monotonic_ns() >= take_at)
		take();
}

/* The empty buckets at both ends are left out. */
static void sum_json(FILE *out, const struct sum *sum, double ns_a_tick)
{
	int first = 0, last = TC_BOUNDS;

	while (first < last && !sum->counts[first])
		first++;
	while (first < last && !sum->counts[last])
		last--;
	fprintf(out, "{\"start\": %lu, \"end\": %lu, \"ifindex\": %lu, \"sum_ns\": %.0f, \"max_ns\": %.0f, \"first\": %d",
		sum->key >> 8 & 0xff, sum->key & 0xff, sum->key >> 16, sum->ticks * ns_a_tick, sum->max * ns_a_tick, first);
	for (int bucket = first; bucket <= last; bucket++)
		fprintf(out, "%s%lu", bucket == first ? ", \"counts\": [" : ", ", sum->counts[bucket]);
	fputs("]}", out);
}

bool histograms_json(FILE *out)
{
	double ns_a_tick = 1e6 / status_number("tsc_khz");
	bool new_device = false;

	take();
	fputs("\"histograms\": [", out);
	for (const struct sum *sum = sums; sum; sum = sum->next) {
		sum_json(out, sum, ns_a_tick);
		fputs(sum->next ? ", " : "", out);
		new_device |= sum->key >> 16 && !status_has_device(sum->key >> 16);
	}
	fputs("], ", out);
	tdestroy(by_key, free);
	by_key = sums = NULL;
	end = &sums;
	return new_device;
}
