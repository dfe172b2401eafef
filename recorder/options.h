/* SPDX-License-Identifier: MIT */
/* The command line. docs/recorder.md describes it. */
#ifndef OPTIONS_H
#define OPTIONS_H

#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>

#include "abi.h"
#include "cpus.h"

struct options {
	struct tc_config config;
	const char *output, *node, *profile, *carry, *pidfile, *sched_cpus;
	char *filter;
	char **command;
	uint64_t duration_ns, window_ns, flush_ns, histograms_ns, rotate_bytes, buffer_bytes;
	struct in6_addr lifted[TC_MAX_LIFTED];
	unsigned int stamping[TC_MAX_STAMPING], stamping_count;	/* ifindexes */
	struct cpus watched;
	bool force, list_points;
};

void options_parse(struct options *options, int argc, char **argv);

#endif
