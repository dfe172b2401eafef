/* SPDX-License-Identifier: MIT */
/* The head of a capture's block, and its checksum: see docs/capture-format.md. */
#ifndef BLOCK_H
#define BLOCK_H

#include <stdint.h>

#define BLOCK_MAGIC	{ 'T', 'C', 'B', 'K' }
#define BLOCK_ALIGN	32

enum block_type { BLOCK_HEADER = 1, BLOCK_RECORDS, BLOCK_STATUS };

struct block_head {
	char magic[4];
	uint16_t type, cpu;
	uint32_t length, zero;
	uint64_t tsc, checksum;
};

/* Sets the checksum. The rest of the head must be final. */
void block_seal(struct block_head *head, const void *payload);

#endif
