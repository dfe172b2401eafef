// SPDX-License-Identifier: MIT
/*
 * Finds the IPv4 address of a guest that its host has never spoken to, by
 * asking it for each address in turn. The ARP requests go down the guest's own
 * tap, so no other machine sees them. They name no sender, as in RFC 5227, so
 * the guest learns nothing from them.
 */
#include <arpa/inet.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <netinet/ether.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "find.h"

/* Slow enough that the tap's queue does not fill, and cost the guest a packet of its own. */
enum { NEXT_MS = 2, LAST_MS = 1500 };

static long now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static bool answered(int fd, const struct ether_addr *guest, int wait_ms)
{
	struct pollfd waiting = { fd, POLLIN, 0 };
	long until = now_ms() + wait_ms;

	for (long left = wait_ms; left > 0 && poll(&waiting, 1, left) > 0; left = until - now_ms()) {
		struct sockaddr_ll from;
		socklen_t length = sizeof(from);
		struct ether_arp reply;
		struct in_addr address;

		if (recvfrom(fd, &reply, sizeof(reply), 0, (void *)&from, &length) != sizeof(reply) ||
		    from.sll_protocol != htons(ETH_P_ARP) || reply.arp_op != htons(ARPOP_REPLY) ||
		    memcmp(reply.arp_sha, guest, ETH_ALEN))
			continue;
		memcpy(&address, reply.arp_spa, sizeof(address));
		puts(inet_ntoa(address));
		return true;
	}
	return false;
}

int find_guest(int argc, char **argv)
{
	/* For all protocols, since a bridge takes a frame before those who ask for one protocol see it. */
	struct sockaddr_ll tap = { AF_PACKET, htons(ETH_P_ALL), .sll_ifindex = if_nametoindex(argv[0]) };
	struct ether_arp request = { .ea_hdr = { htons(ARPHRD_ETHER), htons(ETH_P_IP), 6, 4, htons(ARPOP_REQUEST) } };
	const struct ether_addr *guest = ether_aton(argv[1]);
	int fd = socket(AF_PACKET, SOCK_DGRAM, 0);
	socklen_t length = sizeof(tap);

	if (!guest || !tap.sll_ifindex || bind(fd, (void *)&tap, length) || getsockname(fd, (void *)&tap, &length)) {
		fprintf(stderr, "probe: cannot ask %s through %s\n", argv[1], argv[0]);
		return 1;
	}
	memcpy(request.arp_sha, tap.sll_addr, ETH_ALEN);
	memcpy(tap.sll_addr, guest, ETH_ALEN);
	tap.sll_protocol = htons(ETH_P_ARP);
	for (int word = 2; word + 1 < argc; word += 2) {
		for (int i = 0; i < atoi(argv[word + 1]); i++) {
			in_addr_t asked = htonl(ntohl(inet_addr(argv[word])) + i);

			memcpy(request.arp_tpa, &asked, sizeof(asked));
			sendto(fd, &request, sizeof(request), 0, (void *)&tap, sizeof(tap));
			if (answered(fd, guest, NEXT_MS))
				return 0;
		}
	}
	answered(fd, guest, LAST_MS);
	return 0;
}
