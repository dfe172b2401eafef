/* SPDX-License-Identifier: ((GPL-2.0-only WITH Linux-syscall-note) OR MIT) */
/*
 * What the modules and the recorder share. docs/capture-format.md gives the
 * meaning of each record's fields.
 *
 * The reader opens /proc/timecapsule/rings, which only one may hold, maps each
 * CPU's ring at offset cpu * TC_RING_STRIDE, and issues TC_IOC_START. A ring
 * is one page with struct tc_ring_page, then the records. To drain it: load
 * head with acquire, copy the records from tail up to head (each index modulo
 * size), store tail with release. poll() says readable when a ring is a
 * quarter full or a trigger has fired. Closing the file stops the recording.
 *
 * Before it starts, the reader should answer each hook line of the status file
 * with TC_IOC_CHECK. After the first answer, only allowed hooks are attached.
 * When a module arrives with hooks that have no answer, `unchecked` goes up in
 * the first ring's page, and poll() says readable.
 *
 * With TC_GROUP_STACKS, the reader issues TC_IOC_TEND at least once a second.
 * That names the functions on new stacks, and ends an alert that has run out.
 *
 * With slow_ns the recording is always on. Each CPU's ring then holds evidence:
 * it overwrites its oldest records, and the reader leaves its tail alone. Once
 * started, the reader maps a second ring at TC_SLOW_RING past the first, and
 * drains that. It holds the slow legs, and its page has no counters or hits.
 * TC_IOC_TAKE gives the histograms' rows since the last time, and their number.
 */
#ifndef TC_ABI_H
#define TC_ABI_H

#include <linux/filter.h>
#include <linux/ioctl.h>
#include <linux/types.h>

#define TC_VERSION	"0.1.0"
#define TC_ABI		1
#define TC_KEYS		2	/* how keys are made; nodes must agree */
#define TC_RING_STRIDE	(1ULL << 31)
#define TC_SLOW_RING	(TC_RING_STRIDE / 2)
#define TC_SLOW_RECORDS	4096
#define TC_MAX_ARMED	64
#define TC_MAX_PROBES	16
#define TC_MAX_LIFTED	16
#define TC_MAX_STAMPING	16
#define TC_MAX_CPUS	8192
#define TC_MAX_COUNTERS	64
#define TC_MAX_SAMPLE	1000000
#define TC_NAME_LEN	64
#define TC_SAFE_MTU	1280
#define TC_MIN_LATE_NS	50000
#define TC_MAX_LATE_NS	1000000000
#define TC_MIN_SLOW_NS	1000

struct tc_record {
	__u64 tsc;
	__u64 id;
	__u8 type;
	__u8 point;
	__u16 a;
	__u32 b;
	__u64 c;
};

enum tc_record_type {
	TC_RECORD_STAMP = 1,
	TC_RECORD_BEGIN,
	TC_RECORD_REWRITE,
	TC_RECORD_PART,
	TC_RECORD_FORK,
	TC_RECORD_CARRIED,
	TC_RECORD_SOCKET,
	TC_RECORD_EVENT,
	TC_RECORD_NAME,
};

enum tc_name_kind {
	TC_NAME_TASK = 1, TC_NAME_REASON, TC_NAME_PLACE, TC_NAME_FLOW, TC_NAME_CALLERS, TC_NAME_STACK, TC_NAME_FRAME,
	TC_NAME_CGROUP,
};

enum tc_mode { TC_MODE_KERNEL, TC_MODE_USER, TC_MODE_GUEST, TC_MODE_SOFTIRQ, TC_MODE_INTERRUPT };
#define TC_MODE_IRQS_OFF	0x10
#define TC_MODE_SOFTIRQS_OFF	0x20
#define TC_MODE_UNPREEMPTED	0x40

enum tc_exit_reason {
	TC_EXIT_PORT, TC_EXIT_MMIO, TC_EXIT_MSR, TC_EXIT_CPUID, TC_EXIT_HYPERCALL, TC_EXIT_PAGE_FAULT, TC_EXIT_USER,
	TC_EXIT_REASONS = 8,
};

#define TC_LEG_LOCAL		0x001
#define TC_LEG_CAPSULE		0x002
#define TC_LEG_FULL		0x004
#define TC_LEG_RETRANSMIT	0x008
#define TC_LEG_COVER		0x010
#define TC_LEG_GSO		0x020
#define TC_LEG_FRAGMENT		0x040
#define TC_LEG_FORK		0x080
#define TC_LEG_ECHO_REPLY	0x100
#define TC_LEG_BUSY_POLL	0x200
#define TC_LEG_SYN		0x400
#define TC_LEG_RESET		0x800
#define TC_LEG_HELD_SHIFT	12
#define TC_LEG_SYN_ACK		0x8000	/* beside TC_LEG_SYN */

enum tc_held { TC_HELD_NOT, TC_HELD_CWND, TC_HELD_RWND, TC_HELD_PACING, TC_HELD_NAGLE, TC_HELD_OTHER };

enum tc_room { TC_ROOM_NONE, TC_ROOM_LAST, TC_ROOM_FULL };

/* Counters keep their order: new ones go at the end. docs/kernel.md explains them. */
#define TC_COUNTERS(X) \
	X(legs) X(forks) X(table_full) X(expired) X(throttled) X(triggers) \
	X(capsules_sent) X(capsules_lifted) X(capsules_invalid) X(capsules_foreign) \
	X(no_room) X(no_memory) X(keyed_gso) X(keyed_fragment) X(keyed_tcp) X(keyed_unsafe) \
	X(context_full) X(batch_full) X(crowded) X(displaced) X(keyed_order) X(lifted_early) \
	X(searches) X(wakeups) X(stacks_skipped) X(frames_full) \
	X(stamps_asked) X(stamps_busy) X(stamps_unasked) \
	X(settled) X(slow_legs) X(slow_written) X(stamps_unheld) X(segments_uncounted)

#define TC_COUNTER_INDEX(name) TC_COUNTER_##name,
enum tc_counter { TC_COUNTERS(TC_COUNTER_INDEX) TC_COUNTER_COUNT };

struct tc_ring_page {
	__u64 head;		/* records written */
	__u64 lost;		/* records that found the ring full */
	__u64 size;		/* in records, a power of two */
	__u64 stopped;		/* set once no more records can come */
	__u64 unchecked;
	__u64 reserved0[11];
	__u64 tail;		/* the reader's */
	__u64 reserved1[15];
	__u64 counters[TC_MAX_COUNTERS];
	__u64 hits[256];	/* by point */
};

struct tc_config {
	__u32 abi;
	__u32 groups;		/* TC_GROUP_* */
	__u32 sample;
	__u32 carry;		/* enum tc_room: a cap for every device */
	__u32 path_mtu;
	__u32 ifindex;		/* these four narrow the filter; 0 (-1 for the fd) for all */
	__u32 netns;
	__u32 pid;
	__s32 cgroup_fd;
	__u32 filter_len;
	__u64 filter;		/* address of struct sock_filter[filter_len], for DLT_RAW */
	__u64 count;		/* packets to pick; 0 for no limit */
	__u64 trigger_ns;
	struct {
		__u32 ifindex;	/* in the caller's namespace; 0 ends the list */
		__u32 room;	/* TC_ROOM_NONE picks by the device's kind */
	} armed[TC_MAX_ARMED];
	struct {
		char function[TC_NAME_LEN];
		__u32 argument;	/* from 1; 0 ends the list */
		__u32 reserved;
	} probes[TC_MAX_PROBES];
	__u64 sched_cpus;	/* address of a bitmap of TC_MAX_CPUS bits; 0 for all */
	__u64 lifted;		/* address of struct in6_addr[lifted_count], IPv4 as ::ffff:a.b.c.d */
	__u32 lifted_count;
	__s32 vhost_work;	/* from wait to work in struct vhost_poll, in bytes; 0 if unknown */
	__u64 late_ns;		/* for TC_GROUP_STACKS */
	__u64 stamping;		/* address of struct tc_stamping[stamping_count], for TC_GROUP_HARDWARE */
	__u64 stamping_count;
	__u64 slow_ns;		/* 0 to write every leg */
	__u64 reserved[1];	/* zeros */
};

/* Whether to ask a NIC for transmit stamps. ALONE: until something else does. */
enum tc_ask { TC_ASK_NEVER, TC_ASK_ALONE, TC_ASK_ALWAYS };

struct tc_stamping {
	__u32 ifindex;		/* in the caller's namespace */
	__u32 ask;
};

/* A reading of a NIC's clock, which becomes a nic.clock event. */
struct tc_nic_clock {
	__u64 tsc;
	__u64 error;		/* in ticks, either way */
	__u64 ns;
	__u64 ifindex;
};

/* Whether this kernel's function or tracepoint takes what a hook expects. */
struct tc_check {
	char name[TC_NAME_LEN];
	char takes[TC_NAME_LEN];
	char module[TC_NAME_LEN];	/* the answer lapses when this comes or goes */
	__u32 allowed;
};

#define TC_BOUNDS	48
#define TC_ROWS		2048	/* the most that one CPU has */

/* A histogram's bucket ends at this many ns: six steps in a decade, from 100 ns to 7 s. One more has no end. */
static inline __u64 tc_bound_ns(unsigned int bucket)
{
	static const __u16 steps[] = { 100, 150, 200, 300, 500, 700 };
	__u64 ns = steps[bucket % 6];

	for (; bucket >= 6; bucket -= 6)
		ns *= 10;
	return ns;
}

/* One CPU's histogram of one segment, for one VM. */
struct tc_row {
	__u64 key;		/* the number of the VM's device or 0, << 16 | first point << 8 | second point */
	__u64 sum;		/* these two in ticks */
	__u64 max;
	__u32 counts[TC_BOUNDS + 1];
	__u32 reserved[9];
};

struct tc_take {
	__u64 rows;		/* address of struct tc_row[TC_ROWS for each ring] */
};

#define TC_IOC_START	_IOW(0xc7, 1, struct tc_config)
#define TC_IOC_STOP	_IO(0xc7, 2)
#define TC_IOC_CHECK	_IOW(0xc7, 3, struct tc_check)
#define TC_IOC_TEND	_IO(0xc7, 4)
#define TC_IOC_CLOCK	_IOW(0xc7, 5, struct tc_nic_clock)
#define TC_IOC_TAKE	_IOW(0xc7, 6, struct tc_take)

#endif
