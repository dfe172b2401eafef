/* SPDX-License-Identifier: MIT */
/* Memory for the queue: for pieces that are given back in about the order that they were got. */
#ifndef POOL_H
#define POOL_H

#include <stddef.h>

/* A piece of at least `least` and at most *size bytes. Sets *size to what it has. */
void *pool_get(size_t least, size_t *size);
/* The memory that a piece of this size takes. */
size_t pool_cost(size_t size);
/* From any thread. */
void pool_put(void *piece);
/* Returns to the kernel what has long been unused. Slow, so not for a thread that drains. */
void pool_shrink(void);

#endif
