// SPDX-License-Identifier: MIT
#include <errno.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "json.h"
#include "status.h"
#include "util.h"

#define PROC_STATUS	"/proc/timecapsule/status"
#define WORDS		9

enum { POINT_NUMBER = 1, POINT_NAME, POINT_GROUP, POINT_KIND, POINT_LAYER, POINT_ACROSS, POINT_STATE };
enum { HOOK_NAME = 1, HOOK_KIND, HOOK_MODULE, HOOK_TAKES, HOOK_HEADERS, HOOK_NEED, HOOK_STATE };
enum { DEVICE_NAME = 1, DEVICE_IFINDEX, DEVICE_NETNS, DEVICE_KIND, DEVICE_ROOM, DEVICE_MAC, DEVICE_NUMBER };

struct line {
	const char *word[WORDS];
};

static char *content;
static struct line *lines;
static size_t line_count;

#define each_line(line, kind) \
	for (const struct line *line = lines; line < lines + line_count; line++) \
		if (!strcmp(line->word[0], kind))

void status_read(void)
{
	char *rest, *row;

	free(content);
	rest = content = read_file(PROC_STATUS, NULL);
	if (!content)
		die(EXIT_FAILURE, PROC_STATUS ": %s", strerror(errno));
	for (line_count = 0; (row = strsep(&rest, "\n")); line_count++) {
		lines = allocated(reallocarray(lines, line_count + 1, sizeof(*lines)));
		for (int i = 0; i < WORDS; i++)
			lines[line_count].word[i] = strtok(i ? NULL : row, " ") ?: "";
	}
}

static uint64_t number(const struct line *line, int word)
{
	return strtoull(line->word[word], NULL, 10);
}

uint64_t status_number(const char *key)
{
	each_line(line, key)
		return number(line, 1);
	return 0;
}

bool status_ring(unsigned int index, unsigned int *cpu, uint64_t *size)
{
	each_line(line, "ring") {
		*cpu = number(line, 1);
		*size = number(line, 2);
		if (!index--)
			return true;
	}
	return false;
}

/* Modules of an earlier release have no such column. */
static uint64_t device_number(const struct line *line)
{
	return number(line, DEVICE_NUMBER) ?: number(line, DEVICE_IFINDEX);
}

bool status_has_device(uint64_t wanted)
{
	each_line(line, "device")
		if (device_number(line) == wanted)
			return true;
	return false;
}

bool status_hook(unsigned int index, struct hook_line *hook)
{
	const struct line *line = lines;

	/* They stand together. */
	while (line < lines + line_count && strcmp(line->word[0], "hook"))
		line++;
	line += index;
	if (line < lines + line_count && !strcmp(line->word[0], "hook")) {
		*hook = (struct hook_line){
			.name = line->word[HOOK_NAME], .takes = line->word[HOOK_TAKES], .state = line->word[HOOK_STATE],
			.module = strcmp(line->word[HOOK_MODULE], "-") ? line->word[HOOK_MODULE] : "",
			.tracepoint = !strcmp(line->word[HOOK_KIND], "tracepoint"),
			.declared = !strcmp(line->word[HOOK_HEADERS], "declared"),
			.essential = !strcmp(line->word[HOOK_NEED], "essential"),
		};
		return true;
	}
	return false;
}

void status_report_missing(void)
{
	each_line(line, "point")
		if (!strcmp(line->word[POINT_STATE], "missing"))
			say("this kernel lacks the point %s; going on without it", line->word[POINT_NAME]);
}

void status_list_points(void)
{
	printf("%-24s %-9s %-9s %s\n", "POINT", "GROUP", "KIND", "ON THIS NODE");
	each_line(line, "point") {
		const char *state = line->word[POINT_STATE];

		printf("%-24s %-9s %-9s %s\n", line->word[POINT_NAME], line->word[POINT_GROUP],
		       line->word[POINT_KIND],
		       !strcmp(state, "on") ? "yes" : !strcmp(state, "off") ? "module not loaded" : "missing");
	}
}

void status_json_points(FILE *out)
{
	static const char *const keys[] = { "name", "group", "kind", "layer", "across", "state" };
	const char *separator = "";

	fputs("\"points\": [", out);
	each_line(line, "point") {
		fprintf(out, "%s{", separator);
		for (int word = POINT_NAME; word <= POINT_STATE; word++)
			json_field(out, keys[word - POINT_NAME], line->word[word]);
		fprintf(out, "\"number\": %lu}", number(line, POINT_NUMBER));
		separator = ", ";
	}
	fputs("], ", out);
}

/* The longest that a NIC of our own namespace is set to hold its interrupt back; 0 if it does not say. */
static unsigned int coalescing_us(const char *name, unsigned int ifindex)
{
	struct ethtool_coalesce settings = { .cmd = ETHTOOL_GCOALESCE };
	struct ifreq request = { .ifr_data = (void *)&settings };
	int file = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	bool known = file >= 0 && if_indextoname(ifindex, request.ifr_name) && !strcmp(request.ifr_name, name) &&
		     !ioctl(file, SIOCETHTOOL, &request);

	if (file >= 0)
		close(file);
	return known ? settings.rx_coalesce_usecs : 0;
}

void status_json_devices(FILE *out)
{
	const char *separator = "";

	fputs("\"devices\": [", out);
	each_line(line, "device") {
		fprintf(out, "%s{", separator);
		json_field(out, "name", line->word[DEVICE_NAME]);
		json_field(out, "kind", line->word[DEVICE_KIND]);
		json_field(out, "room", line->word[DEVICE_ROOM]);
		json_field(out, "mac", line->word[DEVICE_MAC]);
		if (!strcmp(line->word[DEVICE_KIND], "nic"))
			fprintf(out, "\"rx_usecs\": %u, ", coalescing_us(line->word[DEVICE_NAME], number(line, DEVICE_IFINDEX)));
		if (device_number(line) != number(line, DEVICE_IFINDEX))
			fprintf(out, "\"number\": %lu, ", device_number(line));
		fprintf(out, "\"ifindex\": %lu, \"netns\": %lu}", number(line, DEVICE_IFINDEX),
			number(line, DEVICE_NETNS));
		separator = ", ";
	}
	fputs("], ", out);
}

void status_json_counts(FILE *out, const struct tc_ring_page *total)
{
	const char *separator = "";
	unsigned int index = 0;

	fputs("\"counters\": {", out);
	each_line(line, "counter") {
		fprintf(out, "%s\"%s\": %lu", separator, line->word[1], (uint64_t)total->counters[index]);
		separator = ", ";
		index++;
	}
	separator = "";
	fputs("}, \"hits\": {", out);
	each_line(line, "point") {
		uint64_t hits = total->hits[(uint8_t)number(line, POINT_NUMBER)];

		if (!hits && strcmp(line->word[POINT_STATE], "on"))
			continue;
		fprintf(out, "%s\"%s\": %lu", separator, line->word[POINT_NAME], hits);
		separator = ", ";
	}
	fputs("}, ", out);
}
