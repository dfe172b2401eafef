/* SPDX-License-Identifier: MIT */
/* A set of CPUs. */
#ifndef CPUS_H
#define CPUS_H

#include <stdbool.h>
#include <stdint.h>

#include "abi.h"

struct cpus {
	uint64_t words[TC_MAX_CPUS / 64];
};

/* A list such as 0-3,8. False if it is none, or empty. */
bool cpus_parse(const char *list, struct cpus *cpus);

#endif
