// SPDX-License-Identifier: MIT
#include <arpa/inet.h>
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <getopt.h>
#include <linux/magic.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "filter.h"
#include "options.h"
#include "points.h"
#include "probe.h"
#include "util.h"

static const char usage[] =
	"Usage: timecapsule-recorder [OPTION...] [FILTER...] [-- COMMAND...]\n"
	"Trace the packets that match FILTER (pcap syntax) through this kernel.\n\n"
	"  -o FILE                  the capture (NODE.tcap; - for standard output)\n"
	"  --force                  overwrite FILE\n"
	"  --node NAME              this node's name (the host name)\n"
	"  --sample N               trace one packet in N; give every node the same N\n"
	"  -c N                     stop after N packets\n"
	"  --duration TIME          stop after TIME, such as 500ms, 10s, 5m or 2h\n"
	"  --points PROFILE         boundary, default or fine\n"
	"  --no-sched               leave out the scheduler's events\n"
	"  --sched-cpus LIST        record the scheduler only on these CPUs, such as 0-3,8\n"
	"  --late TIME              gather stacks where something takes longer than TIME (1ms)\n"
	"  --no-stacks              leave out kernel stacks and a vCPU's exits\n"
	"  --probe FUNCTION[:ARG]   add a point at a kernel function that takes an skb\n"
	"  --hardware-stamps NIC    turn that NIC's own stamps on for the recording, and use them\n"
	"  --list-points            print the points and exit\n"
	"  --carry ROOM             auto, full, last or none: cap what capsules carry\n"
	"  --arm DEVICE[=ROOM]      let capsules leave by this tap, vif or NIC\n"
	"  --lifted-to ADDRESS      every node on the way there has always_lift=1\n"
	"  --path-mtu BYTES         the largest IP packet known to cross the path (1280)\n"
	"  --interface DEVICE, --netns PATH, --pid PID, --cgroup PATH\n"
	"                           narrow the filter\n"
	"  --always-on TIME         keep histograms, and write only the legs slower than TIME\n"
	"  --histograms TIME        write those histograms this often (1m)\n"
	"  --rotate SIZE            start a new file past SIZE, such as 100M\n"
	"  --window TIME            keep only the last TIME; save it on SIGUSR1 or a trigger\n"
	"  --trigger TIME           save the window when a packet waits longer than TIME\n"
	"  --buffer SIZE            the most memory for the window, or for what waits to be written\n"
	"  --daemon PIDFILE         go on in the background once recording\n"
	"  --flush TIME             drain the rings at least this often (250ms)\n"
	"  --version\n";

struct unit {
	const char *suffix;
	double scale;
};

static const struct unit times[] = {
	{ "ns", 1 }, { "us", 1e3 }, { "µs", 1e3 }, { "ms", 1e6 }, { "s", 1e9 }, { "m", 60e9 }, { "h", 3600e9 }, {}
};

static const struct unit sizes[] = {
	{ "", 1 }, { "K", 1 << 10 }, { "M", 1 << 20 }, { "G", 1 << 30 },
	{ "KiB", 1 << 10 }, { "MiB", 1 << 20 }, { "GiB", 1 << 30 }, {}
};

static const char *const rooms[] = { "none", "last", "full" };

static uint64_t quantity(const char *option, const char *value, const struct unit *units, double least,
			 double most, const char *wanted)
{
	char *end;
	double number = strtod(value, &end);

	for (end += *end == ' '; isdigit((unsigned char)*value) && units->suffix; units++)
		if (!strcasecmp(end, units->suffix) && number * units->scale >= least &&
		    number * units->scale <= most)
			return number * units->scale + 0.5;
	die(EXIT_USAGE, "%s %s: give %s", option, value, wanted);
}

static uint64_t whole(const char *option, const char *value, uint64_t least, uint64_t most)
{
	char *end;
	uint64_t number = strtoull(value, &end, 10);

	if (!isdigit((unsigned char)*value) || *end || number < least || number > most)
		die(EXIT_USAGE, "%s %s: give a whole number from %lu to %lu", option, value, least, most);
	return number;
}

static int room_of(const char *name)
{
	for (int room = TC_ROOM_NONE; room <= TC_ROOM_FULL; room++)
		if (!strcmp(name, rooms[room]))
			return room;
	return -1;
}

static unsigned int device_index(const char *option, const char *name)
{
	unsigned int index = if_nametoindex(name);

	if (!index)
		die(EXIT_USAGE, "%s %s: no such device here; `ip link` lists them", option, name);
	return index;
}

static void add_armed(struct tc_config *config, char *value)
{
	char *room = strrchr(value, '=');
	unsigned int i = 0;

	while (i < TC_MAX_ARMED && config->armed[i].ifindex)
		i++;
	if (i == TC_MAX_ARMED)
		die(EXIT_USAGE, "--arm: at most %d devices can be armed", TC_MAX_ARMED);
	if (room) {
		if (room_of(room + 1) <= TC_ROOM_NONE)
			die(EXIT_USAGE, "--arm %s: the room is full or last", value);
		config->armed[i].room = room_of(room + 1);
		*room = 0;
	}
	config->armed[i].ifindex = device_index("--arm", value);
}

static void add_stamping(struct options *options, const char *value)
{
	unsigned int index = device_index("--hardware-stamps", value);

	for (unsigned int i = 0; i < options->stamping_count; i++)
		if (options->stamping[i] == index)
			return;
	if (options->stamping_count == TC_MAX_STAMPING)
		die(EXIT_USAGE, "--hardware-stamps: at most %d NICs can be given", TC_MAX_STAMPING);
	options->stamping[options->stamping_count++] = index;
}

static void add_lifted(struct options *options, const char *value)
{
	struct tc_config *config = &options->config;
	struct in6_addr *address = options->lifted + config->lifted_count;

	if (config->lifted_count++ == TC_MAX_LIFTED)
		die(EXIT_USAGE, "--lifted-to: at most %d addresses can be given", TC_MAX_LIFTED);
	if (inet_pton(AF_INET6, strchr(value, ':') ? value : text("::ffff:%s", value), address) != 1)
		die(EXIT_USAGE, "--lifted-to %s: give an IPv4 or IPv6 address", value);
	config->lifted = (uintptr_t)options->lifted;
}

static void set_sched_cpus(struct options *options, const char *value)
{
	if (!cpus_parse(value, &options->watched))
		die(EXIT_USAGE, "--sched-cpus %s: give CPUs from 0 to %d, as in 0-3,8", value, TC_MAX_CPUS - 1);
	options->sched_cpus = value;
	options->config.sched_cpus = (uintptr_t)&options->watched;
}

/* 16 MiB for each CPU, as if there were at least 32, within a quarter of the memory. */
static uint64_t default_buffer(void)
{
	uint64_t cpus = sysconf(_SC_NPROCESSORS_ONLN), wanted = (cpus < 32 ? 32 : cpus) << 24;
	uint64_t most = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 4;

	return wanted < most ? wanted : most;
}

static void add_probe(struct tc_config *config, char *value)
{
	static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
	size_t length = strspn(value, letters);
	unsigned int i = 0, wanted = 0;

	if (!length || length >= TC_NAME_LEN || (value[length] && value[length] != ':'))
		die(EXIT_USAGE, "--probe %s: name one function, with no wildcard", value);
	if (value[length])
		wanted = whole("--probe's argument", value + length + 1, 1, 6);
	value[length] = 0;
	for (; i < TC_MAX_PROBES && config->probes[i].argument; i++)
		if (!strcmp(config->probes[i].function, value))
			die(EXIT_USAGE, "--probe %s: given twice", value);
	if (i == TC_MAX_PROBES)
		die(EXIT_USAGE, "--probe: at most %d functions can be probed", TC_MAX_PROBES);
	strcpy(config->probes[i].function, value);
	config->probes[i].argument = probe_argument(value, wanted);
	config->groups |= TC_GROUP_PROBE;
}

/* A name is one of `ip netns`. */
static unsigned int namespace_of(const char *value)
{
	const char *path = strchr(value, '/') ? value : text("/run/netns/%s", value);
	struct statfs system;
	struct stat file;

	if (stat(path, &file) || statfs(path, &system) || system.f_type != NSFS_MAGIC)
		die(EXIT_USAGE, "--netns %s: not a namespace; give /proc/PID/ns/net or a name of `ip netns`", value);
	return file.st_ino;
}

static int cgroup_of(const char *path)
{
	int folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	struct statfs system;

	if (folder < 0 || fstatfs(folder, &system) || system.f_type != CGROUP2_SUPER_MAGIC)
		die(EXIT_USAGE, "--cgroup %s: not a cgroup v2 folder; give one under /sys/fs/cgroup", path);
	return folder;
}

static unsigned int groups_of(const char *profile, unsigned int unwanted)
{
	unsigned int groups = TC_GROUP_BOUNDARY | TC_GROUP_DEFAULT | ((TC_GROUP_SCHED | TC_GROUP_STACKS) & ~unwanted);

	if (!strcmp(profile, "boundary"))
		return TC_GROUP_BOUNDARY;
	if (!strcmp(profile, "fine"))
		return groups | TC_GROUP_FINE;
	if (strcmp(profile, "default"))
		die(EXIT_USAGE, "--points %s: give boundary, default or fine", profile);
	return groups;
}

#define OPTIONS(X) \
	X(FORCE, "force", 0) X(NODE, "node", 1) X(SAMPLE, "sample", 1) X(DURATION, "duration", 1) \
	X(POINTS, "points", 1) X(NO_SCHED, "no-sched", 0) X(PROBE, "probe", 1) X(LIST, "list-points", 0) \
	X(CARRY, "carry", 1) X(ARM, "arm", 1) X(PATH_MTU, "path-mtu", 1) X(INTERFACE, "interface", 1) \
	X(NETNS, "netns", 1) X(PID, "pid", 1) X(CGROUP, "cgroup", 1) X(ROTATE, "rotate", 1) \
	X(WINDOW, "window", 1) X(TRIGGER, "trigger", 1) X(DAEMON, "daemon", 1) X(FLUSH, "flush", 1) \
	X(VERSION, "version", 0) X(SCHED_CPUS, "sched-cpus", 1) X(LIFTED_TO, "lifted-to", 1) X(BUFFER, "buffer", 1) \
	X(LATE, "late", 1) X(NO_STACKS, "no-stacks", 0) X(HARDWARE, "hardware-stamps", 1) \
	X(ALWAYS_ON, "always-on", 1) X(HISTOGRAMS, "histograms", 1)
#define OPTION_CODE(code, name, takes_value) OPT_##code,
#define OPTION_ROW(code, name, takes_value) { name, takes_value, NULL, OPT_##code },
enum { OPT_FIRST = 255, OPTIONS(OPTION_CODE) };

static const struct option known[] = {
	OPTIONS(OPTION_ROW) { "output", 1, NULL, 'o' }, { "count", 1, NULL, 'c' }, { "help", 0, NULL, 'h' }, {}
};

static void apply(struct options *options, int code, char *value)
{
	struct tc_config *config = &options->config;

	switch (code) {
	case 1: options->filter = *options->filter ? text("%s %s", options->filter, value) : value; break;
	case 'o': options->output = value; break;
	case 'c': config->count = whole("-c", value, 1, INT64_MAX); break;
	case OPT_FORCE: options->force = true; break;
	case OPT_NODE: options->node = value; break;
	case OPT_SAMPLE: config->sample = whole("--sample", value, 1, TC_MAX_SAMPLE); break;
	case OPT_POINTS: options->profile = value; break;
	case OPT_PROBE: add_probe(config, value); break;
	case OPT_LIST: options->list_points = true; break;
	case OPT_CARRY: options->carry = value; break;
	case OPT_ARM: add_armed(config, value); break;
	case OPT_HARDWARE: add_stamping(options, value); break;
	case OPT_LIFTED_TO: add_lifted(options, value); break;
	case OPT_SCHED_CPUS: set_sched_cpus(options, value); break;
	case OPT_PATH_MTU: config->path_mtu = whole("--path-mtu", value, 68, 65535); break;
	case OPT_INTERFACE: config->ifindex = device_index("--interface", value); break;
	case OPT_NETNS: config->netns = namespace_of(value); break;
	case OPT_PID: config->pid = whole("--pid", value, 1, INT32_MAX); break;
	case OPT_CGROUP: config->cgroup_fd = cgroup_of(value); break;
	case OPT_DAEMON: options->pidfile = value; break;
	case OPT_DURATION:
		options->duration_ns = quantity("--duration", value, times, 1e6, 1e17, "a time such as 10s");
		break;
	case OPT_ROTATE:
		options->rotate_bytes = quantity("--rotate", value, sizes, 65536, 1e15, "a size of 64K or more");
		break;
	case OPT_BUFFER:
		options->buffer_bytes = quantity("--buffer", value, sizes, 65536, 1e15, "a size of 64K or more");
		break;
	case OPT_WINDOW:
		options->window_ns = quantity("--window", value, times, 1e6, 3600e9, "a time from 1ms to 1h");
		break;
	case OPT_TRIGGER:
		config->trigger_ns = quantity("--trigger", value, times, 1e3, 3600e9, "a time from 1us to 1h");
		break;
	case OPT_LATE:
		config->late_ns = quantity("--late", value, times, TC_MIN_LATE_NS, TC_MAX_LATE_NS, "a time from 50us to 1s");
		break;
	case OPT_ALWAYS_ON:
		config->slow_ns = quantity("--always-on", value, times, TC_MIN_SLOW_NS, 3600e9, "a time from 1us to 1h");
		break;
	case OPT_HISTOGRAMS:
		options->histograms_ns = quantity("--histograms", value, times, 1e8, 3600e9, "a time from 100ms to 1h");
		break;
	case OPT_FLUSH:
		options->flush_ns = quantity("--flush", value, times, 1e6, 60e9, "a time from 1ms to 1m");
		break;
	case OPT_VERSION:
		puts("timecapsule-recorder " TC_VERSION);
		exit(0);
	case 'h':
		fputs(usage, stdout);
		exit(0);
	}
}

static void settle_always_on(struct options *options)
{
	struct tc_config *config = &options->config;

	if (!config->slow_ns && options->histograms_ns)
		die(EXIT_USAGE, "--histograms: only --always-on keeps any; add that");
	if (!config->slow_ns)
		return;
	if (config->groups & (TC_GROUP_FINE | TC_GROUP_PROBE) || options->stamping_count)
		die(EXIT_USAGE, "--always-on: cannot hold the stamps of --points fine, --probe or --hardware-stamps; "
		    "leave those out");
	if (config->armed[0].ifindex || (config->carry != TC_ROOM_NONE && strcmp(options->carry, "auto")))
		die(EXIT_USAGE, "--always-on: sends no capsules; leave out --arm and --carry");
	if (config->trigger_ns && config->trigger_ns < config->slow_ns)
		die(EXIT_USAGE, "--trigger: a leg that short is not written; give at least the time of --always-on");
	config->carry = TC_ROOM_NONE;
	options->carry = "none";
	options->histograms_ns = options->histograms_ns ?: 60 * NS_PER_S;
}

void options_parse(struct options *options, int argc, char **argv)
{
	static struct utsname system;
	struct tc_config *config = &options->config;
	unsigned int unwanted = 0;
	int code, room;

	uname(&system);
	*options = (struct options){
		.config = { .abi = TC_ABI, .sample = 1, .path_mtu = TC_SAFE_MTU, .cgroup_fd = -1, .late_ns = NS_PER_S / 1000 },
		.node = system.nodename, .profile = "default", .carry = "auto", .filter = "",
		.flush_ns = NS_PER_S / 4, .buffer_bytes = default_buffer(),
	};
	/* The leading - hands us the filter's words in order, and stops at "--". */
	while ((code = getopt_long(argc, argv, "-:o:c:h", known, NULL)) != -1) {
		if (code == '?' || code == ':')
			die(EXIT_USAGE, "%s: %s; see --help", argv[optind - 1],
			    code == '?' ? "no such option" : "needs a value");
		if (code == OPT_NO_SCHED || code == OPT_NO_STACKS)
			unwanted |= TC_GROUP_STACKS | (code == OPT_NO_SCHED ? TC_GROUP_SCHED : 0);
		apply(options, code, optarg);
	}
	options->command = optind < argc ? argv + optind : NULL;

	room = strcmp(options->carry, "auto") ? room_of(options->carry) : TC_ROOM_FULL;
	if (room < 0)
		die(EXIT_USAGE, "--carry %s: give auto, full, last or none", options->carry);
	config->carry = room;
	config->groups |= groups_of(options->profile, unwanted);
	settle_always_on(options);
	/* An interface's number means something only in its own namespace. */
	if (config->ifindex && !config->netns)
		config->netns = namespace_of("/proc/self/ns/net");
	else if (config->ifindex && config->netns != namespace_of("/proc/self/ns/net"))
		die(EXIT_USAGE, "--interface is of this namespace; run the recorder under `ip netns exec`");
	if (config->trigger_ns && !options->window_ns)
		options->window_ns = config->trigger_ns + 10 * NS_PER_S;
	if (!*options->node || (!options->output && strchr(options->node, '/')))
		die(EXIT_USAGE, "--node '%s': this cannot name a file; give another name, or -o", options->node);
	if (!options->output)
		options->output = text("%s.tcap", options->node);
	if (!strcmp(options->output, "-") && (options->rotate_bytes || options->window_ns || options->pidfile))
		die(EXIT_USAGE, "-o -: --rotate, --window, --trigger and --daemon need a file");
	if (options->rotate_bytes && options->window_ns)
		die(EXIT_USAGE, "--rotate: a flight recorder writes a file for each window; leave it out");
	if (options->pidfile && options->command)
		die(EXIT_USAGE, "--daemon: cannot run a command; leave one of them out");
	if (options->pidfile && is_capture(options->pidfile))
		die(EXIT_USAGE, "--daemon: %s is a capture; name a file for the process id", options->pidfile);
	filter_compile(options->filter, config);
}
