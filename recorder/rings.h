/* SPDX-License-Identifier: MIT */
/* The reader's side of the protocol in kmod/abi.h. */
#ifndef RINGS_H
#define RINGS_H

#include "options.h"
#include "status.h"

struct ring {
	struct tc_ring_page *page;
	const struct tc_record *records;
	uint64_t size;
	unsigned int cpu;
};

typedef void (*ring_sink)(unsigned int cpu, const struct tc_record *records, size_t count);

int rings_open(void);
unsigned int rings_count(void);
const struct ring *rings_at(unsigned int index);
void rings_answer(const struct hook_line *hook, bool allowed);
void rings_start(const struct options *options);
void rings_tend(void);
void rings_note_clock(const struct tc_nic_clock *reading);
/* rows has room for TC_ROWS of each ring. */
size_t rings_take(struct tc_row *rows);
void rings_stop(void);
void rings_close(void);
void rings_drain(const struct cpus *cpus, ring_sink sink);
bool rings_stopped(void);
#define rings_sum(field) rings_sum_at(false, __builtin_offsetof(struct tc_ring_page, field))
/* Of the rings that rings_drain() empties. */
#define rings_sum_drained(field) rings_sum_at(true, __builtin_offsetof(struct tc_ring_page, field))
uint64_t rings_sum_at(bool of_drained, size_t offset);
/* The counters and hits of all rings, as they are now. */
struct tc_ring_page rings_total(void);

#endif
