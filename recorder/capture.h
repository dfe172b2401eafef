/* SPDX-License-Identifier: MIT */
/* Writes the format of docs/capture-format.md. After a failed write, nothing more is written. */
#ifndef CAPTURE_H
#define CAPTURE_H

#include "options.h"

void capture_prepare(const struct options *options);
void capture_begin_part(void);
/* Returns the number of records that it took from the queue. */
uint64_t capture_write_queue(void);
void capture_status(void);
void capture_end_part(const char *reason);
bool capture_wants_rotation(void);
const char *capture_path(void);
const char *capture_error(void);
uint64_t capture_written(void);

#endif
