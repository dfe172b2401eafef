// SPDX-License-Identifier: MIT
#include <ctype.h>
#include <nss.h>
#include <string.h>

#include "filter.h"
#include "util.h"

#include <pcap/pcap.h>

/* libpcap's table of capture sources may name these. We capture nothing, and they do not link statically. */
#define NO_SOURCE(name) \
	void *name##_create(void); \
	int name##_findalldevs(void); \
	void *name##_create(void) { return NULL; } \
	int name##_findalldevs(void) { return 0; }

NO_SOURCE(dbus)
NO_SOURCE(rdmasniff)

/*
 * A static glibc would load the node's own name services, which were built
 * for another glibc and crash it. From 2.34 on it has these two inside.
 */
static void keep_to_own_name_services(void)
{
	static const char *const databases[] = { "hosts", "networks", "services", "protocols", "ethers" };

	for (size_t i = 0; i < sizeof(databases) / sizeof(*databases); i++)
#if __GLIBC_PREREQ(2, 34)
		__nss_configure_lookup(databases[i], i ? "files" : "files dns");
#else
		__nss_configure_lookup(databases[i], "none");
#endif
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
	keep_to_own_name_services();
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
