// SPDX-License-Identifier: MIT
#include <cpuid.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>
#include <time.h>
#include <unistd.h>
#include <x86intrin.h>

#include "json.h"
#include "node.h"
#include "status.h"
#include "util.h"

static bool module_loaded(const char *name)
{
	char path[64];

	snprintf(path, sizeof(path), "/sys/module/%s", name);
	return !access(path, F_OK);
}

static void file_field(FILE *out, const char *key, const char *path)
{
	char *value = read_line(path);

	json_field(out, key, value);
	free(value);
}

static bool file_is(const char *path, const char *wanted)
{
	char *value = read_line(path);
	bool same = value && !strcmp(value, wanted);

	free(value);
	return same;
}

static bool under_xen(void)
{
	return file_is("/sys/hypervisor/type", "xen");
}

bool node_ftrace_was_off(void)
{
	static uint64_t next_look;
	static bool off;

	if (off || monotonic_ns() < next_look)
		return off;
	next_look = monotonic_ns() + NS_PER_S;
	off = file_is("/proc/sys/kernel/ftrace_enabled", "0");
	if (off)
		say("function tracing is off, so points are lost; sysctl kernel.ftrace_enabled=1 mends that");
	return off;
}

void node_json_identity(FILE *out)
{
	static const char *const others[] = { "timecapsule_guest", "timecapsule_kvm", "timecapsule_xen" };
	bool guest = module_loaded("timecapsule_guest");
	struct utsname system;

	uname(&system);
	json_field(out, "role", guest ? "guest" : "host");
	json_field(out, "hypervisor", under_xen() ? "xen" : guest || module_loaded("timecapsule_kvm") ? "kvm" : "none");
	json_field(out, "kernel", system.release);
	file_field(out, "boot_id", "/proc/sys/kernel/random/boot_id");
	fprintf(out, "\"cpus\": %ld, \"modules\": [\"timecapsule\"", sysconf(_SC_NPROCESSORS_ONLN));
	for (size_t i = 0; i < sizeof(others) / sizeof(*others); i++)
		if (module_loaded(others[i]))
			fprintf(out, ", \"%s\"", others[i]);
	fputs("], ", out);
}

/* A PV domain must ask for Xen's answer with this prefix; a plain CPUID gives the CPU's. */
static void xen_cpuid(unsigned int leaf, unsigned int regs[4])
{
	if (file_is("/sys/hypervisor/guest_type", "PV"))
		asm volatile("ud2; .ascii \"xen\"; cpuid"
			     : "=a"(regs[0]), "=b"(regs[1]), "=c"(regs[2]), "=d"(regs[3]) : "0"(leaf), "2"(0));
	else
		__cpuid_count(leaf, 0, regs[0], regs[1], regs[2], regs[3]);
}

static void xen_json(FILE *out)
{
	unsigned int regs[4];

	/* The leaves move up by 0x100 when Xen also offers Hyper-V's. */
	for (unsigned int base = 0x40000000; base <= 0x40000100; base += 0x100) {
		xen_cpuid(base, regs);
		if (memcmp(regs + 1, "XenVMMXenVMM", 12) || regs[0] < base + 3)
			continue;
		xen_cpuid(base + 3, regs);
		fprintf(out, "\"xen\": {\"emulated\": %s, \"tsc_khz\": %u, \"incarnation\": %u}, ",
			regs[0] & 1 ? "true" : "false", regs[2], regs[3]);
		return;
	}
}

static uint64_t clock_ns(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * NS_PER_S + now.tv_nsec;
}

/* The first CPU's flags are within the first few KiB, and the whole file is slow to make. */
static const char *cpu_flags(void)
{
	static char start[8192];
	FILE *file = *start ? NULL : fopen("/proc/cpuinfo", "re");

	if (file) {
		start[fread(start, 1, sizeof(start) - 1, file)] = 0;
		fclose(file);
	}
	return start;
}

void node_json_clock(FILE *out)
{
	uint64_t best = UINT64_MAX, tsc = 0, real = 0, monotonic = 0, boot = 0;

	/* The quickest of a few tries is the one that nothing interrupted. */
	for (int i = 0; i < 5; i++) {
		uint64_t before = __rdtsc(), m = clock_ns(CLOCK_MONOTONIC), r = clock_ns(CLOCK_REALTIME);
		uint64_t b = clock_ns(CLOCK_BOOTTIME), took = __rdtsc() - before;

		if (took < best) {
			best = took;
			tsc = before + took / 2;
			real = r;
			monotonic = m;
			boot = b;
		}
	}
	fputs("\"clock\": {", out);
	file_field(out, "clocksource", "/sys/devices/system/clocksource/clocksource0/current_clocksource");
	if (under_xen())
		xen_json(out);
	fprintf(out, "\"tsc_khz\": %lu, \"tsc\": %lu, \"realtime_ns\": %lu, \"monotonic_ns\": %lu, "
		"\"boottime_ns\": %lu, \"constant_tsc\": %s, \"nonstop_tsc\": %s, \"tsc_trusted\": %s}, ",
		status_number("tsc_khz"), tsc, real, monotonic, boot,
		strstr(cpu_flags(), " constant_tsc") ? "true" : "false",
		strstr(cpu_flags(), " nonstop_tsc") ? "true" : "false",
		status_number("tsc_trusted") ? "true" : "false");
}
