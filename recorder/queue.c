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

#include "pool.h"
#include "queue.h"
#include "rings.h"
#include "util.h"

/* A batch ends once it has this much, since it no longer counts as in the queue. */
#define BATCH_BYTES	(1 << 20)
#define RECORD		sizeof(struct tc_record)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct block *oldest, **end = &oldest;
static size_t blocks, bytes, most_bytes;
static uint64_t triggers_saved, evicted, newest_tsc;
static bool windowed, kept, warned;
static int news;

void queue_prepare(const struct options *options)
{
	most_bytes = options->buffer_bytes;
	windowed = options->window_ns;
	kept = !windowed;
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

static size_t memory_of(const struct block *block)
{
	return pool_cost(sizeof(*block) + block->head.length);
}

static struct block *take_oldest(void)
{
	struct block *block = oldest;

	oldest = block->next;
	if (!oldest)
		end = &oldest;
	blocks--;
	bytes -= memory_of(block);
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
 * at least a sixteenth of the window, as may_drop() has to look at every ring.
 */
static void make_room(void)
{
	size_t excess = bytes - most_bytes;
	size_t count = ((excess > most_bytes / 16 ? excess : most_bytes / 16) + RECORD - 1) / RECORD;

	if (count >= oldest->head.length / RECORD) {
		evicted += oldest->head.length / RECORD;
		pool_put(take_oldest());
		return;
	}
	evicted += count;
	bytes -= count * RECORD;
	oldest->head.length -= count * RECORD;
	oldest->records += count;
}

static void append(struct block *block)
{
	pthread_mutex_lock(&lock);
	/* Another thread's block has overtaken this one. A reader would take that for a TSC that was set back. */
	if (block->head.tsc < newest_tsc) {
		block->head.tsc = __rdtsc();
		block->sealed = false;
	}
	newest_tsc = block->head.tsc;
	*end = block;
	end = &block->next;
	blocks++;
	bytes += memory_of(block);
	while (bytes > most_bytes && blocks > 1) {
		if (may_drop()) {
			if (!evicted)
				say("the window has filled its memory and is shorter than asked for; "
				    "use a larger --buffer, --sample or --no-sched");
			make_room();
		} else {
			if (!windowed && !warned)
				say("the output is too slow and --buffer is full, so records are lost once a ring fills; "
				    "use a larger --buffer, --sample or --no-sched");
			warned = true;
			queue_notify();
			pthread_cond_wait(&changed, &lock);
		}
	}
	pthread_mutex_unlock(&lock);
}

void queue_add(unsigned int cpu, const struct tc_record *records, size_t count)
{
	while (count) {
		size_t size = sizeof(struct block) + count * RECORD;
		struct block *block = pool_get(sizeof(*block) + RECORD, &size);
		size_t fit = (size - sizeof(*block)) / RECORD;

		/* A reader takes it that the CPU's later records were made after the head's time. */
		*block = (struct block){
			.records = (struct tc_record *)(block + 1), .sealed = !windowed,
			.drained_ns = windowed ? monotonic_ns() : 0,
			.head = { BLOCK_MAGIC, BLOCK_RECORDS, cpu, fit * RECORD, 0, __rdtsc(), 0 },
		};
		memcpy(block + 1, records, fit * RECORD);
		/* Now it is in the cache. But most of a window is never written, and so not worth a checksum yet. */
		if (block->sealed)
			block_seal(&block->head, block + 1);
		append(block);
		records += fit;
		count -= fit;
	}
}

void queue_trim(uint64_t keep_ns)
{
	pthread_mutex_lock(&lock);
	while (may_drop() && monotonic_ns() - oldest->drained_ns > keep_ns)
		pool_put(take_oldest());
	pthread_mutex_unlock(&lock);
	pool_shrink();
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

static struct block *take_batch(size_t *left)
{
	struct block *first, *last;
	size_t before;

	pthread_mutex_lock(&lock);
	before = bytes;
	first = last = take_oldest();
	for (int taken = 1; --*left && taken < QUEUE_BATCH && before - bytes < BATCH_BYTES; taken++)
		last = take_oldest();
	last->next = NULL;
	pthread_cond_broadcast(&changed);
	pthread_mutex_unlock(&lock);
	return first;
}

/* Only what is there now, or a disk that cannot keep up would keep us here. */
uint64_t queue_take(queue_sink sink)
{
	uint64_t records = 0;
	size_t left;

	pthread_mutex_lock(&lock);
	left = blocks;
	pthread_mutex_unlock(&lock);
	while (left) {
		struct block *first = take_batch(&left), *next;

		for (struct block *block = first; block; block = block->next) {
			if (!block->sealed)
				block_seal(&block->head, block->records);
			records += block->head.length / RECORD;
		}
		sink(first);
		for (; first; first = next) {
			next = first->next;
			pool_put(first);
		}
	}
	pool_shrink();
	return records;
}

uint64_t queue_evicted(void)
{
	return __atomic_load_n(&evicted, __ATOMIC_RELAXED);
}
