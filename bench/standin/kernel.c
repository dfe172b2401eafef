// SPDX-License-Identifier: MIT
/*
 * Follows kmod/ring.c and kmod/ring.h. One thread writes for all the CPUs.
 * The linker sends the recorder's calls of each f() to __wrap_f(), and __real_f() is the original.
 */
#include <err.h>
#include <fcntl.h>
#include <glob.h>
#include <poll.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include "kernel.h"
#include "made.h"
#include "util.h"

#define RING_PAGE	4096
#define RING_BYTES	(RING_PAGE + RING_RECORDS * sizeof(struct tc_record))

int __real_glob(const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *found);
int __real_open(const char *path, int flags, ...);
int __real_ioctl(int file, unsigned long request, ...);
void *__real_mmap(void *at, size_t size, int protection, int flags, int file, off_t offset);
int __real_poll(struct pollfd *files, nfds_t count, int timeout);
char *__real_read_file(const char *path, size_t *size);

struct ring {
	struct tc_ring_page *page;
	struct tc_record *records;
	uint64_t granted;
};

static struct ring *rings;
static unsigned int ring_count;
static int readers;
static void (*started)(void);

void kernel_load(unsigned int cpus, void (*on_start)(void))
{
	started = on_start;
	rings = allocated(calloc(cpus, sizeof(*rings)));
	for (; ring_count < cpus; ring_count++) {
		void *start = __real_mmap(NULL, RING_BYTES, PROT_READ | PROT_WRITE,
					  MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);

		if (start == MAP_FAILED)
			err(EXIT_FAILURE, "mmap");
		rings[ring_count] = (struct ring){ .page = start, .records = start + RING_PAGE };
		rings[ring_count].page->size = RING_RECORDS;
	}
	readers = eventfd(0, EFD_NONBLOCK);
	if (readers < 0)
		err(EXIT_FAILURE, "eventfd");
}

void kernel_touch(void)
{
	for (unsigned int cpu = 0; cpu < ring_count; cpu++)
		for (size_t i = 0; i < RING_RECORDS; i++)
			rings[cpu].records[i] = (struct tc_record){};
}

uint64_t kernel_used(unsigned int cpu)
{
	const struct tc_ring_page *page = rings[cpu].page;
	uint64_t tail = __atomic_load_n(&page->tail, __ATOMIC_ACQUIRE);

	return __atomic_load_n(&page->head, __ATOMIC_RELAXED) - tail;
}

/* As tc_ring_make_room(). */
static bool make_room(struct ring *ring)
{
	uint64_t used = ring->granted - __atomic_load_n(&ring->page->tail, __ATOMIC_ACQUIRE);
	uint64_t at = ring->granted % RING_RECORDS, room = RING_RECORDS - (used > at ? used : at);

	if (used >= RING_RECORDS) {
		ring->page->lost++;
		return false;
	}
	if (used >= RING_RECORDS / 4)
		eventfd_write(readers, 1);
	ring->granted += room < RING_RECORDS / 8 ? room : RING_RECORDS / 8;
	return true;
}

void kernel_write(unsigned int cpu, unsigned int count, uint64_t ns)
{
	struct ring *ring = &rings[cpu];
	struct tc_ring_page *page = ring->page;

	while (count--) {
		uint64_t head = page->head;

		if (head == ring->granted && !make_room(ring))
			continue;
		ring->records[head % RING_RECORDS] = made_record(cpu, head + page->lost, ns);
		__atomic_store_n(&page->head, head + 1, __ATOMIC_RELEASE);
	}
}

/* As tc_ring_poll(). */
static bool readable(void)
{
	eventfd_t unused;

	eventfd_read(readers, &unused);
	for (unsigned int cpu = 0; cpu < ring_count; cpu++)
		if (kernel_used(cpu) >= RING_RECORDS / 4)
			return true;
	return false;
}

char *__wrap_read_file(const char *path, size_t *size)
{
	char *status;
	size_t length;
	FILE *out;

	if (strcmp(path, "/proc/timecapsule/status"))
		return __real_read_file(path, size);
	out = allocated(open_memstream(&status, &length));
	fprintf(out, "abi %d\ntsc_khz 1000000\n", TC_ABI);
	fputs("point 1 made default packet node node on\nhook made function - - declared optional on\n", out);
	for (unsigned int cpu = 0; cpu < ring_count; cpu++)
		fprintf(out, "ring %u %zu\n", cpu, RING_RECORDS);
	fclose(out);
	return status;
}

int __wrap_glob(const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *found)
{
	if (!strcmp(pattern, "/sys/devices/system/node/node*/cpulist"))
		pattern = getenv("STANDIN_NODES") ?: pattern;
	return __real_glob(pattern, flags, on_error, found);
}

int __wrap_open(const char *path, int flags, ...)
{
	va_list rest;
	mode_t mode;

	va_start(rest, flags);
	mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
	va_end(rest);
	return strcmp(path, "/proc/timecapsule/rings") ? __real_open(path, flags, mode) : readers;
}

void *__wrap_mmap(void *at, size_t size, int protection, int flags, int file, off_t offset)
{
	if (file != readers)
		return __real_mmap(at, size, protection, flags, file, offset);
	return rings[offset / TC_RING_STRIDE].page;
}

int __wrap_ioctl(int file, unsigned long request, void *argument)
{
	return file == readers ? 0 : __real_ioctl(file, request, argument);
}

/* No file of user space is readable just while a ring is a quarter full, so the eventfd is only the wait queue. */
int __wrap_poll(struct pollfd *files, nfds_t count, int timeout)
{
	int ready;

	if (!count || files[0].fd != readers)
		return __real_poll(files, count, timeout);
	if (started)
		started();
	started = NULL;
	do {
		if (readable())
			eventfd_write(readers, 1);
		ready = __real_poll(files, count, timeout);
	} while (ready == 1 && files[0].revents && !readable());
	return ready;
}
