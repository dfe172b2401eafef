// SPDX-License-Identifier: MIT
/* The flight recorder's memory: the blocks of the last few seconds, oldest first. */
#include <stdlib.h>
#include <string.h>

#include "recorder.h"

#define WINDOW_MAX_BYTES (256 << 20)

struct kept {
	struct kept *next;
	uint64_t drained_ns;
	size_t count;
	unsigned int cpu;
	struct tc_record records[];
};

static struct kept *oldest, **end = &oldest;
static size_t bytes;
static bool cut_short;

static void drop_oldest(void)
{
	struct kept *block = oldest;

	oldest = block->next;
	if (!oldest)
		end = &oldest;
	bytes -= block->count * sizeof(*block->records);
	free(block);
}

void window_add(unsigned int cpu, const struct tc_record *records, size_t count)
{
	size_t size = count * sizeof(*records);
	struct kept *block;

	while (bytes + size > WINDOW_MAX_BYTES) {
		if (!cut_short)
			say("the window has filled its 256 MiB and is shorter than asked for; use --sample or --no-sched");
		cut_short = true;
		drop_oldest();
	}
	block = allocated(malloc(sizeof(*block) + size));
	*block = (struct kept){ .drained_ns = monotonic_ns(), .count = count, .cpu = cpu };
	memcpy(block->records, records, size);
	*end = block;
	end = &block->next;
	bytes += size;
}

void window_trim(uint64_t keep_ns)
{
	uint64_t now = monotonic_ns();

	while (oldest && now - oldest->drained_ns > keep_ns)
		drop_oldest();
}

/* What is saved is forgotten, so no record is in two parts. */
void window_save(const char *reason)
{
	capture_begin_part();
	for (; oldest; drop_oldest())
		capture_records(oldest->cpu, oldest->records, oldest->count);
	capture_end_part(reason);
	if (!capture_error())
		say("saved %s", capture_path());
}
