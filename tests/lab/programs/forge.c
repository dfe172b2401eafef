// SPDX-License-Identifier: MIT
/*
 * What a hostile guest might send to its own host, from a packet socket on eth0.
 *
 *   forge sound COUNT    UDP to port 7031 with well-formed capsules, each as long as can be
 *   forge broken COUNT   seeded nonsense: every header and capsule field cut, stretched and flipped
 */
#include <arpa/inet.h>
#include <linux/if_packet.h>
#include <linux/virtio_net.h>
#include <net/if.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define __packed __attribute__((packed))
#include "../../../kmod/capsule_format.h"

static struct {
	struct virtio_net_hdr offload;
	unsigned char bytes[4096];
} __packed frame;
static unsigned int length;

static int chance(int one_in)
{
	return rand() % one_in == 0;
}

static void put(const void *bytes, unsigned int count)
{
	memcpy(frame.bytes + length, bytes, count);
	length += count;
}

static void put16(unsigned int value)
{
	put(&(uint16_t){ htons(value) }, 2);
}

static void set16(unsigned int at, unsigned int value)
{
	memcpy(frame.bytes + at, &(uint16_t){ htons(value) }, 2);
}

/* Addressed to host-a's bridge, so that nothing leaves that host. */
static void put_frame(int broken, int depth)
{
	int six = broken && chance(3), tunnel = broken && !depth && chance(4);
	int protocol = tunnel || !broken ? 17 : (int[]){ 17, 6, six ? 58 : 1 }[rand() % 3];
	unsigned int ip, transport;

	put("\x52\x54\0\0\0\x01\x52\x54\0\0\0\x11", 12);
	while (broken && chance(5))
		put("\x81\0\0\0", 4);
	put16(six ? 0x86dd : 0x0800);
	ip = length;
	if (six) {
		put((char[40]){ 0x60, [6] = protocol, 64, 0xfd, [23] = 0x11, 0xfd, [39] = 1 }, 40);
		for (unsigned int next = ip + 6; chance(3); next = length - 8) {
			frame.bytes[next] = (int[]){ 0, 43, 44, 60 }[rand() % 4];
			put((char[8]){ protocol }, 8);
		}
	} else {
		put((char[20]){ 0x45, [4] = rand(), rand(), [8] = 64, protocol, [12] = 10, 0, 0, 11, 10, 0, 0, 1 }, 20);
	}
	transport = length;
	put16(protocol == 1 ? 0x0800 : protocol == 58 ? 0x8000 : 40000);
	put16(tunnel ? (int[]){ 4789, 6081 }[rand() % 2] : 7031);
	put((char[16]){ [8] = 0x50, 0x18 }, protocol == 6 ? 16 : 4);
	if (tunnel) {
		put((char[8]){ chance(2) ? 8 : 0, 0, 0x65, 0x58 }, 8);
		put_frame(broken, 1);
	}
	for (int left = tunnel ? 0 : broken ? rand() % 300 : 32; left; left--)
		frame.bytes[length++] = rand();
	set16(ip + (six ? 4 : 2), length - ip - (six ? 40 : 0));
	if (protocol == 17)
		set16(transport + 4, length - transport);
}

static void put_capsule(int broken)
{
	unsigned int count = broken ? rand() % (chance(8) ? 100 : 17) : TC_CAPSULE_STAMPS;
	__u64 stamps[100];

	for (unsigned int i = 0; i < count; i++)
		stamps[i] = tc_stamp_pack(broken && chance(50) ? rand() : 0, broken ? rand() : 2, rand());
	tc_capsule_write((void *)(frame.bytes + length), broken ? rand() % 64 : rand(), broken ? rand() % 17 : 0,
			 broken ? rand() % 4 : 3, rand(), stamps, count);
	length += tc_capsule_size(count);
}

static void damage(void)
{
	while (chance(2))
		frame.bytes[12 + rand() % (chance(2) ? length - 12 : 50)] ^= 1 << rand() % 8;
	if (chance(5))
		length = 14 + rand() % (length - 13);
	if (chance(8))
		length += rand() % 500;
	if (chance(4))
		frame.offload = (struct virtio_net_hdr){
			.flags = VIRTIO_NET_HDR_F_NEEDS_CSUM, .csum_start = rand() % length, .csum_offset = rand() % 20,
		};
}

int main(int argc, char **argv)
{
	struct sockaddr_ll device = { AF_PACKET, .sll_ifindex = if_nametoindex("eth0") };
	int sock = socket(AF_PACKET, SOCK_RAW, 0), sent = 0, broken;

	if (argc != 3 || setsockopt(sock, SOL_PACKET, PACKET_VNET_HDR, &(int){ 1 }, sizeof(int)) ||
	    bind(sock, (void *)&device, sizeof(device)))
		return 1;
	broken = !strcmp(argv[1], "broken");
	for (int left = atoi(argv[2]); left; left--) {
		length = 0;
		frame.offload = (struct virtio_net_hdr){};
		put_frame(broken, 0);
		put_capsule(broken);
		if (broken)
			damage();
		sent += send(sock, &frame, sizeof(frame.offload) + length, 0) > 0;
	}
	printf("%d\n", sent);
	return 0;
}
