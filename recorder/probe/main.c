// SPDX-License-Identifier: MIT
/*
 * The traffic that an experiment sends for itself.
 *
 *   probe serve[-udp|-tcp] ADDRESS PORT           answer probes, over both protocols or one
 *   probe reach-udp|-tcp ADDRESS PORT SECONDS     print "answered", or why no answer came in that time
 *   probe path ADDRESS PORT SIZE...               print "udp SIZE" and "tcp SIZE" for each that came back intact
 *   probe clock ADDRESS PORT RATE                 send small probes until killed; the answers give the way back
 *   probe self ADDRESS PORT COUNT                 send ourselves so many datagrams, segments, pings and strays
 *   probe find DEVICE MAC [FIRST COUNT]...        print a guest's address, if it is in one of these ranges
 *
 * A probe's first byte says whether it asks or answers, so two servers cannot be made to loop.
 * Each UDP probe has a source port of its own, which spreads them over the members of a bond.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/in.h>
#include <netinet/ip_icmp.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include "find.h"

enum { ASK = 'q', ANSWER = 'a', MAX_SIZE = 65000, MAX_PROBES = 512, ROUNDS = 3, SMALL = 16 };
enum { NEXT_MS = 20, ROUND_MS = 700, TCP_SECONDS = 3 };

static union {
	struct sockaddr any;
	struct sockaddr_in v4;
	struct sockaddr_in6 v6;
} server;
static unsigned char sent[MAX_SIZE], received[MAX_SIZE + 1];

static void die(const char *what)
{
	fprintf(stderr, "probe: %s: %s\n", what, strerror(errno));
	exit(1);
}

static void set_option(int fd, int level, int name, int value)
{
	if (setsockopt(fd, level, name, &value, sizeof(value)))
		die("setsockopt");
}

static int open_socket(int type)
{
	struct timeval limit = { .tv_sec = TCP_SECONDS };
	int fd = socket(server.any.sa_family, type, 0);

	if (fd < 0)
		die("socket");
	if (type == SOCK_STREAM) {
		set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
		set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
		setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit));
		setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit));
	} else if (server.any.sa_family == AF_INET) {
		set_option(fd, IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_DO);
	} else {
		set_option(fd, IPPROTO_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO);
	}
	return fd;
}

static void fill(int size, unsigned int seed, unsigned char kind)
{
	for (int i = 0; i < size; i++)
		sent[i] = rand_r(&seed);
	sent[0] = kind;
}

/* Prints "asked" at the first datagram, which tells a closed way there from a closed way back. */
static int serve(bool udp, bool tcp)
{
	struct pollfd fds[] = { { udp ? open_socket(SOCK_DGRAM) : -1, POLLIN, 0 },
				{ tcp ? open_socket(SOCK_STREAM) : -1, POLLIN, 0 },
				{ -1, POLLIN, 0 } };
	bool asked = false;

	if ((tcp && (bind(fds[1].fd, &server.any, sizeof(server)) || listen(fds[1].fd, 1))) ||
	    (udp && bind(fds[0].fd, &server.any, sizeof(server))))
		die("bind");
	while (poll(fds, 3, -1) >= 0) {
		if (fds[0].revents) {
			struct sockaddr_in6 peer;
			socklen_t length = sizeof(peer);
			ssize_t size = recvfrom(fds[0].fd, received, MAX_SIZE, MSG_DONTWAIT, &peer, &length);

			if (size > 0 && received[0] == ASK) {
				if (!asked)
					dprintf(STDOUT_FILENO, "asked\n");
				asked = true;
				received[0] = ANSWER;
				sendto(fds[0].fd, received, size, MSG_DONTWAIT, &peer, length);
			}
		}
		if (fds[2].revents) {
			ssize_t size = recv(fds[2].fd, received, MAX_SIZE, 0);

			if (size <= 0 || send(fds[2].fd, received, size, MSG_NOSIGNAL) != size) {
				close(fds[2].fd);
				fds[2].fd = -1;
			}
		}
		if (fds[1].revents) {
			close(fds[2].fd);
			fds[2].fd = accept(fds[1].fd, NULL, NULL);
		}
	}
	die("poll");
	return 1;
}

/* Take answers until `wanted` (or each probe, if it is negative) has come, or all is quiet. */
static void take_answers(struct pollfd *fds, const int *sizes, int count, int wanted, int quiet_ms)
{
	for (;;) {
		bool waiting = false;

		for (int i = 0; i < count; i++)
			waiting |= fds[i].fd >= 0 && (wanted < 0 || wanted == i);
		if (!waiting || poll(fds, count, quiet_ms) <= 0)
			return;
		for (int i = 0; i < count; i++) {
			if (!fds[i].revents)
				continue;
			ssize_t size = recv(fds[i].fd, received, sizeof(received), MSG_DONTWAIT);

			fill(sizes[i], i, ANSWER);
			if (size == sizes[i] && !memcmp(sent, received, size))
				printf("udp %d\n", sizes[i]);
			else if (size < 0)
				continue;
			/* A damaged answer gets no second try. */
			close(fds[i].fd);
			fds[i].fd = -1;
		}
	}
}

static void probe_udp(const int *sizes, int count)
{
	struct pollfd fds[MAX_PROBES];

	for (int i = 0; i < count; i++) {
		fds[i] = (struct pollfd){ open_socket(SOCK_DGRAM), POLLIN, 0 };
		if (connect(fds[i].fd, &server.any, sizeof(server)))
			die("connect");
	}
	for (int round = 0; round < ROUNDS; round++) {
		for (int i = 0; i < count; i++) {
			fill(sizes[i], i, ASK);
			if (fds[i].fd >= 0 && send(fds[i].fd, sent, sizes[i], 0) > 0)
				take_answers(fds, sizes, count, i, NEXT_MS);
		}
		take_answers(fds, sizes, count, -1, ROUND_MS);
	}
}

/* A retransmission carries no capsule, so it would hide a loss: count only what passed at once. */
static unsigned int retransmissions(int fd)
{
	struct tcp_info info = { 0 };
	socklen_t size = sizeof(info);

	getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size);
	return info.tcpi_total_retrans;
}

static void probe_tcp(const int *sizes, int count)
{
	int fd = open_socket(SOCK_STREAM);

	if (connect(fd, &server.any, sizeof(server)))
		return;
	for (int i = 0; i < count; i++) {
		unsigned int before = retransmissions(fd);

		fill(sizes[i], i, ASK);
		if (send(fd, sent, sizes[i], MSG_NOSIGNAL) != sizes[i] ||
		    recv(fd, received, sizes[i], MSG_WAITALL) != sizes[i] || memcmp(sent, received, sizes[i]))
			return;
		printf("%s %d\n", retransmissions(fd) == before ? "tcp" : "tcp-again", sizes[i]);
	}
}

/* Returns 0 if our own server answered, and else an errno. */
static int ask_once(int type)
{
	struct timeval limit = { .tv_usec = ROUND_MS * 1000 };
	int fd = open_socket(type), error = 0;

	if (type == SOCK_DGRAM)
		setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit));
	fill(SMALL, 0, ASK);
	memset(received, 0, SMALL);
	if (connect(fd, &server.any, sizeof(server)) || send(fd, sent, SMALL, MSG_NOSIGNAL) < 0 ||
	    recv(fd, received, SMALL, MSG_WAITALL) < 0)
		error = errno == EAGAIN || errno == EINPROGRESS ? ETIMEDOUT : errno;
	else if (memcmp(sent + 1, received + 1, SMALL - 1))
		error = EPROTO;
	close(fd);
	return error;
}

/* An error says more than silence, and ICMP's are rate-limited. So any that came is the one to print. */
static int probe_reach(int type, int seconds)
{
	int cause = ETIMEDOUT;

	for (time_t until = time(NULL) + seconds; time(NULL) <= until; usleep(100000)) {
		int error = ask_once(type);

		if (!error)
			return puts("answered") < 0;
		cause = error == ETIMEDOUT ? cause : error;
	}
	return puts(strerror(cause)) < 0;
}

static int probe_clock(int rate)
{
	struct timespec pause = { .tv_nsec = 999999999 / rate };
	int fd = open_socket(SOCK_DGRAM);

	if (connect(fd, &server.any, sizeof(server)))
		die("connect");
	for (unsigned int number = 0;; number++) {
		fill(SMALL, number, ASK);
		send(fd, sent, SMALL, 0);
		nanosleep(&pause, NULL);
		while (recv(fd, received, sizeof(received), MSG_DONTWAIT) > 0)
			;
	}
	return 0;
}

static void pass(int from, int to, int size, int seed)
{
	fill(size, seed, ASK);
	if (send(from, sent, size, 0) != size || recv(to, received, size, MSG_WAITALL) != size)
		die("loopback");
}

static void ping(int fd, int number)
{
	struct { struct icmphdr header; char data[56]; } echo = { { ICMP_ECHO, 0, 0, { { 0, htons(number) } } }, {} };

	echo.header.checksum = htons(~((ICMP_ECHO << 8) + number));
	if (sendto(fd, &echo, sizeof(echo), 0, &server.any, sizeof(server)) < 0)
		die("ping");
}

/* For selftest.py, which knows each kind by its length. */
static int probe_self(int count)
{
	int listener = open_socket(SOCK_STREAM), writer = open_socket(SOCK_STREAM), reader;
	int sender = open_socket(SOCK_DGRAM), receiver = open_socket(SOCK_DGRAM), stray = open_socket(SOCK_DGRAM);
	int raw = socket(AF_INET, SOCK_RAW, IPPROTO_ICMP);
	struct timeval limit = { .tv_sec = TCP_SECONDS };

	if (bind(listener, &server.any, sizeof(server)) || listen(listener, 1) ||
	    connect(writer, &server.any, sizeof(server)) || (reader = accept(listener, NULL, NULL)) < 0 ||
	    bind(receiver, &server.any, sizeof(server)) || connect(sender, &server.any, sizeof(server)) ||
	    setsockopt(receiver, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit)))
		die("loopback");
	for (int i = 1; i <= count; i++) {
		pass(sender, receiver, 64, i);
		pass(writer, reader, 64, i);
		ping(raw, i);
	}
	close(receiver);
	for (int i = 1; i <= count; i++) {
		fill(65, i, ASK);
		if (sendto(stray, sent, 65, 0, &server.any, sizeof(server)) < 0)
			die("loopback");
	}
	return 0;
}

static int usage(void)
{
	fputs("usage: probe serve[-udp|-tcp]|reach-udp|reach-tcp|path|clock|self ADDRESS PORT [NUMBER...]\n"
	      "       probe find DEVICE MAC [FIRST COUNT]...\n", stderr);
	return 2;
}

int main(int argc, char **argv)
{
	int numbers[MAX_PROBES], count = argc - 4;

	if (count < 0 || count > MAX_PROBES)
		return usage();
	if (!strcmp(argv[1], "find"))
		return find_guest(argc - 2, argv + 2);
	if (inet_pton(AF_INET, argv[2], &server.v4.sin_addr) == 1)
		server.any.sa_family = AF_INET;
	else if (inet_pton(AF_INET6, argv[2], &server.v6.sin6_addr) == 1)
		server.any.sa_family = AF_INET6;
	else
		return usage();
	server.v4.sin_port = htons(atoi(argv[3]));	/* at the same place in both */
	for (int i = 0; i < count; i++) {
		numbers[i] = atoi(argv[4 + i]);
		if (numbers[i] < 1 || numbers[i] > MAX_SIZE)
			return usage();
	}
	if (!strncmp(argv[1], "serve", 5))
		return serve(!strstr(argv[1], "-tcp"), !strstr(argv[1], "-udp"));
	if (!strncmp(argv[1], "reach-", 6) && count == 1)
		return probe_reach(strstr(argv[1], "-tcp") ? SOCK_STREAM : SOCK_DGRAM, numbers[0]);
	if (!strcmp(argv[1], "clock") && count == 1)
		return probe_clock(numbers[0]);
	if (!strcmp(argv[1], "self") && count == 1)
		return probe_self(numbers[0]);
	if (strcmp(argv[1], "path"))
		return usage();
	probe_udp(numbers, count);
	probe_tcp(numbers, count);
	return 0;
}
