/* SPDX-License-Identifier: MIT */
#ifndef RECORDER_H
#define RECORDER_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#include "abi.h"
#include "points.h"

#define PROC_RINGS	"/proc/timecapsule/rings"
#define PROC_STATUS	"/proc/timecapsule/status"
#define EXIT_USAGE	2
#define NS_PER_S	1000000000ULL

enum block_type { BLOCK_HEADER = 1, BLOCK_RECORDS, BLOCK_STATUS };

struct options {
	struct tc_config config;
	const char *output, *node, *profile, *carry, *pidfile;
	char *filter;
	char **command;
	uint64_t duration_ns, window_ns, flush_ns, rotate_bytes;
	bool force, list_points;
};

/* util.c */
void say(const char *format, ...) __attribute__((format(printf, 1, 2)));
void die(int status, const char *format, ...) __attribute__((noreturn, format(printf, 2, 3)));
char *text(const char *format, ...) __attribute__((format(printf, 1, 2)));
void *allocated(void *pointer);
/* The whole file and a zero, or NULL. */
char *read_file(const char *path, size_t *size);
char *read_line(const char *path);
uint64_t monotonic_ns(void);
void json_string(FILE *out, const char *value);
void json_field(FILE *out, const char *key, const char *value);

/* options.c */
void options_parse(struct options *options, int argc, char **argv);

/* filter.c */
void filter_compile(const char *filter, struct tc_config *config);

/* probe.c: the number of the function's skb argument. wanted is 0 if the user named none. */
unsigned int probe_argument(const char *function, unsigned int wanted);

/* rings.c */
typedef void (*ring_sink)(unsigned int cpu, const struct tc_record *records, size_t count);
int rings_open(void);
void rings_start(const struct options *options);
void rings_stop(void);
void rings_close(void);
uint64_t rings_drain(ring_sink sink);
bool rings_stopped(void);
#define rings_sum(field) rings_sum_at(__builtin_offsetof(struct tc_ring_page, field))
uint64_t rings_sum_at(size_t offset);

/* status.c: the status file, as it was at the last status_read(). */
void status_read(void);
uint64_t status_number(const char *key);
bool status_ring(unsigned int index, unsigned int *cpu, uint64_t *size);
void status_report_missing(void);
void status_list_points(void);
void status_json_points(FILE *out);
void status_json_devices(FILE *out);
void status_json_counts(FILE *out);

/* node.c and vms.c: members of a JSON object, each with a comma after it. */
void node_json_identity(FILE *out);
void node_json_clock(FILE *out);
void vms_json(FILE *out);

/* capture.c */
void capture_prepare(const struct options *options);
void capture_discard(void);
void capture_begin_part(void);
void capture_records(unsigned int cpu, const struct tc_record *records, size_t count);
void capture_status(void);
void capture_end_part(const char *reason);
bool capture_wants_rotation(void);
const char *capture_path(void);
const char *capture_error(void);
uint64_t capture_written(void);

/* window.c */
void window_add(unsigned int cpu, const struct tc_record *records, size_t count);
void window_trim(uint64_t keep_ns);
void window_save(const char *reason);

#endif
