// SPDX-License-Identifier: MIT
/*
 * The threads that empty the rings into the queue: one for each NUMA node, which
 * runs there. The first waits for the kernel, and then all make a round together.
 */
#include <errno.h>
#include <glob.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "cpus.h"
#include "drain.h"
#include "evidence.h"
#include "queue.h"
#include "rings.h"
#include "util.h"

struct drainer {
	pthread_t thread;
	struct cpus cpus;
};

static struct drainer *drainers;
static size_t drainer_count;
static pthread_barrier_t barrier;
static int rings, wake_up, flush_ms;
static bool always_on;
static _Atomic uint64_t asked, answered;

/* Within the CPUs that we were given, so that taskset and isolcpus still hold. */
static void move_to(const struct cpus *cpus)
{
	struct cpus allowed = {};

	pthread_setname_np(pthread_self(), "tc-drain");
	sched_getaffinity(0, sizeof(allowed), (cpu_set_t *)&allowed);
	for (size_t i = 0; i < sizeof(allowed.words) / sizeof(*allowed.words); i++)
		allowed.words[i] &= cpus->words[i];
	/* With none left this fails, and the thread runs where it may. */
	sched_setaffinity(0, sizeof(allowed), (cpu_set_t *)&allowed);
}

/* A barrier costs a system call even if no one else is there. */
static void meet(void)
{
	if (drainer_count > 1)
		pthread_barrier_wait(&barrier);
}

static void make_round(const struct drainer *drainer)
{
	meet();
	rings_drain(&drainer->cpus, always_on ? evidence_sift : queue_add);
	meet();
}

static void *follow(void *drainer)
{
	move_to(&((struct drainer *)drainer)->cpus);
	for (;;)
		make_round(drainer);
	return NULL;
}

static void *lead(void *drainer)
{
	struct pollfd files[] = { { rings, POLLIN, 0 }, { wake_up, POLLIN, 0 } };
	uint64_t told = 0;
	bool last = false;

	move_to(&((struct drainer *)drainer)->cpus);
	while (!last) {
		bool woken = poll(files, 2, flush_ms), news;
		uint64_t ticket, drained, unused;

		if (files[1].revents)
			eventfd_read(wake_up, &unused);
		ticket = asked;
		last = ticket == UINT64_MAX;
		make_round(drainer);
		evidence_gather();
		drained = rings_sum_drained(tail);
		news = woken || ticket != answered || drained != told || rings_stopped();
		answered = ticket;
		if (news)
			queue_notify();
		told = drained;
	}
	return NULL;
}

/* The first drainer also has every CPU that no node lists, such as one that is offline. */
static void find_nodes(void)
{
	glob_t lists = {};

	/* Slow legs are few, and their evidence is on every CPU. */
	if (!always_on)
		glob("/sys/devices/system/node/node*/cpulist", 0, NULL, &lists);
	drainers = allocated(calloc(lists.gl_pathc + 1, sizeof(*drainers)));
	memset(&drainers[0].cpus, 0xff, sizeof(drainers[0].cpus));
	drainer_count = 1;
	for (size_t node = 1; node < lists.gl_pathc; node++) {
		char *list = read_line(lists.gl_pathv[node]);
		struct cpus *cpus = &drainers[drainer_count].cpus;

		if (list && cpus_parse(list, cpus)) {
			for (size_t i = 0; i < sizeof(cpus->words) / sizeof(*cpus->words); i++)
				drainers[0].cpus.words[i] &= ~cpus->words[i];
			drainer_count++;
		}
		free(list);
	}
	globfree(&lists);
}

void drain_start(int file, const struct options *options)
{
	rings = file;
	flush_ms = options->flush_ns / 1000000;
	always_on = options->config.slow_ns;
	if (always_on)
		evidence_start();
	wake_up = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (wake_up < 0)
		die(EXIT_FAILURE, "eventfd: %s", strerror(errno));
	find_nodes();
	pthread_barrier_init(&barrier, NULL, drainer_count);
	for (size_t i = 0; i < drainer_count; i++) {
		int err = pthread_create(&drainers[i].thread, NULL, i ? follow : lead, &drainers[i]);

		if (err)
			die(EXIT_FAILURE, "cannot start a thread: %s", strerror(err));
	}
}

void drain_ask(bool last)
{
	asked = last ? UINT64_MAX : asked + 1;
	eventfd_write(wake_up, 1);
}

bool drain_answered(void)
{
	return answered == asked;
}
