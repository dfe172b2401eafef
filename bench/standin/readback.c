// SPDX-License-Identifier: MIT
/*
 * Reads a capture of standin's from standard input, and fails unless each block
 * has its checksum, and each record is as it was made and in its CPU's order.
 *
 *   readback [RECORDS]    stop reading for a second after so many records
 *
 * Prints JSON. `skipped` is the records that are missing before a CPU's last one.
 */
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

#include "made.h"
#include "util.h"

#define ALIGN		32
#define BLOCK_RECORDS	2
#define CAUGHT_UP_NS	(NS_PER_S / 10)

/* From docs/capture-format.md. */
static struct {
	char magic[4];
	uint16_t type, cpu;
	uint32_t length, zero;
	uint64_t tsc, checksum;
} head;
static struct tc_record payload[(16 << 20) / sizeof(struct tc_record)];

static uint64_t written, skipped;

static bool read_block(void)
{
	size_t got = fread(&head, 1, sizeof(head), stdin), padded = head.length + -head.length % ALIGN;

	if (!got)
		return false;
	if (got != sizeof(head) || memcmp(head.magic, "TCBK", 4) || head.cpu >= TC_MAX_CPUS ||
	    padded > sizeof(payload) || fread(payload, 1, padded, stdin) != padded)
		errx(EXIT_FAILURE, "no whole block after %lu records", written);
	if (head.checksum != XXH3_64bits_withSeed(payload, head.length, XXH3_64bits(&head, sizeof(head) - 8)))
		errx(EXIT_FAILURE, "a wrong checksum after %lu records", written);
	return true;
}

static void check_record(const struct tc_record *record)
{
	static uint64_t next[TC_MAX_CPUS];
	struct tc_record made = made_record(head.cpu, record->id, record->tsc);

	if (memcmp(record, &made, sizeof(made)))
		errx(EXIT_FAILURE, "CPU %u: record %lu is not as it was made", head.cpu, next[head.cpu]);
	if (record->id < next[head.cpu])
		errx(EXIT_FAILURE, "CPU %u: record %llu is out of order", head.cpu, record->id);
	skipped += record->id - next[head.cpu];
	next[head.cpu] = record->id + 1;
	written++;
}

int main(int argc, char **argv)
{
	uint64_t stall_at = argc > 1 ? strtoull(argv[1], NULL, 10) : UINT64_MAX, resumed = 0, caught_up = 0;
	char start[ALIGN];

	if (!fread(start, sizeof(start), 1, stdin) || memcmp(start, CAPTURE_MAGIC, strlen(CAPTURE_MAGIC)))
		errx(EXIT_FAILURE, "not a capture");
	while (read_block()) {
		size_t count = head.length / sizeof(*payload);

		if (head.type != BLOCK_RECORDS || !count)
			continue;
		for (size_t i = 0; i < count; i++)
			check_record(&payload[i]);
		if (!resumed && written >= stall_at) {
			sleep(1);
			resumed = monotonic_ns();
		} else if (resumed && !caught_up && monotonic_ns() - payload[count - 1].tsc < CAUGHT_UP_NS) {
			caught_up = monotonic_ns();
		}
	}
	printf("{\"written\": %lu, \"skipped\": %lu, \"catch_up_seconds\": %f}\n", written, skipped,
	       resumed ? ((caught_up ?: monotonic_ns()) - resumed) / 1e9 : 0);
	return 0;
}
