/* SPDX-License-Identifier: MIT */
/* The modules describe their points, counters and devices in the status file, so we need no copy. */
#ifndef STATUS_H
#define STATUS_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#include "abi.h"

/* A hook's line in the status file. */
struct hook_line {
	const char *name, *module, *takes, *state;
	bool tracepoint, declared, essential;
};

/* The others go by the file as it was at the last status_read(). */
void status_read(void);
uint64_t status_number(const char *key);
bool status_ring(unsigned int index, unsigned int *cpu, uint64_t *size);
bool status_hook(unsigned int index, struct hook_line *hook);
bool status_has_device(uint64_t number);
void status_report_missing(void);
void status_list_points(void);
void status_json_points(FILE *out);
void status_json_devices(FILE *out);
/* The file gives the names, and total the values. */
void status_json_counts(FILE *out, const struct tc_ring_page *total);

#endif
