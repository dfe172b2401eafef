/* SPDX-License-Identifier: MIT */
/* For a recording that is always on: copies the events around each slow leg out of the rings that overwrite. */
#ifndef EVIDENCE_H
#define EVIDENCE_H

#include "rings.h"

void evidence_start(void);
/* A ring_sink for the slow legs. These two are for one thread. */
void evidence_sift(unsigned int cpu, const struct tc_record *records, size_t count);
void evidence_gather(void);
/* How many stretches of slow legs have not got all of their evidence. */
uint64_t evidence_cut(void);

#endif
