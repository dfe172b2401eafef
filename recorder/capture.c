// SPDX-License-Identifier: MIT
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>
#include <x86intrin.h>

#include "block.h"
#include "capture.h"
#include "evidence.h"
#include "histograms.h"
#include "hooks.h"
#include "json.h"
#include "network.h"
#include "node.h"
#include "points.h"
#include "queue.h"
#include "rings.h"
#include "stamping.h"
#include "status.h"
#include "types.h"
#include "util.h"
#include "vms.h"

#define PIPE_BYTES	(1 << 20)

static const struct options *options;
static char *path, *error;
static int file = -1;
static bool created;		/* by us, and still empty */
static unsigned int part;
static uint64_t recording[2], part_bytes, written;

const char *capture_path(void)
{
	return path;
}

const char *capture_error(void)
{
	return error;
}

uint64_t capture_written(void)
{
	return written;
}

bool capture_wants_rotation(void)
{
	return options->rotate_bytes && part_bytes >= options->rotate_bytes;
}

static void fail(void)
{
	if (!error)
		error = text("%s: %s", path, errno == EEXIST ? "it exists; give another name, or --force" :
			     errno == ENOSPC ? "the disk is full; what was written so far can be read" :
			     strerror(errno));
}

/* Returns the number of pieces that were not written whole. */
static int put(struct iovec *pieces, int count)
{
	while (count && !error) {
		ssize_t done = writev(file, pieces, count);

		if (done < 0) {
			if (errno != EINTR)
				fail();
			continue;
		}
		part_bytes += done;
		for (; count && (size_t)done >= pieces->iov_len; count--)
			done -= pieces++->iov_len;
		if (count) {
			pieces->iov_base = (char *)pieces->iov_base + done;
			pieces->iov_len -= done;
		}
	}
	return count;
}

static void put_block(enum block_type type, const void *payload, size_t length)
{
	static char zeros[BLOCK_ALIGN];
	struct block_head head = { BLOCK_MAGIC, type, 0, length, 0, __rdtsc(), 0 };
	struct iovec pieces[] = {
		{ &head, sizeof(head) }, { (void *)payload, length }, { zeros, -length % BLOCK_ALIGN },
	};

	block_seal(&head, payload);
	put(pieces, 3);
}

static void put_json(enum block_type type, void (*members)(FILE *, const void *), const void *context)
{
	char *json;
	size_t length;
	FILE *out = allocated(open_memstream(&json, &length));

	fputc('{', out);
	members(out, context);
	fputc('}', out);
	fclose(out);
	put_block(type, json, length);
	free(json);
}

/* A pipe holds 64 KiB at first, so one block would take many turns with its reader. Failure costs only those. */
static void widen_pipe(void)
{
	int size = fcntl(file, F_GETPIPE_SZ);

	if (size > 0 && size < PIPE_BYTES)
		fcntl(file, F_SETPIPE_SZ, PIPE_BYTES);
}

/* x.tcap, then x.1.tcap. */
static void open_part(void)
{
	const char *name = options->output, *dot = strrchr(name, '.');
	struct stat existing;
	bool special;

	if (!dot || strchr(dot, '/'))
		dot = name + strlen(name);
	free(path);
	path = part ? text("%.*s.%u%s", (int)(dot - name), name, part, dot) : text("%s", name);
	part_bytes = 0;
	if (!strcmp(name, "-")) {
		file = STDOUT_FILENO;
		if (isatty(file))
			error = text("-o -: a capture is binary, and standard output is a terminal; redirect it");
		return;
	}
	created = stat(path, &existing);
	special = !created && !S_ISREG(existing.st_mode);
	/* An old file is cut only when there is something to put in its place. */
	file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | (options->force || special ? 0 : O_EXCL), 0644);
	if (file < 0) {
		created = false;
		fail();
	}
}

/* A recorder that fails before it has written anything leaves no file. */
static void discard_if_empty(void)
{
	if (created)
		unlink(path);
}

/* Before tracing is turned on, so that a bad name costs nothing. */
void capture_prepare(const struct options *given)
{
	options = given;
	if (getrandom(recording, sizeof(recording), GRND_NONBLOCK) < 0)
		recording[0] = __rdtsc();
	atexit(discard_if_empty);
	open_part();
	if (error)
		die(EXIT_FAILURE, "%s", error);
	widen_pipe();
}

/* A reader of format 1 would take the slow legs for all of the traffic. */
static uint32_t format(void)
{
	return options->config.slow_ns ? 2 : 1;
}

static void header_members(FILE *out, const void *unused)
{
	(void)unused;
	fprintf(out, "\"format\": %d, \"recording\": \"%016lx%016lx\", \"part\": %u, ", format(), recording[0],
		recording[1], part);
	json_field(out, "version", TC_VERSION);
	json_field(out, "node", options->node);
	node_json_identity(out);
	json_field(out, "filter", options->filter);
	json_field(out, "profile", options->profile);
	json_field(out, "carry", options->carry);
	if (options->config.groups & TC_GROUP_STACKS)
		fprintf(out, "\"late_ns\": %llu, ", options->config.late_ns);
	if (options->sched_cpus)
		json_field(out, "sched_cpus", options->sched_cpus);
	if (options->config.trigger_ns)
		fprintf(out, "\"trigger_ns\": %lu, ", (uint64_t)options->config.trigger_ns);
	if (options->config.slow_ns)
		fprintf(out, "\"slow_ns\": %llu, ", options->config.slow_ns);
	hooks_json(out);
	types_json_drop_reasons(out);
	status_json_points(out);
	status_json_devices(out);
	stamping_json(out);
	node_json_clock(out);
	vms_json(out);
	fprintf(out, "\"keys\": %d, \"sample\": %u, \"path_mtu\": %u, \"flight_recorder\": %s", TC_KEYS,
		options->config.sample, options->config.path_mtu, options->window_ns ? "true" : "false");
}

void capture_begin_part(void)
{
	struct { char magic[8]; uint32_t format, zeros[5]; } start = { { CAPTURE_MAGIC }, format(), {} };
	struct stat opened;

	if (file < 0)
		open_part();
	created = false;
	if (!error && file != STDOUT_FILENO && !fstat(file, &opened) && S_ISREG(opened.st_mode) &&
	    ftruncate(file, 0))
		fail();
	put(&(struct iovec){ &start, sizeof(start) }, 1);
	put_json(BLOCK_HEADER, header_members, NULL);
}

static void put_records(const struct block *first)
{
	struct iovec pieces[2 * QUEUE_BATCH];
	int count = 0;

	for (const struct block *block = first; block; block = block->next) {
		pieces[count++] = (struct iovec){ (void *)&block->head, sizeof(block->head) };
		pieces[count++] = (struct iovec){ (void *)block->records, block->head.length };
	}
	count -= put(pieces, count);
	for (; count >= 2; count -= 2, first = first->next)
		written += first->head.length / sizeof(*first->records);
}

uint64_t capture_write_queue(void)
{
	return queue_take(put_records);
}

static void status_members(FILE *out, const void *reason)
{
	bool new_device = options->config.slow_ns && histograms_json(out);
	uint64_t lost = rings_sum_drained(lost);
	struct tc_ring_page total = rings_total();

	status_json_counts(out, &total);
	node_json_clock(out);
	if (node_ftrace_was_off())
		fputs("\"ftrace_off\": true, ", out);
	if (options->config.slow_ns)
		fprintf(out, "\"evidence_cut\": %lu, ", evidence_cut());
	if (new_device) {
		status_read();
		status_json_devices(out);
	}
	if (new_device || reason)
		vms_json(out);
	if (reason) {
		json_field(out, "reason", reason);
		network_json(out);
	}
	/* Modules that came later may have added to these. */
	if (reason && rings_sum(unchecked)) {
		hooks_json(out);
		types_json_drop_reasons(out);
	}
	fprintf(out, "\"final\": %s, \"records\": {\"made\": %lu, \"lost\": %lu, \"written\": %lu, \"evicted\": %lu}",
		reason ? "true" : "false", rings_sum_drained(head) + lost, lost, written, queue_evicted());
}

void capture_status(void)
{
	put_json(BLOCK_STATUS, status_members, NULL);
}

void capture_end_part(const char *reason)
{
	put_json(BLOCK_STATUS, status_members, reason);
	if (file >= 0 && close(file))
		fail();
	file = -1;
	part++;
}
