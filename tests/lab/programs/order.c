// SPDX-License-Identifier: MIT
/*
 * Numbered datagrams, and a server that checks their order and their bytes.
 *
 *   order serve                                  returns once it listens: on 7030 with UDP_GRO, on 7029 without
 *   order HOW ADDRESS PORT BURSTS SIZE...        prints "N received, N overtaken, N damaged"
 *
 * HOW is connected, unconnected, or gso, which sends each burst in one call, cut at its first SIZE.
 */
#include <netdb.h>
#include <netinet/udp.h>
#include <poll.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REPORT UINT32_MAX

struct head {
	uint32_t number, size;
};

struct tally {
	uint32_t received, overtaken, damaged, highest;
};

static unsigned char buffer[1 << 16], expected[1 << 16];

static long must(long result)
{
	if (result < 0) {
		perror("order");
		exit(1);
	}
	return result;
}

static void set(int sock, int level, int option, int value)
{
	must(setsockopt(sock, level, option, &value, sizeof(value)));
}

static size_t fill(unsigned char *into, struct head head)
{
	memcpy(into, &head, sizeof(head));
	for (size_t at = sizeof(head); at < head.size; at++)
		into[at] = head.number + at;
	return head.size;
}

/* GRO may have joined several datagrams. */
static void take(int sock, struct tally *tally)
{
	struct sockaddr_in6 peer;
	socklen_t length = sizeof(peer);
	size_t size = must(recvfrom(sock, buffer, sizeof(buffer), 0, (void *)&peer, &length));
	struct head head;

	for (size_t at = 0; at < size; at += head.size) {
		memcpy(&head, buffer + at, sizeof(head));
		if (head.size < sizeof(head) || head.size > size - at || memcmp(buffer + at, expected, fill(expected, head))) {
			tally->damaged++;
			return;
		}
		if (head.number == REPORT) {
			sendto(sock, tally, sizeof(*tally), 0, (void *)&peer, length);
			*tally = (struct tally){};
		} else if (tally->received++, head.number < tally->highest) {
			tally->overtaken++;
		} else {
			tally->highest = head.number;
		}
	}
}

static int serve(void)
{
	struct tally tallies[2] = {};
	struct pollfd socks[2];

	for (int i = 0; i < 2; i++) {
		struct sockaddr_in6 address = { AF_INET6, htons(7029 + i) };

		socks[i] = (struct pollfd){ must(socket(AF_INET6, SOCK_DGRAM, 0)), POLLIN };
		set(socks[i].fd, SOL_SOCKET, SO_RCVBUFFORCE, 1 << 22);
		must(bind(socks[i].fd, (void *)&address, sizeof(address)));
	}
	set(socks[1].fd, SOL_UDP, UDP_GRO, 1);
	must(daemon(0, 0));
	while (poll(socks, 2, -1) > 0)
		for (int i = 0; i < 2; i++)
			if (socks[i].revents)
				take(socks[i].fd, &tallies[i]);
	return 1;
}

static void send_to(int sock, const struct addrinfo *peer, size_t size)
{
	must(sendto(sock, buffer, size, 0, peer ? peer->ai_addr : NULL, peer ? peer->ai_addrlen : 0));
}

/* What the server has seen since it was last asked. */
static struct tally ask(int sock, const struct addrinfo *peer)
{
	struct tally tally;

	send_to(sock, peer, fill(buffer, (struct head){ REPORT, 40 }));
	must(recv(sock, &tally, sizeof(tally), 0));
	return tally;
}

int main(int argc, char **argv)
{
	struct addrinfo hints = { .ai_flags = AI_NUMERICHOST }, *peer;
	struct tally tally;
	uint32_t number = 0;
	int sock, gso;

	if (argc == 2)
		return serve();
	if (argc < 6 || getaddrinfo(argv[2], argv[3], &hints, &peer))
		return 2;
	sock = must(socket(peer->ai_family, SOCK_DGRAM, 0));
	must(setsockopt(sock, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ 60 }, sizeof(struct timeval)));
	if (strcmp(argv[1], "unconnected")) {
		must(connect(sock, peer->ai_addr, peer->ai_addrlen));
		peer = NULL;
	}
	/* A switch that asks user space about a flow's first packet lets later ones pass it. So that goes ahead. */
	ask(sock, peer);
	gso = !strcmp(argv[1], "gso");
	if (gso)
		set(sock, SOL_UDP, UDP_SEGMENT, atoi(argv[5]));
	for (int burst = 0; burst < atoi(argv[4]); burst++) {
		size_t size = 0;

		for (int i = 5; i < argc; i++) {
			size += fill(buffer + size, (struct head){ number++, atoi(argv[i]) });
			if (!gso || i == argc - 1) {
				send_to(sock, peer, size);
				size = 0;
			}
		}
		/* Two bursts go together, so that GRO can merge across them. */
		if (burst % 2)
			usleep(20000);
	}
	tally = ask(sock, peer);
	printf("%u received, %u overtaken, %u damaged\n", tally.received, tally.overtaken, tally.damaged);
	return 0;
}
