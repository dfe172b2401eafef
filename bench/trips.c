// SPDX-License-Identifier: MIT
/*
 * Traffic that times itself with the TSC, which in a counted lab counts instructions.
 *
 *   trips serve ADDRESS PORT            answer on this UDP and TCP port, in the background
 *   trips udp|tcp ADDRESS PORT COUNT    64-byte requests and replies
 *   trips large ADDRESS PORT COUNT      the same over UDP with 1,200 bytes
 *   trips flows ADDRESS PORT COUNT      as udp, but from 1,000 ports in turn
 *   trips bulk ADDRESS PORT COUNT       megabytes over TCP, each answered by 64 bytes
 *   trips taps TAPS PORT COUNT          datagrams written to so many new taps in turn, and dropped by IP
 *
 * Prints the TSC's ticks for each, one to a line. A third as many go first, uncounted.
 */
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/ethernet.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <x86intrin.h>

#define MESSAGE		64
#define LARGE		1200
#define BULK		(1 << 20)
#define FLOWS		1000
#define MAX_TAPS	256
#define EXIT_SILENT	3

static char buffer[BULK];
static int peers[FLOWS], peer_count = 1, taps[MAX_TAPS], tap_count;
static size_t request = MESSAGE, reply = MESSAGE;

static struct __attribute__((packed)) {
	struct ether_header ethernet;
	struct iphdr ip;
	struct udphdr udp;
	char payload[MESSAGE];
} frame;

static long must(long result, const char *what)
{
	if (result < 0)
		err(errno == EAGAIN || errno == EHOSTUNREACH ? EXIT_SILENT : EXIT_FAILURE, "%s", what);
	return result;
}

static const struct addrinfo *address_of(const char *host, const char *port)
{
	struct addrinfo *found;

	if (getaddrinfo(host, port, &(struct addrinfo){ .ai_flags = AI_NUMERICHOST }, &found))
		errx(EXIT_FAILURE, "%s %s: no address and port", host, port);
	return found;
}

static int open_socket(int family, int type)
{
	int file = must(socket(family, type, 0), "socket"), on = 1;

	if (type == SOCK_STREAM)
		must(setsockopt(file, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)), "TCP_NODELAY");
	return file;
}

static void answer_datagrams(int file)
{
	for (;;) {
		struct sockaddr_in6 from;
		socklen_t size = sizeof(from);
		long length = must(recvfrom(file, buffer, LARGE, 0, (void *)&from, &size), "recvfrom");

		must(sendto(file, buffer, length, 0, (void *)&from, size), "sendto");
	}
}

/* A connection opens with the size of its requests. */
static void answer_streams(int listener)
{
	for (;;) {
		int file = must(accept(listener, NULL, NULL), "accept");

		if (recv(file, &request, sizeof(request), MSG_WAITALL) == sizeof(request) && request <= BULK)
			while (recv(file, buffer, request, MSG_WAITALL) == (long)request)
				must(send(file, buffer, MESSAGE, 0), "send");
		close(file);
	}
}

static void serve(const struct addrinfo *at)
{
	int udp = open_socket(at->ai_family, SOCK_DGRAM), tcp = open_socket(at->ai_family, SOCK_STREAM);

	must(bind(udp, at->ai_addr, at->ai_addrlen), "bind");
	must(bind(tcp, at->ai_addr, at->ai_addrlen), "bind");
	must(listen(tcp, 1), "listen");
	must(daemon(0, 0), "daemon");
	if (must(fork(), "fork"))
		answer_datagrams(udp);
	answer_streams(tcp);
}

static int dial(int type, const struct addrinfo *to)
{
	struct timeval patience = { .tv_usec = 300000 };
	int peer = open_socket(to->ai_family, type);

	must(setsockopt(peer, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)), "SO_RCVTIMEO");
	must(connect(peer, to->ai_addr, to->ai_addrlen), "connect");
	if (type == SOCK_STREAM)
		must(send(peer, &request, sizeof(request), 0), "send");
	return peer;
}

static void round_trip(int number)
{
	int peer = peers[number % peer_count];

	memcpy(buffer, &number, sizeof(number));
	must(send(peer, buffer, request, 0), "send");
	if (must(recv(peer, buffer, reply, 0), "no reply") != (long)reply)
		errx(EXIT_FAILURE, "a reply of the wrong size");
}

static void open_taps(int count, int port)
{
	int control = open_socket(AF_INET, SOCK_DGRAM);

	if (count < 1 || count > MAX_TAPS)
		errx(EXIT_FAILURE, "give from 1 to %d taps", MAX_TAPS);
	for (tap_count = 0; tap_count < count; tap_count++) {
		struct ifreq device = { .ifr_name = "bench%d", .ifr_flags = IFF_TAP | IFF_NO_PI };

		taps[tap_count] = must(open("/dev/net/tun", O_RDWR), "/dev/net/tun");
		must(ioctl(taps[tap_count], TUNSETIFF, &device), "TUNSETIFF");
		device.ifr_flags = IFF_UP;
		must(ioctl(control, SIOCSIFFLAGS, &device), "SIOCSIFFLAGS");
	}
	frame.ethernet = (struct ether_header){ { 2 }, { 2, 1 }, htons(ETHERTYPE_IP) };
	frame.ip = (struct iphdr){ .version = 4, .ihl = 5, .ttl = 1, .protocol = IPPROTO_UDP,
				   .tot_len = htons(sizeof(frame) - sizeof(frame.ethernet)) };
	frame.udp = (struct udphdr){ .dest = htons(port), .len = htons(sizeof(frame.udp) + MESSAGE) };
}

static void write_frame(int number)
{
	frame.ip.id = number;
	must(write(taps[number % tap_count], &frame, sizeof(frame)), "write");
}

int main(int argc, char **argv)
{
	void (*step)(int) = round_trip;
	unsigned long long *times;
	int count, warm_up;

	if (argc == 4 && !strcmp(argv[1], "serve"))
		serve(address_of(argv[2], argv[3]));
	if (argc != 5 || (count = atoi(argv[4])) < 1)
		errx(EXIT_FAILURE, "usage: trips serve ADDRESS PORT | KIND ADDRESS PORT COUNT | taps TAPS PORT COUNT");
	if (!strcmp(argv[1], "bulk"))
		request = BULK;
	if (!strcmp(argv[1], "large"))
		request = reply = LARGE;
	if (!strcmp(argv[1], "flows"))
		peer_count = FLOWS;
	if (!strcmp(argv[1], "taps")) {
		open_taps(atoi(argv[2]), atoi(argv[3]));
		step = write_frame;
	} else {
		const struct addrinfo *to = address_of(argv[2], argv[3]);
		int type = strcmp(argv[1], "tcp") && strcmp(argv[1], "bulk") ? SOCK_DGRAM : SOCK_STREAM;

		for (int i = 0; i < peer_count; i++)
			peers[i] = dial(type, to);
	}
	warm_up = count / 3;
	times = malloc((warm_up + count + 1) * sizeof(*times));
	if (!times)
		err(EXIT_FAILURE, "malloc");
	for (int i = 0; i < warm_up + count; i++) {
		times[i] = __rdtsc();
		step(i);
	}
	times[warm_up + count] = __rdtsc();
	for (int i = warm_up; i < warm_up + count; i++)
		printf("%llu\n", times[i + 1] - times[i]);
	return 0;
}
