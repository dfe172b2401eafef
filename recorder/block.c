// SPDX-License-Identifier: MIT
/* The recorder's instructions are part of what tracing costs. Unrolled, XXH3 runs a third fewer. */
#pragma GCC optimize("unroll-loops")
#define XXH_INLINE_ALL
#include <stddef.h>
#include <xxhash.h>

#include "block.h"

void block_seal(struct block_head *head, const void *payload)
{
	head->checksum = XXH3_64bits_withSeed(payload, head->length,
					      XXH3_64bits(head, offsetof(struct block_head, checksum)));
}
