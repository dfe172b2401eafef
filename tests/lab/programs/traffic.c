// SPDX-License-Identifier: MIT
/*
 * An echo server, and a client that checks every byte that comes back.
 *
 *   traffic serve [md5|mptcp]      returns once it listens on ports 7000 to 7031 but for order.c's, UDP and TCP
 *   traffic CASE...                each is KIND,ADDRESS,PORT,COUNT,SIZE[,SIZE...]
 *
 * KIND is udp, gso (SIZE in datagrams of 1000), flood (one way, unchecked), stamps (UDP that prints
 * its SO_TIMESTAMPING times), tcp, or TCP with one of md5, mptcp, sendfile, zerocopy, nagle, paced,
 * more (each message ends in a segment without PSH) and tcpstamps.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <linux/errqueue.h>
#include <linux/net_tstamp.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <time.h>
#include <unistd.h>
#include <x86intrin.h>

#define FIRST_PORT	7000
#define PORTS		32
#define MOST		(4 << 20)
#define GSO_SIZE	1000

static unsigned char out[MOST], in[MOST + 4096];
static const char *kind = "", *label = "serve";
static int patience_ms = 20000;

static void fail(const char *what)
{
	fprintf(stderr, "%s: %s\n", label, what);
	exit(1);
}

static long must(long result)
{
	if (result < 0)
		fail(strerror(errno));
	return result;
}

static bool is(const char *name)
{
	return !strcmp(kind, name);
}

static void set(int sock, int level, int option, int value)
{
	must(setsockopt(sock, level, option, &value, sizeof(value)));
}

static int open_socket(int family, int type)
{
	int sock = must(socket(family, type, type == SOCK_STREAM && is("mptcp") ? IPPROTO_MPTCP : 0));
	struct tcp_md5sig key = { .tcpm_flags = TCP_MD5SIG_FLAG_PREFIX, .tcpm_keylen = 4, .tcpm_key = "test" };

	key.tcpm_addr.ss_family = family;
	if (type == SOCK_DGRAM)
		set(sock, SOL_SOCKET, SO_RCVBUFFORCE, 1 << 20);
	else if (!is("nagle"))
		set(sock, IPPROTO_TCP, TCP_NODELAY, 1);
	if (type == SOCK_STREAM && is("md5"))
		must(setsockopt(sock, IPPROTO_TCP, TCP_MD5SIG_EXT, &key, sizeof(key)));
	return sock;
}

static void echo_stream(int sock)
{
	for (ssize_t got; (got = read(sock, in, 1 << 18)) > 0;)
		must(write(sock, in, got));
	exit(0);
}

static void serve(void)
{
	struct pollfd socks[2 * PORTS];

	for (int i = 0; i < 2 * PORTS; i++) {
		struct sockaddr_in6 address = { AF_INET6, htons(FIRST_PORT + i / 2) };

		socks[i].fd = -1;
		if (FIRST_PORT + i / 2 == 7029 || FIRST_PORT + i / 2 == 7030)
			continue;
		socks[i] = (struct pollfd){ open_socket(AF_INET6, i % 2 ? SOCK_STREAM : SOCK_DGRAM), POLLIN };
		set(socks[i].fd, SOL_SOCKET, SO_REUSEADDR, i % 2);
		must(bind(socks[i].fd, (void *)&address, sizeof(address)));
		if (i % 2)
			must(listen(socks[i].fd, 8));
	}
	signal(SIGCHLD, SIG_IGN);
	must(daemon(0, 0));
	while (poll(socks, 2 * PORTS, -1) > 0) {
		for (int i = 0; i < 2 * PORTS; i++) {
			struct sockaddr_in6 peer;
			socklen_t size = sizeof(peer);

			if (socks[i].revents && i % 2) {
				int sock = accept(socks[i].fd, NULL, NULL);

				if (!fork())
					echo_stream(sock);
				close(sock);
			} else if (socks[i].revents) {
				ssize_t got = recvfrom(socks[i].fd, in, MOST, 0, (void *)&peer, &size);

				/* The last port only reads. */
				if (i / 2 < PORTS - 1)
					sendto(socks[i].fd, in, got, 0, (void *)&peer, size);
			}
		}
	}
}

static short await(int sock, short events)
{
	struct pollfd waiting = { sock, events };

	if (!must(poll(&waiting, 1, patience_ms)))
		fail("timed out");
	return waiting.revents;
}

/* Prints a stamp as the two TSC readings that it is known to lie between, given the TSC's rate. */
static void print_stamp(struct msghdr *message)
{
	static const char *const names[] = { "software", "scheduler", "ack" };
	const struct timespec *stamp = NULL;
	const char *name = "receive";
	uint64_t before, after;
	struct timespec now;

	for (struct cmsghdr *c = CMSG_FIRSTHDR(message); c; c = CMSG_NXTHDR(message, c)) {
		if (c->cmsg_level == SOL_SOCKET && c->cmsg_type == SCM_TIMESTAMPING)
			stamp = (void *)CMSG_DATA(c);
		else if (c->cmsg_level == SOL_IP && c->cmsg_type == IP_RECVERR)
			name = names[((struct sock_extended_err *)CMSG_DATA(c))->ee_info];
	}
	clock_gettime(CLOCK_REALTIME, &now);
	before = __rdtsc();
	clock_gettime(CLOCK_REALTIME, &now);
	after = __rdtsc();
	if (stamp)
		printf("%s %lu %lu %ld\n", name, before, after,
		       (now.tv_sec - stamp->tv_sec) * 1000000000 + now.tv_nsec - stamp->tv_nsec);
}

static ssize_t receive(int sock, void *into, size_t room, int flags)
{
	char control[256];
	struct iovec vector = { into, room };
	struct msghdr message = { NULL, 0, &vector, 1, control, sizeof(control) };
	ssize_t got = recvmsg(sock, &message, flags | MSG_DONTWAIT);

	if (got >= 0 && strstr(kind, "stamps"))
		print_stamp(&message);
	if (got >= 0 && flags & MSG_ERRQUEUE && is("zerocopy") &&
	    ((struct sock_extended_err *)CMSG_DATA(CMSG_FIRSTHDR(&message)))->ee_code == SO_EE_CODE_ZEROCOPY_COPIED)
		fail("the data was copied");
	return got;
}

/* A stamp comes with the frame as it left, which must end with our payload. */
static void drain_errors(int sock, size_t size)
{
	unsigned char frame[2048];

	for (ssize_t got; (got = receive(sock, frame, sizeof(frame), MSG_ERRQUEUE)) >= 0;)
		if (is("stamps") && ((size_t)got < size || memcmp(frame + got - size, out, size)))
			fail("wrong bytes in the error queue");
}

static void exchange_datagrams(int sock, size_t size)
{
	size_t each = is("gso") ? GSO_SIZE : size, done = 0;

	if (is("flood")) {
		send(sock, out, size, 0);
		return;
	}
	must(send(sock, out, size, 0));
	while (done < size) {
		short events = await(sock, POLLIN);

		if (events & POLLERR && is("stamps"))
			drain_errors(sock, size);
		if (!(events & POLLIN) && is("stamps"))
			continue;
		if ((size_t)must(receive(sock, in, sizeof(in), 0)) != each)
			fail("wrong length");
		/* Two links may change the order. */
		if (!memmem(out, size, in, each))
			fail("wrong bytes");
		done += each;
	}
}

static ssize_t offer(int sock, size_t sent, size_t size)
{
	if (is("sendfile")) {
		int file = must(memfd_create("", 0));
		ssize_t done = must(write(file, out + sent, size - sent < 65536 ? size - sent : 65536));

		done = sendfile(sock, file, &(off_t){ 0 }, done);
		close(file);
		return done;
	}
	if (is("nagle") || is("more"))
		size = size - sent > 100 ? sent + 100 : size;
	return send(sock, out + sent, size - sent, MSG_DONTWAIT | (is("zerocopy") ? MSG_ZEROCOPY : 0) |
		    (is("more") ? MSG_MORE | MSG_EOR : 0));
}

static void exchange_stream(int sock, size_t size)
{
	size_t sent = 0, done = 0;

	while (done < size) {
		short events = await(sock, sent < size ? POLLIN | POLLOUT : POLLIN);
		ssize_t moved;

		if (events & POLLERR)
			drain_errors(sock, size);
		if (events & POLLOUT && (moved = offer(sock, sent, size)) > 0) {
			sent += moved;
		} else if (events & (POLLIN | POLLHUP)) {
			moved = must(receive(sock, in + done, sizeof(in) - done, 0));
			if (!moved)
				fail("closed");
			done += moved;
		}
	}
	if (done != size || memcmp(in, out, size))
		fail("wrong bytes");
	if (is("tcpstamps") || is("zerocopy"))
		drain_errors(sock, size);
}

static void run_case(char *words)
{
	static uint64_t state;
	struct addrinfo hints = { .ai_flags = AI_NUMERICHOST }, *peer;
	char *address, *port;
	bool stream;
	int sock, count;

	state = state ?: __rdtsc();
	label = strdup(words);
	kind = strsep(&words, ",");
	address = strsep(&words, ",");
	port = strsep(&words, ",");
	count = atoi(strsep(&words, ","));
	stream = !is("udp") && !is("gso") && !is("flood") && !is("stamps");
	if (getaddrinfo(address, port, &hints, &peer))
		fail("bad address");
	sock = open_socket(peer->ai_family, stream ? SOCK_STREAM : SOCK_DGRAM);
	must(connect(sock, peer->ai_addr, peer->ai_addrlen));
	if (is("gso"))
		set(sock, SOL_UDP, UDP_SEGMENT, GSO_SIZE);
	if (is("zerocopy"))
		set(sock, SOL_SOCKET, SO_ZEROCOPY, 1);
	if (is("paced"))
		set(sock, SOL_SOCKET, SO_MAX_PACING_RATE, 100000);
	if (strstr(kind, "stamps"))
		set(sock, SOL_SOCKET, SO_TIMESTAMPING,
		    SOF_TIMESTAMPING_SOFTWARE | SOF_TIMESTAMPING_TX_SCHED | SOF_TIMESTAMPING_TX_SOFTWARE |
		    (stream ? SOF_TIMESTAMPING_TX_ACK : SOF_TIMESTAMPING_RX_SOFTWARE));
	while (words) {
		size_t size = atoi(strsep(&words, ","));

		for (int i = 0; i < count && size <= MOST; i++) {
			for (size_t at = 0; at < size; at += 8) {
				state = state * 6364136223846793005 + 1;
				memcpy(out + at, &(uint64_t){ state ^ state >> 32 }, 8);
			}
			/* Datagrams of one byte differ too. */
			out[0] = i;
			(stream ? exchange_stream : exchange_datagrams)(sock, size);
		}
	}
	close(sock);
}

int main(int argc, char **argv)
{
	if (getenv("PATIENCE_MS"))
		patience_ms = atoi(getenv("PATIENCE_MS"));
	if (argc > 1 && !strcmp(argv[1], "serve")) {
		kind = argv[2] ?: "";
		serve();
	}
	for (int i = 1; i < argc; i++)
		run_case(argv[i]);
	return 0;
}
