// SPDX-License-Identifier: MIT
#include <errno.h>
#include <fcntl.h>
#include <linux/ethtool.h>
#include <linux/net_tstamp.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "json.h"
#include "phc.h"
#include "points.h"
#include "rings.h"
#include "stamping.h"
#include "status.h"
#include "util.h"

#define READING_NS	(NS_PER_S / 10)

struct nic {
	char name[IF_NAMESIZE], driver[32];
	unsigned int ifindex;
	int clock, put_back_error;
	bool changed;
	enum tc_ask ask;
	struct hwtstamp_config found, ours;
};

/* Shared with the guardian, so that it knows of a change from before that is made. */
static struct nic *nics;
static unsigned int nic_count;
static int guardian = -1, control;
static double ticks_per_ns;

#define each_nic(nic) for (struct nic *nic = nics; nic < nics + nic_count; nic++)

/* By its index, since a device may be renamed meanwhile. */
static int ask_device(const struct nic *nic, unsigned long request, void *data)
{
	struct ifreq device = { .ifr_data = data };

	return if_indextoname(nic->ifindex, device.ifr_name) ? ioctl(control, request, &device) : -1;
}

static void put_back(struct nic *nic)
{
	struct hwtstamp_config now = {};

	if (nic->changed && !ask_device(nic, SIOCGHWTSTAMP, &now) && now.tx_type == nic->ours.tx_type &&
	    now.rx_filter == nic->ours.rx_filter && ask_device(nic, SIOCSHWTSTAMP, &nic->found))
		nic->put_back_error = errno;
}

/* It has its own session and name, so that what kills the recorder is unlikely to be aimed at it too. */
static void __attribute__((noreturn)) guard(int recorder)
{
	int null = open("/dev/null", O_RDWR);
	sigset_t all;
	char byte;

	sigfillset(&all);
	sigprocmask(SIG_BLOCK, &all, NULL);
	setsid();
	prctl(PR_SET_NAME, "tc-put-back");
	for (int file = STDIN_FILENO; file <= STDERR_FILENO; file++)
		dup2(null, file);
	while (read(recorder, &byte, 1) < 0 && errno == EINTR)
		;
	each_nic(nic)
		put_back(nic);
	_exit(0);
}

void stamping_prepare(const struct options *options)
{
	int ends[2];
	pid_t child;

	if (!options->stamping_count)
		return;
	nics = mmap(NULL, TC_MAX_STAMPING * sizeof(*nics), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	control = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	if (nics == MAP_FAILED || control < 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
		die(EXIT_FAILURE, "--hardware-stamps: %s", strerror(errno));
	for (; nic_count < options->stamping_count; nic_count++) {
		nics[nic_count] = (struct nic){ .ifindex = options->stamping[nic_count], .clock = -1 };
		if_indextoname(nics[nic_count].ifindex, nics[nic_count].name);
	}
	if ((child = fork()) < 0)
		die(EXIT_FAILURE, "--hardware-stamps: %s", strerror(errno));
	close(ends[!!child]);
	if (!child)
		guard(ends[1]);
	guardian = ends[0];
}

/* Returns why the NIC gives no stamps, or NULL. */
static const char *find_clock(struct nic *nic, struct ethtool_ts_info *able)
{
	struct ethtool_drvinfo driver = { .cmd = ETHTOOL_GDRVINFO };

	if (!ask_device(nic, SIOCETHTOOL, &driver))
		memcpy(nic->driver, driver.driver, sizeof(nic->driver) - 1);
	if (ask_device(nic, SIOCETHTOOL, able) || !(able->so_timestamping & SOF_TIMESTAMPING_RAW_HARDWARE))
		return "it has none";
	if (able->phc_index < 0)
		return "its clock cannot be read";
	if (ask_device(nic, SIOCGHWTSTAMP, &nic->found))
		return "its driver does not tell its setting, which could then not be put back";
	nic->clock = open(text("/dev/ptp%d", able->phc_index), O_RDONLY | O_CLOEXEC);
	return nic->clock < 0 ? text("/dev/ptp%d: %s", able->phc_index, strerror(errno)) : NULL;
}

/* A driver may refuse a filter that it lists, and still stamp what it sends. */
static void widen(struct nic *nic, const struct ethtool_ts_info *able)
{
	for (int all = !!(able->rx_filters & 1 << HWTSTAMP_FILTER_ALL); all >= 0; all--) {
		nic->ours = nic->found;
		if (nic->found.tx_type == HWTSTAMP_TX_OFF && able->tx_types & 1 << HWTSTAMP_TX_ON)
			nic->ours.tx_type = HWTSTAMP_TX_ON;
		if (all)
			nic->ours.rx_filter = HWTSTAMP_FILTER_ALL;
		nic->changed = memcmp(&nic->ours, &nic->found, sizeof(nic->ours));
		if (!nic->changed || !ask_device(nic, SIOCSHWTSTAMP, &nic->ours))
			return;
		say("%s refuses to stamp %s: %s", nic->name, all ? "all that it receives" : "what it sends", strerror(errno));
	}
	nic->changed = false;
	nic->ours = nic->found;
}

/* Most NICs stamp one packet at a time, and ptp4l takes a request that was skipped for a fault. */
static enum tc_ask how_to_ask(const struct nic *nic)
{
	if (nic->ours.tx_type == HWTSTAMP_TX_OFF)
		return TC_ASK_NEVER;
	if (nic->ours.tx_type == HWTSTAMP_TX_ON && (!strcmp(nic->driver, "mlx5_core") || !strcmp(nic->driver, "ice")))
		return TC_ASK_ALWAYS;
	return nic->found.tx_type == HWTSTAMP_TX_OFF ? TC_ASK_ALONE : TC_ASK_NEVER;
}

void stamping_start(struct options *options)
{
	static struct tc_stamping wanted[TC_MAX_STAMPING];
	struct tc_config *config = &options->config;

	ticks_per_ns = status_number("tsc_khz") / 1e6;
	each_nic(nic) {
		struct ethtool_ts_info able = { .cmd = ETHTOOL_GET_TS_INFO };
		const char *why = access(text("/sys/class/net/%s/device", nic->name), F_OK) ?
				  "it is no NIC; name those under it" : find_clock(nic, &able);

		if (why) {
			say("%s gives no hardware stamps, since %s; going on without", nic->name, why);
			continue;
		}
		widen(nic, &able);
		if (nic->changed)
			say("%s: hardware stamps are on until the recording ends", nic->name);
		nic->ask = how_to_ask(nic);
		wanted[config->stamping_count++] = (struct tc_stamping){ nic->ifindex, nic->ask };
		config->stamping = (uintptr_t)wanted;
		config->groups |= TC_GROUP_HARDWARE;
	}
}

uint64_t stamping_tend(bool last)
{
	static uint64_t due;

	if (!nic_count)
		return UINT64_MAX;
	if (!last && monotonic_ns() < due)
		return due;
	each_nic(nic) {
		struct tc_nic_clock reading = { .ifindex = nic->ifindex };

		if (nic->clock >= 0 && phc_read(nic->clock, ticks_per_ns, &reading))
			rings_note_clock(&reading);
	}
	return due = monotonic_ns() + READING_NS;
}

void stamping_stop(void)
{
	char byte;

	if (guardian < 0)
		return;
	shutdown(guardian, SHUT_WR);
	while (read(guardian, &byte, 1) < 0 && errno == EINTR)
		;
	/* In case the guardian was killed. */
	each_nic(nic) {
		put_back(nic);
		if (nic->put_back_error)
			say("%s: its hardware stamps are still on: %s", nic->name, strerror(nic->put_back_error));
	}
}

void stamping_json(FILE *out)
{
	if (!nic_count)
		return;
	fputs("\"hardware_stamps\": [", out);
	each_nic(nic) {
		bool sends = nic->clock >= 0 && nic->ours.tx_type != HWTSTAMP_TX_OFF;
		int filter = nic->clock >= 0 ? nic->ours.rx_filter : HWTSTAMP_FILTER_NONE;

		fputs(nic == nics ? "{" : ", {", out);
		json_field(out, "device", nic->name);
		json_field(out, "driver", nic->driver);
		json_field(out, "transmit", !sends ? "none" : nic->ask == TC_ASK_NEVER ? "taken" : "all");
		json_field(out, "receive", filter == HWTSTAMP_FILTER_NONE ? "none" : filter == HWTSTAMP_FILTER_ALL ? "all" : "some");
		fprintf(out, "\"ifindex\": %u}", nic->ifindex);
	}
	fputs("], ", out);
}
