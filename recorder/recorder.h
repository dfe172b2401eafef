/* SPDX-License-Identifier: MIT */
#ifndef RECORDER_H
#define RECORDER_H

#include <netinet/in.h>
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

struct cpus {
	uint64_t words[TC_MAX_CPUS / 64];
};

/* A hook's line in the status file. */
struct hook_line {
	const char *name, *module, *takes, *state;
	bool tracepoint, declared, essential;
};

struct options {
	struct tc_config config;
	const char *output, *node, *profile, *carry, *pidfile, *sched_cpus;
	char *filter;
	char **command;
	uint64_t duration_ns, window_ns, flush_ns, rotate_bytes, buffer_bytes;
	struct in6_addr lifted[TC_MAX_LIFTED];
	struct cpus watched;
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
/* A list such as 0-3,8. False if it is none, or empty. */
bool cpus_parse(const char *list, struct cpus *cpus);
void json_string(FILE *out, const char *value);
void json_field(FILE *out, const char *key, const char *value);

/* options.c */
void options_parse(struct options *options, int argc, char **argv);

/* filter.c */
void filter_compile(const char *filter, struct tc_config *config);

/* probe.c: the number of the function's skb argument. wanted is 0 if the user named none. */
unsigned int probe_argument(const char *function, unsigned int wanted);

/* types.c */
void types_json_drop_reasons(FILE *out);
int types_vhost_work(void);

/* hooks.c: answers for the hooks in this state, or for all. */
void hooks_check(const char *state);
void hooks_report(void);
void hooks_json(FILE *out);

/* rings.c */
typedef void (*ring_sink)(unsigned int cpu, const struct tc_record *records, size_t count);
int rings_open(void);
void rings_answer(const struct hook_line *hook, bool allowed);
void rings_start(const struct options *options);
void rings_stop(void);
void rings_close(void);
void rings_drain(const struct cpus *cpus, ring_sink sink);
bool rings_stopped(void);
#define rings_sum(field) rings_sum_at(__builtin_offsetof(struct tc_ring_page, field))
uint64_t rings_sum_at(size_t offset);

/* status.c: the status file, as it was at the last status_read(). */
void status_read(void);
uint64_t status_number(const char *key);
bool status_ring(unsigned int index, unsigned int *cpu, uint64_t *size);
bool status_hook(unsigned int index, struct hook_line *hook);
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
void capture_records(unsigned int cpu, uint64_t tsc, const struct tc_record *records, size_t count);
void capture_status(void);
void capture_end_part(const char *reason);
bool capture_wants_rotation(void);
const char *capture_path(void);
const char *capture_error(void);
uint64_t capture_written(void);

/* drain.c. The file that drain_start() returns is an eventfd, which says that the queue needs attention. */
int drain_start(int rings, uint64_t flush_ns);
void drain_notify(void);
/* Asks for a round that begins after now. */
void drain_ask(bool last);
bool drain_answered(void);

/* queue.c */
void queue_prepare(const struct options *options);
void queue_add(unsigned int cpu, const struct tc_record *records, size_t count);
uint64_t queue_write(void);
/* For a flight recorder. Nothing is dropped from a trigger or queue_keep() on, until queue_release(). */
bool queue_triggered(void);
void queue_keep(void);
void queue_release(uint64_t triggers);
void queue_trim(uint64_t keep_ns);
uint64_t queue_evicted(void);

#endif
