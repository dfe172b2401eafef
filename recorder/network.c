// SPDX-License-Identifier: MIT
/* A file that this kernel lacks gives no counters. */
#include <linux/gen_stats.h>
#include <linux/pkt_sched.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "json.h"
#include "network.h"
#include "util.h"

#define MAX_COLUMNS 512

struct counter {
	char *name;
	uint64_t value;
};

struct counters {
	struct counter *items;
	size_t count;
};

static struct counters first;

/* Takes the name over. */
static void add(struct counters *all, char *name, uint64_t value)
{
	all->items = allocated(reallocarray(all->items, all->count + 1, sizeof(*all->items)));
	all->items[all->count++] = (struct counter){ name, value };
}

static size_t split(char *line, char **words)
{
	size_t count = 0;

	for (char *word = strtok(line, " \t:"); word && count < MAX_COLUMNS; word = strtok(NULL, " \t:"))
		words[count++] = word;
	return count;
}

/* A line of names, then one of values. They are named as nstat names them. */
static void parse_pairs(struct counters *all, char *rest)
{
	char *names[MAX_COLUMNS], *values[MAX_COLUMNS], *head, *line;

	while ((head = strsep(&rest, "\n")) && (line = strsep(&rest, "\n"))) {
		size_t named = split(head, names), given = split(line, values);

		for (size_t i = 1; i < named && i < given; i++)
			if (strcmp(names[i], "CurrEstab"))
				add(all, text("%s%s", names[0], names[i]), strtoull(values[i], NULL, 10));
	}
}

static void parse_list(struct counters *all, char *rest)
{
	char *words[MAX_COLUMNS], *line;

	while ((line = strsep(&rest, "\n")))
		if (split(line, words) == 2)
			add(all, text("%s", words[0]), strtoull(words[1], NULL, 10));
}

/* A line of hexadecimal values for each CPU. A column with no name is left out. */
static void sum_cpus(struct counters *all, char *rest, const char *prefix, char *const *names, size_t columns)
{
	uint64_t sums[MAX_COLUMNS] = {};
	char *words[MAX_COLUMNS], *line;

	while ((line = strsep(&rest, "\n")))
		for (size_t i = split(line, words); i--;)
			sums[i] += strtoull(words[i], NULL, 16);
	for (size_t i = 0; i < columns; i++)
		if (names[i])
			add(all, text("%s %s", prefix, names[i]), sums[i]);
}

static void parse_softnet(struct counters *all, char *rest)
{
	static char *const names[] = { [1] = "dropped", [2] = "time_squeeze", [10] = "flow_limit" };

	sum_cpus(all, rest, "softnet", names, sizeof(names) / sizeof(*names));
}

static void parse_conntrack(struct counters *all, char *rest)
{
	char *names[MAX_COLUMNS];
	size_t columns = split(strsep(&rest, "\n"), names);

	names[0] = NULL;	/* the table's size, which every line repeats */
	sum_cpus(all, rest, "conntrack", names, columns);
}

static void parse_devices(struct counters *all, char *rest)
{
	static const char *const names[] = {
		[3] = "rx_errors", [4] = "rx_dropped", [5] = "rx_fifo", [11] = "tx_errors", [12] = "tx_dropped",
	};
	char *words[MAX_COLUMNS], *line;

	while ((line = strsep(&rest, "\n"))) {
		if (!strchr(line, ':') || split(line, words) < sizeof(names) / sizeof(*names))
			continue;
		for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++)
			if (names[i])
				add(all, text("device %s %s", words[0], names[i]), strtoull(words[i], NULL, 10));
	}
}

static const struct rtattr *attribute(const struct rtattr *each, int length, unsigned short type)
{
	while (RTA_OK(each, length) && (each->rta_type & NLA_TYPE_MASK) != type)
		each = RTA_NEXT(each, length);
	return RTA_OK(each, length) ? each : NULL;
}

/* A root qdisc counts for all below it. */
static void add_qdisc(struct counters *all, const struct nlmsghdr *message)
{
	const struct tcmsg *qdisc = NLMSG_DATA(message);
	const struct rtattr *found = attribute(TCA_RTA(qdisc), TCA_PAYLOAD(message), TCA_STATS2);
	const struct gnet_stats_queue *queue;
	char device[IF_NAMESIZE];

	found = found ? attribute(RTA_DATA(found), RTA_PAYLOAD(found), TCA_STATS_QUEUE) : NULL;
	if (!found || qdisc->tcm_parent != TC_H_ROOT || RTA_PAYLOAD(found) < sizeof(*queue))
		return;
	queue = RTA_DATA(found);
	if (!(queue->drops | queue->requeues | queue->overlimits) || !if_indextoname(qdisc->tcm_ifindex, device))
		return;
	add(all, text("qdisc %s drops", device), queue->drops);
	add(all, text("qdisc %s requeues", device), queue->requeues);
	add(all, text("qdisc %s overlimits", device), queue->overlimits);
}

static void read_qdiscs(struct counters *all)
{
	struct { struct nlmsghdr head; struct tcmsg body; } request = {
		{ .nlmsg_len = sizeof(request), .nlmsg_type = RTM_GETQDISC, .nlmsg_flags = NLM_F_REQUEST | NLM_F_DUMP }, {},
	};
	static struct nlmsghdr reply[32768 / sizeof(struct nlmsghdr)];
	int file = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
	bool more = file >= 0 && send(file, &request, sizeof(request), 0) > 0;

	while (more) {
		ssize_t length = recv(file, reply, sizeof(reply), 0);

		more = length > 0;
		for (struct nlmsghdr *each = reply; more && NLMSG_OK(each, length); each = NLMSG_NEXT(each, length)) {
			more = each->nlmsg_type == RTM_NEWQDISC;
			if (more)
				add_qdisc(all, each);
		}
	}
	if (file >= 0)
		close(file);
}

static int by_name(const void *one, const void *other)
{
	return strcmp(((const struct counter *)one)->name, ((const struct counter *)other)->name);
}

static struct counters read_all(void)
{
	static const struct {
		const char *path;
		void (*parse)(struct counters *all, char *content);
	} files[] = {
		{ "/proc/net/snmp", parse_pairs }, { "/proc/net/netstat", parse_pairs }, { "/proc/net/snmp6", parse_list },
		{ "/proc/net/softnet_stat", parse_softnet }, { "/proc/net/stat/nf_conntrack", parse_conntrack },
		{ "/proc/net/dev", parse_devices },
	};
	struct counters all = {};

	for (size_t i = 0; i < sizeof(files) / sizeof(*files); i++) {
		char *content = read_file(files[i].path, NULL);

		if (content)
			files[i].parse(&all, content);
		free(content);
	}
	read_qdiscs(&all);
	if (all.count)
		qsort(all.items, all.count, sizeof(*all.items), by_name);
	return all;
}

void network_start(void)
{
	first = read_all();
}

void network_json(FILE *out)
{
	struct counters now = read_all();
	const char *separator = "";

	fputs("\"network\": {", out);
	for (struct counter *each = now.items; each < now.items + now.count; each++) {
		const struct counter *was =
			first.count ? bsearch(each, first.items, first.count, sizeof(*each), by_name) : NULL;
		uint64_t before = was ? was->value : 0;

		if (each->value > before) {
			fputs(separator, out);
			json_string(out, each->name);
			fprintf(out, ": %lu", each->value - before);
			separator = ", ";
		}
		free(each->name);
	}
	fputs("}, ", out);
	free(now.items);
}
