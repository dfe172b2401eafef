// SPDX-License-Identifier: MIT
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "rings.h"
#include "util.h"

#define PROC_RINGS	"/proc/timecapsule/rings"
#define PAGE		4096
#define BLOCK_RECORDS_MAX 32768

static struct ring *rings;
/* The same, unless the recording is always on. */
static struct ring *drained;
static unsigned int ring_count;
static int file;

static void map(struct ring *ring, uint64_t offset)
{
	ring->page = mmap(NULL, PAGE + ring->size * sizeof(struct tc_record), PROT_READ | PROT_WRITE,
			  MAP_SHARED, file, ring->cpu * TC_RING_STRIDE + offset);
	if (ring->page == MAP_FAILED)
		die(EXIT_FAILURE, PROC_RINGS ": cannot map CPU %u's ring: %s", ring->cpu, strerror(errno));
	ring->records = (const struct tc_record *)((char *)ring->page + PAGE);
}

static void map_slow_rings(void)
{
	drained = allocated(calloc(ring_count, sizeof(*drained)));
	for (unsigned int i = 0; i < ring_count; i++) {
		drained[i] = (struct ring){ .cpu = rings[i].cpu, .size = TC_SLOW_RECORDS };
		map(&drained[i], TC_SLOW_RING);
	}
}

int rings_open(void)
{
	struct hook_line hook;
	struct ring ring;

	file = open(PROC_RINGS, O_RDWR | O_CLOEXEC);
	if (file < 0)
		die(EXIT_FAILURE, PROC_RINGS ": %s",
		    errno == ENOENT ? "the modules are not loaded; run `timecapsule load`" :
		    errno == EBUSY ? "another recorder is running on this node; stop it first" :
		    errno == EACCES || errno == EPERM ? "only root may record; use sudo" :
		    errno == ENOMEM ? "no memory for the rings; load the core with a smaller ring_kib" : strerror(errno));
	status_read();
	if (status_number("abi") != TC_ABI || !status_hook(0, &hook))
		die(EXIT_FAILURE, "the loaded modules are of another release; run `timecapsule unload`, then `load`");
	while (status_ring(ring_count, &ring.cpu, &ring.size)) {
		map(&ring, 0);
		rings = allocated(reallocarray(rings, ring_count + 1, sizeof(ring)));
		rings[ring_count++] = ring;
	}
	drained = rings;
	return file;
}

unsigned int rings_count(void)
{
	return ring_count;
}

const struct ring *rings_at(unsigned int index)
{
	return &rings[index];
}

void rings_answer(const struct hook_line *hook, bool allowed)
{
	struct tc_check check = { .allowed = allowed };

	snprintf(check.name, sizeof(check.name), "%s", hook->name);
	snprintf(check.takes, sizeof(check.takes), "%s", hook->takes);
	snprintf(check.module, sizeof(check.module), "%s", hook->module);
	if (ioctl(file, TC_IOC_CHECK, &check))
		die(EXIT_FAILURE, "the kernel refused the check of %s: %s", hook->name, strerror(errno));
}

void rings_start(const struct options *options)
{
	if (!ioctl(file, TC_IOC_START, &options->config)) {
		status_read();
		if (options->config.slow_ns)
			map_slow_rings();
		return;
	}
	if (errno == EINVAL && options->config.slow_ns)
		die(EXIT_FAILURE, "--always-on: the loaded modules are too old; run `timecapsule unload`, then `load`");
	switch (errno) {
	case EMEDIUMTYPE:
		die(EXIT_USAGE, "--arm: a device is no Ethernet NIC, tap or vif; arm the members of a bridge or "
		    "bond, and load the KVM or Xen module for a tap or vif");
	case ENODEV:
		die(EXIT_FAILURE, "a device of --arm or --hardware-stamps has just gone; try again");
	case ESRCH:
		die(EXIT_USAGE, "--pid %u: no such process", options->config.pid);
	case ENOENT:
		die(EXIT_FAILURE, "this kernel lacks the network tracepoints; see `timecapsule doctor`");
	default:
		die(EXIT_FAILURE, "the kernel refused to start recording: %s", strerror(errno));
	}
}

void rings_tend(void)
{
	ioctl(file, TC_IOC_TEND);
}

void rings_note_clock(const struct tc_nic_clock *reading)
{
	ioctl(file, TC_IOC_CLOCK, reading);
}

size_t rings_take(struct tc_row *rows)
{
	int count = ioctl(file, TC_IOC_TAKE, &(struct tc_take){ (uintptr_t)rows });

	if (count < 0)
		die(EXIT_FAILURE, "the kernel refused to give its histograms: %s", strerror(errno));
	return count;
}

void rings_stop(void)
{
	ioctl(file, TC_IOC_STOP);
}

bool rings_stopped(void)
{
	return __atomic_load_n(&rings[0].page->stopped, __ATOMIC_ACQUIRE);
}

void rings_drain(const struct cpus *cpus, ring_sink sink)
{
	for (const struct ring *ring = drained; ring < drained + ring_count; ring++) {
		uint64_t head, tail;

		if (!(cpus->words[ring->cpu % TC_MAX_CPUS / 64] >> ring->cpu % 64 & 1))
			continue;
		head = __atomic_load_n(&ring->page->head, __ATOMIC_ACQUIRE);
		tail = ring->page->tail;
		while (tail != head) {
			uint64_t start = tail % ring->size, count = head - tail;

			if (count > ring->size - start)
				count = ring->size - start;
			if (count > BLOCK_RECORDS_MAX)
				count = BLOCK_RECORDS_MAX;
			sink(ring->cpu, ring->records + start, count);
			tail += count;
			__atomic_store_n(&ring->page->tail, tail, __ATOMIC_RELEASE);
		}
	}
}

uint64_t rings_sum_at(bool of_drained, size_t offset)
{
	uint64_t sum = 0;

	for (unsigned int i = 0; i < ring_count; i++)
		sum += __atomic_load_n((uint64_t *)((char *)(of_drained ? drained : rings)[i].page + offset), __ATOMIC_RELAXED);
	return sum;
}

struct tc_ring_page rings_total(void)
{
	struct tc_ring_page total = {};

	for (size_t i = 0; i < sizeof(total.counters) / sizeof(*total.counters); i++)
		total.counters[i] = rings_sum(counters[i]);
	for (size_t i = 0; i < sizeof(total.hits) / sizeof(*total.hits); i++)
		total.hits[i] = rings_sum(hits[i]);
	return total;
}

/* A mapping holds the file open, and with it the module and the right to record. */
void rings_close(void)
{
	for (unsigned int i = 0; i < ring_count; i++) {
		munmap(rings[i].page, PAGE + rings[i].size * sizeof(struct tc_record));
		if (drained != rings)
			munmap(drained[i].page, PAGE + drained[i].size * sizeof(struct tc_record));
	}
	ring_count = 0;
	close(file);
}
