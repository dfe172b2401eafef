/* SPDX-License-Identifier: MIT */
/* The records that wait between the rings and the capture. */
#ifndef QUEUE_H
#define QUEUE_H

#include "block.h"
#include "options.h"

#define QUEUE_BATCH	256

struct block {
	struct block *next;
	uint64_t drained_ns;			/* only in a window */
	const struct tc_record *records;	/* after the block, and past those evicted */
	bool sealed;
	struct block_head head;
};

/* Gets a list of at most QUEUE_BATCH blocks, all sealed. */
typedef void (*queue_sink)(const struct block *first);

void queue_prepare(const struct options *options);
/* Returns an eventfd, by which queue_notify() says that the queue needs attention. */
int queue_open_news(void);
void queue_notify(void);
void queue_add(unsigned int cpu, const struct tc_record *records, size_t count);
/* Returns the number of records that the sink got. A flight recorder calls queue_keep() first. */
uint64_t queue_take(queue_sink sink);
/* For a flight recorder. Nothing is dropped from a trigger or queue_keep() on, until queue_release(). */
bool queue_triggered(void);
void queue_keep(void);
void queue_release(uint64_t triggers);
void queue_trim(uint64_t keep_ns);
uint64_t queue_evicted(void);

#endif
