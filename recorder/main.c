// SPDX-License-Identifier: MIT
/* Turns tracing on, writes what is drained until something says stop, and turns it off. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "capture.h"
#include "drain.h"
#include "filter.h"
#include "histograms.h"
#include "hooks.h"
#include "network.h"
#include "node.h"
#include "options.h"
#include "points.h"
#include "queue.h"
#include "rings.h"
#include "stamping.h"
#include "status.h"
#include "types.h"
#include "util.h"

/* Time for the packets that are on their way to finish. */
#define SETTLE_NS		NS_PER_S
#define COMMAND_SETTLE_NS	(NS_PER_S / 5)
#define STATUS_NS		(2 * NS_PER_S)
#define NEVER			UINT64_MAX

static struct options options;

static struct {
	uint64_t stop_at, save_at, status_at, histograms_at;
	uint64_t triggers, unreported, unchecked;
	const char *reason;
	pid_t command;
	int command_status;
	bool saving, closing, saved;	/* a window: is being written, has its last round to come, has been */
} run = { .stop_at = NEVER, .save_at = NEVER, .histograms_at = NEVER };

static uint64_t earlier(uint64_t a, uint64_t b)
{
	return a < b ? a : b;
}

static void stop_in(uint64_t delay_ns, const char *reason)
{
	uint64_t at = monotonic_ns() + delay_ns;

	if (at < run.stop_at) {
		run.stop_at = at;
		run.reason = reason;
	}
}

/* The window is written at once, and then whatever comes until its part ends. So none of that can push it out. */
static void begin_window(void)
{
	if (!options.window_ns || run.saving)
		return;
	queue_keep();
	capture_begin_part();
	run.saving = true;
	run.save_at = monotonic_ns() + SETTLE_NS;
}

/* What is saved is forgotten, so no record is in two parts. */
static void end_window(const char *reason)
{
	capture_write_queue();
	capture_end_part(reason);
	queue_release(run.triggers);
	run.saving = run.closing = false;
	run.saved = true;
	if (!capture_error())
		say("saved %s", capture_path());
}

static int watch_signals(void)
{
	static const int numbers[] = { SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGCHLD, SIGPIPE, SIGXFSZ };
	sigset_t set;
	int file;

	sigemptyset(&set);
	for (size_t i = 0; i < sizeof(numbers) / sizeof(*numbers); i++)
		sigaddset(&set, numbers[i]);
	sigprocmask(SIG_BLOCK, &set, NULL);
	signal(SIGCHLD, SIG_DFL);
	file = signalfd(-1, &set, SFD_NONBLOCK | SFD_CLOEXEC);
	if (file < 0)
		die(EXIT_FAILURE, "signalfd: %s", strerror(errno));
	return file;
}

static void reap_command(void)
{
	int status;

	if (!run.command || waitpid(run.command, &status, WNOHANG) != run.command)
		return;
	run.command = 0;
	run.command_status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
	stop_in(COMMAND_SETTLE_NS, "command ended");
}

static void take_signals(int file)
{
	struct signalfd_siginfo info;

	while (read(file, &info, sizeof(info)) == sizeof(info)) {
		int number = info.ssi_signo;

		if (number == SIGUSR1)
			begin_window();
		else if (number == SIGCHLD)
			reap_command();
		else if (number == SIGINT || number == SIGTERM || (number == SIGHUP && !options.pidfile))
			stop_in(0, "stopped");
	}
}

static void start_command(void)
{
	posix_spawn_file_actions_t actions;
	posix_spawnattr_t attributes;
	sigset_t none;
	int err;

	sigemptyset(&none);
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setsigmask(&attributes, &none);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
	posix_spawn_file_actions_init(&actions);
	if (!strcmp(options.output, "-"))
		posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
	err = posix_spawnp(&run.command, options.command[0], &actions, &attributes, options.command, environ);
	if (err) {
		say("timecapsule-recorder: %s: %s", options.command[0], strerror(err));
		run.command = 0;
		run.command_status = 127;
		stop_in(0, "command failed");
	}
}

/* The parent returns only once the child is recording, and the child's id is in the file. */
static void go_to_background(FILE *pidfile)
{
	pid_t child = fork();
	int null;

	if (child < 0)
		die(EXIT_FAILURE, "--daemon: %s", strerror(errno));
	if (child) {
		if (fprintf(pidfile, "%d\n", child) > 0 && !fclose(pidfile))
			_exit(0);
		kill(child, SIGTERM);
		say("timecapsule-recorder: %s: %s", options.pidfile, strerror(errno));
		_exit(EXIT_FAILURE);
	}
	fclose(pidfile);
	setsid();
	null = open("/dev/null", O_RDWR);
	dup2(null, STDIN_FILENO);
	dup2(null, STDOUT_FILENO);
	/* A pipe or a terminal would keep an SSH session open. A log file stays. */
	if (lseek(STDERR_FILENO, 0, SEEK_CUR) < 0 || isatty(STDERR_FILENO))
		dup2(null, STDERR_FILENO);
	close(null);
}

static void answer_trigger(void)
{
	if (!run.saving && queue_triggered()) {
		say("trigger");
		begin_window();
	}
}

static void serve_window(uint64_t now)
{
	answer_trigger();
	if (!run.saving) {
		/* Names come once a second, so the second before the window names its start. */
		queue_trim(options.window_ns + NS_PER_S);
	} else if (run.closing && drain_answered()) {
		end_window("trigger");
	} else {
		capture_write_queue();
	}
	if (now >= run.save_at) {
		run.triggers = rings_sum(counters[TC_COUNTER_triggers]);
		run.save_at = NEVER;
		run.closing = true;
		drain_ask(false);
	}
}

static void serve_file(uint64_t now)
{
	run.unreported += capture_write_queue();
	if (capture_wants_rotation()) {
		capture_end_part("rotated");
		capture_begin_part();
	} else if (now >= run.histograms_at) {
		capture_status();
		run.histograms_at = now + options.histograms_ns - (now - run.histograms_at) % options.histograms_ns;
	} else if (!options.config.slow_ns && run.unreported && now >= run.status_at) {
		capture_status();
		run.unreported = 0;
		run.status_at = now + STATUS_NS;
	}
}

static void check_new_hooks(void)
{
	if (rings_sum(unchecked) == run.unchecked)
		return;
	run.unchecked = rings_sum(unchecked);
	status_read();
	hooks_check("unchecked");
	status_read();
	hooks_report();
}

static void await_news(int news, int signals, uint64_t until)
{
	struct pollfd files[] = { { news, POLLIN, 0 }, { signals, POLLIN, 0 } };
	uint64_t now = monotonic_ns(), unused;

	poll(files, 2, until > now ? earlier(until - now, NS_PER_S) / 1000000 + 1 : 0);
	if (files[0].revents)
		eventfd_read(news, &unused);
	if (files[1].revents)
		take_signals(signals);
}

static void record(int news, int signals)
{
	while (monotonic_ns() < run.stop_at) {
		uint64_t next = earlier(earlier(run.stop_at, run.save_at), run.histograms_at);

		await_news(news, signals, earlier(next, stamping_tend(false)));
		rings_tend();
		if (options.config.slow_ns)
			histograms_tend();
		(options.window_ns ? serve_window : serve_file)(monotonic_ns());
		check_new_hooks();
		node_ftrace_was_off();
		if (capture_error())
			stop_in(0, "write failed");
		else if (rings_stopped())
			stop_in(0, "modules changed");
		else if (options.config.count &&
			 rings_sum(counters[TC_COUNTER_legs]) + rings_sum(counters[TC_COUNTER_table_full]) >=
			 options.config.count)
			stop_in(SETTLE_NS, "count reached");
	}
}

static void finish(int news)
{
	uint64_t lost;
	bool drained;

	stamping_tend(true);
	rings_stop();
	stamping_stop();
	status_read();
	if (options.window_ns)
		answer_trigger();
	if (!run.saved)
		begin_window();
	drain_ask(true);
	do {
		await_news(news, -1, NEVER);
		drained = drain_answered();
		if (!options.window_ns || run.saving)
			capture_write_queue();
	} while (!drained);
	if (!options.window_ns)
		capture_end_part(run.reason);
	else if (run.saving)
		end_window(run.reason);
	lost = rings_sum_drained(lost);
	say("%s: %lu packets, %lu records written, %lu lost%s", run.reason, rings_sum(counters[TC_COUNTER_legs]),
	    capture_written(), lost, lost ? "; use --sample, --no-sched or a larger ring_kib" : "");
}

static int list_points(void)
{
	options.config.groups |= TC_GROUP_DEFAULT | TC_GROUP_FINE | TC_GROUP_SCHED | TC_GROUP_STACKS | TC_GROUP_HARDWARE;
	/* Attaching is the only test of a point. This filter matches nothing. */
	options.config.carry = TC_ROOM_NONE;
	filter_compile("len = 0", &options.config);
	rings_start(&options);
	hooks_report();
	status_list_points();
	return 0;
}

int main(int argc, char **argv)
{
	FILE *pidfile = NULL;
	int rings, signals, news;

	options_parse(&options, argc, argv);
	stamping_prepare(&options);
	rings = rings_open();
	hooks_check(NULL);
	options.config.vhost_work = types_vhost_work();
	if (options.list_points)
		return list_points();
	signals = watch_signals();
	capture_prepare(&options);
	queue_prepare(&options);
	network_start();
	stamping_start(&options);
	rings_start(&options);
	stamping_tend(false);
	hooks_report();
	if (options.pidfile && !(pidfile = fopen(options.pidfile, "we")))
		die(EXIT_FAILURE, "%s: %s", options.pidfile, strerror(errno));
	if (!options.window_ns)
		capture_begin_part();
	status_report_missing();
	node_ftrace_was_off();
	say("recording");
	if (pidfile)
		go_to_background(pidfile);
	news = queue_open_news();
	drain_start(rings, &options);
	if (options.config.slow_ns)
		run.histograms_at = options.window_ns ? NEVER : monotonic_ns() + options.histograms_ns;
	if (options.duration_ns)
		stop_in(options.duration_ns, "duration reached");
	if (options.command)
		start_command();

	record(news, signals);
	finish(news);

	rings_close();
	if (pidfile)
		unlink(options.pidfile);
	if (run.command) {
		/* Signals work as usual again, in case the command ignores ours. */
		sigset_t none;

		sigemptyset(&none);
		kill(run.command, SIGTERM);
		sigprocmask(SIG_SETMASK, &none, NULL);
		waitpid(run.command, NULL, 0);
	}
	if (capture_error())
		die(EXIT_FAILURE, "%s", capture_error());
	return run.command_status;
}
