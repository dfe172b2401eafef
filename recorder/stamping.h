/* SPDX-License-Identifier: MIT */
/*
 * --hardware-stamps: turning NICs' stamps on, noting their clocks, and putting their settings back.
 *
 * The setting is one for the whole device, and ptp4l may own it. So it is only ever widened, and is put back
 * only if it is still as we left it. A process of its own does that once the recorder has gone, however it went.
 */
#ifndef STAMPING_H
#define STAMPING_H

#include <stdio.h>

#include "options.h"

/* Before the rings are opened, which that process must not hold. */
void stamping_prepare(const struct options *options);
/* Once the rings are ours. Adds the NICs that have stamps to the configuration. */
void stamping_start(struct options *options);
/* Reads the clocks if that is due, or if this is the last time. Returns when it is next due. */
uint64_t stamping_tend(bool last);
void stamping_stop(void);
void stamping_json(FILE *out);

#endif
