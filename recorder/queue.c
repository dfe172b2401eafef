// SPDX-License-Identifier: MIT
/*
 * The blocks that have been drained and not yet written, oldest first. A slow
 * disk holds up only this queue, until it is full. For a flight recorder it is
 * the window, whose oldest records are dropped, but never while a trigger waits.
 */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <x86intrin.h>

#include "queue.h"
#include "rings.h"
#include "util.h"

struct block {
	struct block *next;
	uint64_t drained_ns, drained_tsc;
	size_t count;
	unsigned int cpu;
	struct tc_record records[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct block *oldest, **end = &oldest;
static size_t blocks, bytes, most_bytes;
static uint64_t triggers_saved, evicted;
static bool kept;
static int news;

void queue_prepare(const struct options *options)
{
	most_bytes = options->buffer_bytes;
	kept = !options->window_ns;
}

int queue_open_news(void)
{
	news = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (news < 0)
		die(EXIT_FAILURE, "eventfd: %s", strerror(errno));
	return news;
}

void queue_notify(void)
{
	eventfd_write(news, 1);
}

static struct block *take_oldest(void)
{
	struct block *block = oldest;

	oldest = block->next;
	if (!oldest)
		end = &oldest;
	blocks--;
	bytes -= block->count * sizeof(*block->records);
	return block;
}

bool queue_triggered(void)
{
	return rings_sum(counters[TC_COUNTER_triggers]) != triggers_saved;
}

static bool may_drop(void)
{
	return oldest && !kept && !queue_triggered();
}

/*
 * A block may hold most of a small window, so only its start goes then. That is
 * at least an eighth of the window, as what stays has to be moved.
 */
static void make_room(void)
{
	size_t excess = bytes - most_bytes, each = sizeof(*oldest->records);
	size_t count = ((excess > most_bytes / 8 ? excess : most_bytes / 8) + each - 1) / each;

	if (count >= oldest->count) {
		evicted += oldest->count;
		free(take_oldest());
		return;
	}
	evicted += count;
	bytes -= count * each;
	oldest->count -= count;
	memmove(oldest->records, oldest->records + count, oldest->count * each);
	/* Another block follows, so `end` does not point into this one. */
	oldest = allocated(realloc(oldest, sizeof(*oldest) + oldest->count * each));
}

void queue_add(unsigned int cpu, const struct tc_record *records, size_t count)
{
	size_t size = count * sizeof(*records);
	struct block *block = allocated(malloc(sizeof(*block) + size));

	memcpy(block->records, records, size);
	pthread_mutex_lock(&lock);
	/* A reader takes it that the CPU's later records were made after this time. */
	*block = (struct block){ .drained_ns = monotonic_ns(), .drained_tsc = __rdtsc(), .count = count, .cpu = cpu };
	*end = block;
	end = &block->next;
	blocks++;
	bytes += size;
	while (bytes > most_bytes && blocks > 1) {
		if (may_drop()) {
			if (!evicted)
				say("the window has filled its memory and is shorter than asked for; "
				    "use a larger --buffer, --sample or --no-sched");
			make_room();
		} else {
			queue_notify();
			pthread_cond_wait(&changed, &lock);
		}
	}
	pthread_mutex_unlock(&lock);
}

void queue_trim(uint64_t keep_ns)
{
	pthread_mutex_lock(&lock);
	while (may_drop() && monotonic_ns() - oldest->drained_ns > keep_ns)
		free(take_oldest());
	pthread_mutex_unlock(&lock);
}

void queue_keep(void)
{
	pthread_mutex_lock(&lock);
	kept = true;
	pthread_mutex_unlock(&lock);
}

void queue_release(uint64_t triggers)
{
	pthread_mutex_lock(&lock);
	kept = false;
	triggers_saved = triggers;
	pthread_cond_broadcast(&changed);
	pthread_mutex_unlock(&lock);
}

/* Only what is there now, or a disk that cannot keep up would keep us here. */
uint64_t queue_take(queue_sink sink)
{
	uint64_t records = 0;

	pthread_mutex_lock(&lock);
	for (size_t left = blocks; left; left--) {
		struct block *block = take_oldest();

		pthread_cond_broadcast(&changed);
		pthread_mutex_unlock(&lock);
		sink(block->cpu, block->drained_tsc, block->records, block->count);
		records += block->count;
		free(block);
		pthread_mutex_lock(&lock);
	}
	pthread_mutex_unlock(&lock);
	return records;
}

uint64_t queue_evicted(void)
{
	return __atomic_load_n(&evicted, __ATOMIC_RELAXED);
}
