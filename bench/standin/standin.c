// SPDX-License-Identifier: MIT
/*
 * The recorder without its modules: all of recorder/, on rings that a child process fills.
 *
 *   standin recorder|one-core|plain CPUS BUSY [RECORDER'S OPTION...]
 *
 * `one-core` keeps all the recorder's threads on one CPU. So does `plain`, which
 * only copies the records and writes them, for comparison.
 * The first BUSY rings take the records in turn, and the others get a trickle.
 * STANDIN_NODES in the environment is a pattern of files, each a NUMA node's CPU list.
 *
 * Each line of standard input is an order, COUNT RATE: so many records, at so many
 * a second. At a rate of 0 they are made as fast as there is room, and none is lost.
 * A line of JSON answers each order. When the input ends the recorder gets SIGTERM,
 * and a last line gives its figures.
 */
#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "kernel.h"
#include "rings.h"
#include "util.h"

#define BATCH	256U
#define NAP_US	50

/* The Makefile renames the recorder's main(). */
int recorder_main(int argc, char **argv);
void __real_rings_close(void);

static unsigned int cpus, busy;
static int filler;		/* a socket to the other process */
static struct {
	uint64_t ns;
	int64_t memory;
	struct rusage usage;
} start;

/* The recorder gets one CPU, and the filler the others if there are any. */
static void take_cpus(bool recorder)
{
	cpu_set_t allowed;
	int last = CPU_SETSIZE - 1;

	if (sched_getaffinity(0, sizeof(allowed), &allowed))
		err(EXIT_FAILURE, "sched_getaffinity");
	while (!CPU_ISSET(last, &allowed))
		last--;
	if (recorder) {
		CPU_ZERO(&allowed);
		CPU_SET(last, &allowed);
	} else if (CPU_COUNT(&allowed) > 1) {
		CPU_CLR(last, &allowed);
	}
	if (sched_setaffinity(0, sizeof(allowed), &allowed))
		err(EXIT_FAILURE, "sched_setaffinity");
}

/*
 * Waits for the time of the record after `made`. A filler that was kept off its CPU
 * makes a millisecond's records at once, and then catches up at twice the rate.
 */
static void keep_pace(uint64_t began, uint64_t made, uint64_t rate)
{
	static uint64_t soonest;
	uint64_t due = began + made * 1e9 / rate, now;

	while ((now = monotonic_ns()) < due || now < soonest)
		usleep(NAP_US);
	if (soonest < now - NS_PER_S / 2000)
		soonest = now - NS_PER_S / 2000;
	soonest += BATCH * NS_PER_S / rate / 2;
}

static void fill(uint64_t count, uint64_t rate)
{
	uint64_t began = monotonic_ns(), made = 0, fullest = 0;

	for (uint64_t turn = 0; made < count; turn++) {
		bool trickle = busy < cpus && turn % 2;
		unsigned int cpu = trickle ? busy + turn / 2 % (cpus - busy) : (busy < cpus ? turn / 2 : turn) % busy;
		unsigned int batch = trickle ? 1 : count - made < BATCH ? count - made : BATCH;
		uint64_t used;

		if (rate && !trickle)
			keep_pace(began, made, rate);
		while (!rate && kernel_used(cpu) + batch > RING_RECORDS)
			usleep(NAP_US);
		kernel_write(cpu, batch, monotonic_ns());
		made += batch;
		used = kernel_used(cpu);
		if (fullest < used)
			fullest = used;
	}
	printf("{\"seconds\": %f, \"fullest_ring\": %f}\n", (monotonic_ns() - began) / 1e9,
	       (double)fullest / RING_RECORDS);
	fflush(stdout);
}

static void tell(void)
{
	if (write(filler, "", 1) != 1)
		err(EXIT_FAILURE, "write");
}

static void await(void)
{
	char byte;

	if (read(filler, &byte, 1) != 1)
		errx(EXIT_FAILURE, "the other process has ended");
}

static void start_filler(bool one_core, bool plain)
{
	pid_t parent = getpid(), child;
	uint64_t count, rate;
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
		err(EXIT_FAILURE, "socketpair");
	child = fork();
	if (child < 0)
		err(EXIT_FAILURE, "fork");
	if (one_core)
		take_cpus(child);
	filler = ends[!child];
	close(ends[!!child]);
	if (child) {
		await();
		return;
	}
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	kernel_touch();
	tell();
	await();
	while (scanf("%lu %lu", &count, &rate) == 2)
		fill(count, rate);
	if (!plain)
		kill(parent, SIGTERM);
	exit(0);
}

static double cpu_seconds(const struct rusage *usage)
{
	return usage->ru_utime.tv_sec + usage->ru_stime.tv_sec +
	       (usage->ru_utime.tv_usec + usage->ru_stime.tv_usec) / 1e6;
}

/* getrusage() would give the peak from before exec() too. */
static int64_t memory_bytes(const char *key)
{
	char *status = allocated(read_file("/proc/self/status", NULL));
	int64_t kib = strtoll(strstr(status, key) + strlen(key), NULL, 10);

	free(status);
	return kib << 10;
}

static void begin(void)
{
	start.memory = memory_bytes("VmRSS:");
	start.ns = monotonic_ns();
	getrusage(RUSAGE_SELF, &start.usage);
	tell();
}

/* The capture is finished. Memory is what has been added since draining began. */
void __wrap_rings_close(void)
{
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	printf("{\"made\": %lu, \"lost\": %lu, \"seconds\": %f, \"cpu_seconds\": %f, \"page_faults\": %ld, "
	       "\"peak_bytes\": %ld, \"last_bytes\": %ld}\n",
	       rings_sum(head) + rings_sum(lost), rings_sum(lost), (monotonic_ns() - start.ns) / 1e9,
	       cpu_seconds(&usage) - cpu_seconds(&start.usage), usage.ru_minflt - start.usage.ru_minflt,
	       memory_bytes("VmHWM:") - start.memory, memory_bytes("VmRSS:") - start.memory);
	__real_rings_close();
}

static int plain_file;

static void copy_and_write(unsigned int cpu, const struct tc_record *records, size_t count)
{
	static struct tc_record copy[RING_RECORDS];
	ssize_t size = count * sizeof(*records);

	(void)cpu;
	memcpy(copy, records, size);
	if (write(plain_file, copy, size) != size)
		err(EXIT_FAILURE, "write");
}

static int record_plainly(int argc, char **argv)
{
	struct pollfd files[] = { { rings_open(), POLLIN, 0 }, { filler, POLLIN, 0 } };
	static struct options options;
	struct cpus all;

	options_parse(&options, argc, argv);
	plain_file = creat(options.output, 0644);
	if (plain_file < 0)
		err(EXIT_FAILURE, "%s", options.output);
	memset(&all, 0xff, sizeof(all));
	do {
		poll(files, 2, -1);
		rings_drain(&all, copy_and_write);
	} while (!files[1].revents);
	rings_close();
	return 0;
}

int main(int argc, char **argv)
{
	bool plain;

	if (argc > 3) {
		cpus = atoi(argv[2]);
		busy = atoi(argv[3]);
	}
	if (!busy || busy > cpus || cpus > TC_MAX_CPUS)
		errx(EXIT_USAGE, "usage: standin recorder|one-core|plain CPUS BUSY [OPTION...]");
	plain = !strcmp(argv[1], "plain");
	kernel_load(cpus, begin);
	start_filler(strcmp(argv[1], "recorder"), plain);
	return (plain ? record_plainly : recorder_main)(argc - 3, argv + 3);
}
