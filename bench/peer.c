// SPDX-License-Identifier: MIT
/*
 * Usage: peer OBJECT OUTPUT GROUP...
 *
 * Attaches the programs of these groups, goes into the background, and prints its process id.
 * Writes their records every 25 ms until SIGTERM. If it has lost any, OUTPUT is removed.
 * Records go one by one through a buffer, as a reader of libbpf's rings gets them, unless a GROUP is "direct".
 */
#include <bpf/libbpf.h>
#include <err.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "peer.h"

#define PAUSE_US 25000

static volatile sig_atomic_t stopped;

static void stop(int number)
{
	stopped = number;
}

static bool is_wanted(const char *name, char **groups)
{
	for (; *groups; groups++)
		if (!strncmp(name, *groups, strlen(*groups)))
			return true;
	return false;
}

static const struct peer_state *attach(const char *path, char **groups)
{
	struct bpf_object *object = bpf_object__open(path);
	struct bpf_program *program;
	void *state;

	if (!object)
		err(EXIT_FAILURE, "%s", path);
	bpf_object__for_each_program(program, object)
		bpf_program__set_autoload(program, is_wanted(bpf_program__name(program), groups));
	if (bpf_object__load(object))
		err(EXIT_FAILURE, "cannot load %s", path);
	bpf_object__for_each_program(program, object)
		if (is_wanted(bpf_program__name(program), groups) && !bpf_program__attach(program))
			err(EXIT_FAILURE, "cannot attach %s", bpf_program__name(program));
	state = mmap(NULL, sizeof(struct peer_state), PROT_READ, MAP_SHARED,
		     bpf_object__find_map_fd_by_name(object, ".bss"), 0);
	if (state == MAP_FAILED)
		err(EXIT_FAILURE, "cannot map the ring");
	return state;
}

/* False if the programs have overtaken us. */
static bool drain(const struct peer_state *state, int file, bool direct)
{
	static struct peer_record buffer[PEER_SLOTS];
	static __u64 tail;
	__u64 head = __atomic_load_n(&state->head, __ATOMIC_ACQUIRE);

	if (head - tail > PEER_SLOTS)
		return false;
	if (!direct) {
		size_t count = 0;

		while (tail != head)
			buffer[count++] = state->slots[tail++ % PEER_SLOTS];
		return !count || write(file, buffer, count * sizeof(*buffer)) >= 0;
	}
	while (tail != head) {
		size_t start = tail % PEER_SLOTS, count = head - tail;

		if (count > PEER_SLOTS - start)
			count = PEER_SLOTS - start;
		if (write(file, state->slots + start, count * sizeof(*state->slots)) < 0)
			return false;
		tail += count;
	}
	return true;
}

int main(int argc, char **argv)
{
	const struct peer_state *state;
	bool whole = true;
	pid_t child;
	int file;

	if (argc < 4)
		errx(EXIT_FAILURE, "usage: peer OBJECT OUTPUT GROUP...");
	state = attach(argv[1], argv + 3);
	file = creat(argv[2], 0600);
	signal(SIGTERM, stop);
	if (file < 0 || (child = fork()) < 0)
		err(EXIT_FAILURE, "%s", argv[2]);
	if (child)
		return printf("%d\n", child) < 0;
	setsid();
	for (bool last = false; whole && !last;) {
		last = stopped;
		usleep(PAUSE_US);
		whole = drain(state, file, is_wanted("direct", argv + 3));
	}
	return whole ? EXIT_SUCCESS : unlink(argv[2]);
}
