// SPDX-License-Identifier: MIT
/*
 * malloc() would tie draining to the writer: free() unmaps up to 64 MiB under the
 * arena's lock, and the next round faults it all in again. Here each thread cuts
 * its pieces from a chunk of its own, and an empty chunk is kept for a while.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "pool.h"
#include "util.h"

#define CHUNK_BYTES	(2 << 20)
#define READY_BYTES	(256 << 10)
#define SPARE_NS	(2 * NS_PER_S)

struct chunk {
	struct chunk *next;
	pthread_t maker;	/* on whose NUMA node it lies */
	uint64_t spare_since_ns;
	_Atomic size_t users;	/* its pieces, and the thread that cuts from it */
	size_t used;
} __attribute__((aligned(32)));

/* Aligned so that a vector's store never straddles two cache lines. */
struct piece {
	struct chunk *chunk;
	_Alignas(32) char bytes[];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct chunk *spares;	/* newest first */
static __thread struct chunk *current;

static void release(struct chunk *chunk)
{
	if (--chunk->users)
		return;
	pthread_mutex_lock(&lock);
	chunk->spare_since_ns = monotonic_ns();
	chunk->next = spares;
	spares = chunk;
	pthread_mutex_unlock(&lock);
}

/* Failing one of our own, another thread's, so that spares never add to the peak. */
static struct chunk *take_spare(void)
{
	struct chunk **link = &spares, *chunk;

	pthread_mutex_lock(&lock);
	while (*link && (*link)->next && !pthread_equal((*link)->maker, pthread_self()))
		link = &(*link)->next;
	chunk = *link;
	if (chunk)
		*link = chunk->next;
	pthread_mutex_unlock(&lock);
	return chunk;
}

/*
 * A quiet recording uses only the start of its first chunk, so only that is faulted in,
 * as the recording begins. Later chunks are faulted in whole, which is cheaper.
 */
static struct chunk *map_chunk(void)
{
	struct chunk *chunk = mmap(NULL, CHUNK_BYTES, PROT_READ | PROT_WRITE,
				   MAP_PRIVATE | MAP_ANONYMOUS | (current ? MAP_POPULATE : 0), -1, 0);

	if (chunk == MAP_FAILED)
		die(EXIT_FAILURE, "out of memory; use a smaller --buffer");
	if (!current)
		memset(chunk, 0, READY_BYTES);
	chunk->maker = pthread_self();
	return chunk;
}

size_t pool_cost(size_t size)
{
	return sizeof(struct piece) + size + -size % _Alignof(struct piece);
}

void *pool_get(size_t least, size_t *size)
{
	struct piece *piece;
	size_t room;

	if (!current || current->used + pool_cost(least) > CHUNK_BYTES) {
		if (current)
			release(current);
		current = take_spare() ?: map_chunk();
		current->users = 1;
	}
	if (current->users == 1)
		current->used = sizeof(*current);
	piece = (struct piece *)((char *)current + current->used);
	piece->chunk = current;
	current->users++;
	room = CHUNK_BYTES - current->used - sizeof(*piece);
	if (*size > room)
		*size = room;
	current->used += pool_cost(*size);
	return piece->bytes;
}

void pool_put(void *piece)
{
	release(((struct piece *)piece - 1)->chunk);
}

void pool_shrink(void)
{
	struct chunk **link = &spares, *old, *next;
	uint64_t now = monotonic_ns();

	pthread_mutex_lock(&lock);
	while (*link && (*link)->spare_since_ns + SPARE_NS > now)
		link = &(*link)->next;
	old = *link;
	*link = NULL;
	pthread_mutex_unlock(&lock);
	for (; old; old = next) {
		next = old->next;
		munmap(old, CHUNK_BYTES);
	}
}
