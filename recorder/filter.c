// SPDX-License-Identifier: MIT
#include <ctype.h>
#include <string.h>

#include "filter.h"
#include "util.h"

#include <pcap/pcap.h>

/* libpcap's table of capture sources names these. We capture nothing, and D-Bus does not link statically. */
void *dbus_create(void);
int dbus_findalldevs(void);

void *dbus_create(void)
{
	return NULL;
}

int dbus_findalldevs(void)
{
	return 0;
}

/* libpcap takes some of these without complaint, and then matches nothing. */
static void refuse_link_layer(const char *filter)
{
	static const char *const terms[] = {
		"ether", "link", "vlan", "mpls", "arp", "rarp", "gateway", "pppoed", "pppoes", "inbound",
		"outbound", "ifindex", "geneve", "vxlan",
	};

	for (const char *word = filter; *word;) {
		size_t length = 0;

		while (isalnum((unsigned char)word[length]) || (word[length] && strchr("._-", word[length])))
			length++;
		for (size_t i = 0; i < sizeof(terms) / sizeof(*terms); i++)
			if (length == strlen(terms[i]) && !strncmp(word, terms[i], length))
				die(EXIT_USAGE, "filter '%s': '%s' is below the innermost IP header, where filters run; "
				    "match addresses and ports, or use --interface", filter, terms[i]);
		word += length ?: 1;
	}
}

void filter_compile(const char *filter, struct tc_config *config)
{
	static struct bpf_program program;
	pcap_t *pcap;

	if (!*filter)
		return;
	refuse_link_layer(filter);
	pcap = allocated(pcap_open_dead(DLT_RAW, 65535));
	if (pcap_compile(pcap, &program, filter, 1, PCAP_NETMASK_UNKNOWN))
		die(EXIT_USAGE, "filter '%s': %s; `man pcap-filter` has the syntax", filter, pcap_geterr(pcap));
	pcap_close(pcap);
	if (program.bf_len > BPF_MAXINSNS)
		die(EXIT_USAGE, "filter: %u instructions, and the kernel takes %d; shorten it", program.bf_len,
		    BPF_MAXINSNS);
	config->filter = (uintptr_t)program.bf_insns;
	config->filter_len = program.bf_len;
}
