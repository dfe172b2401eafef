// SPDX-License-Identifier: MIT
#include <linux/ptp_clock.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <time.h>
#include <x86intrin.h>

#include "phc.h"
#include "util.h"

#define TRIES	7

/* One clock's reading, and another's just before and just after it. */
struct bracket {
	int64_t before, value, after;
};

static int64_t ns_of(struct ptp_clock_time time)
{
	return time.sec * NS_PER_S + time.nsec;
}

static int64_t ticks_now(void)
{
	int64_t ticks;

	_mm_lfence();
	ticks = __rdtsc();
	_mm_lfence();
	return ticks;
}

static void keep_narrowest(struct bracket *best, struct bracket other, int try)
{
	if (!try || (uint64_t)(other.after - other.before) < (uint64_t)(best->after - best->before))
		*best = other;
}

static struct bracket day_in_ticks(void)
{
	struct bracket best = {};

	for (int try = 0; try < TRIES; try++) {
		int64_t before = ticks_now();
		struct timespec now;

		clock_gettime(CLOCK_REALTIME, &now);
		keep_narrowest(&best, (struct bracket){ before, now.tv_sec * NS_PER_S + now.tv_nsec, ticks_now() }, try);
	}
	return best;
}

/* Most drivers bracket the one register read that counts. For the others, the kernel brackets the whole call. */
static bool nic_in_day(int clock, struct bracket *best)
{
	struct ptp_sys_offset_extended close = { .n_samples = TRIES };
	struct ptp_sys_offset loose = { .n_samples = TRIES };
	bool extended = !ioctl(clock, PTP_SYS_OFFSET_EXTENDED, &close);

	if (!extended && ioctl(clock, PTP_SYS_OFFSET, &loose))
		return false;
	for (int try = 0; try < TRIES; try++) {
		const struct ptp_clock_time *times = extended ? close.ts[try] : loose.ts + 2 * try;

		keep_narrowest(best, (struct bracket){ ns_of(times[0]), ns_of(times[1]), ns_of(times[2]) }, try);
	}
	return true;
}

/* The kernel relates the NIC's clock only to the time of day, so that is related to the TSC on both sides. */
bool phc_read(int clock, double ticks_per_ns, struct tc_nic_clock *reading)
{
	struct bracket first = day_in_ticks(), nic = {}, last;
	int64_t width, start, slip;

	if (!nic_in_day(clock, &nic))
		return false;
	last = day_in_ticks();
	width = llabs(nic.after - nic.before) * ticks_per_ns;
	start = first.before + (first.after - first.before) / 2;
	/* Whatever NTP did to the time of day meanwhile goes into the error. */
	slip = last.before + (last.after - last.before) / 2 - start - (int64_t)((last.value - first.value) * ticks_per_ns);
	reading->ns = nic.value;
	reading->tsc = start + (int64_t)((nic.before - first.value) * ticks_per_ns) + width / 2;
	reading->error = (width + first.after - first.before + last.after - last.before) / 2 + llabs(slip) + 1;
	return true;
}
