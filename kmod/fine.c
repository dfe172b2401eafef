// SPDX-License-Identifier: GPL-2.0-only
/*
 * Some of these points come before a packet has the headers that the filter
 * needs. Their stamps wait in a prelude, which belongs to the thread or to the
 * CPU's softirq, until the same skb or socket reaches a point that decides.
 */
#include <linux/ctype.h>
#include <linux/uaccess.h>

#include "fine.h"
#include "receive.h"
#include "socket.h"
#include "tcp.h"

#define TC_PRELUDE_STAMPS	(5 + TC_MAX_PROBES)	/* one for each point that can come early */

struct tc_prelude {
	unsigned int count;
	struct {
		const void *key;	/* an skb or a socket; only compared */
		u64 tsc;
		u8 point;
	} stamps[TC_PRELUDE_STAMPS];
};

/* What this CPU is in the middle of, with bottom halves off. */
struct tc_fine_cpu {
	struct tc_prelude prelude;
	const struct sk_buff *sent;
	u64 sent_id;
	const struct sock *enqueued;	/* the socket that is about to wake its reader */
	u64 enqueued_id;
	bool waking;
	bool probing;
};

static struct tc_slots tc_preludes __read_mostly;
static DEFINE_PER_CPU(struct tc_fine_cpu, tc_fine_cpu);
static char tc_probe_names[TC_MAX_PROBES][TC_NAME_LEN];
struct tc_hook tc_probe_hooks[TC_MAX_PROBES + 1];

static struct tc_prelude *tc_prelude(void)
{
	if (in_task())
		return tc_slots_get(&tc_preludes, current);
	return hardirq_count() || in_nmi() ? NULL : this_cpu_ptr(&tc_fine_cpu.prelude);
}

/* A point that comes again replaces its own last stamp and no other. The stamps stay in order of time. */
static void tc_prelude_add(const void *key, u8 point)
{
	struct tc_prelude *prelude = tc_prelude();
	unsigned int i, count, kept = 0;

	if (!prelude)
		return;
	count = min_t(unsigned int, READ_ONCE(prelude->count), TC_PRELUDE_STAMPS);
	/* TCP makes the skb after this point, so whatever is here was for another. */
	if (point == TC_POINT_TCP_TRANSMIT)
		count = 0;
	for (i = 0; i < count && kept < TC_PRELUDE_STAMPS - 1; i++)
		if (prelude->stamps[i].point != point)
			prelude->stamps[kept++] = prelude->stamps[i];
	prelude->stamps[kept].key = key;
	prelude->stamps[kept].tsc = tc_now();
	prelude->stamps[kept].point = point;
	prelude->count = kept + 1;
}

void tc_prelude_flush(const struct sk_buff *skb, struct tc_flight *flight)
{
	struct tc_prelude *prelude = tc_prelude();
	unsigned int i, count;

	if (!prelude)
		return;
	count = min_t(unsigned int, READ_ONCE(prelude->count), TC_PRELUDE_STAMPS);
	for (i = 0; flight && i < count; i++) {
		const void *key = prelude->stamps[i].key;

		/* A stamp from before the send was for an earlier user of the address. */
		if ((key == skb || key == skb->sk) && prelude->stamps[i].tsc >= flight->last)
			tc_flight_stamp(flight, prelude->stamps[i].point, prelude->stamps[i].tsc,
					tc_thread(), 0, 0);
	}
	prelude->count = 0;
}

static void tc_on_skb(const struct tc_hook *hook, const struct pt_regs *regs)
{
	struct tc_flight *flight = tc_flight_find(tc_argument(regs, hook->argument));

	if (flight && flight->state != TC_FLIGHT_SENT)
		tc_flight_stamp_now(flight, hook->points[0]);
}

static void tc_on_skb_pointer(const struct tc_hook *hook, const struct pt_regs *regs)
{
	struct tc_flight *flight = tc_flight_find(*(struct sk_buff **)tc_argument(regs, 1));

	if (flight)
		tc_flight_stamp_now(flight, hook->points[0]);
}

/* Forwarded and tunnelled packets pass these functions too, and already have a leg. */
static void tc_on_output(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct sk_buff *skb = tc_argument(regs, hook->argument);
	struct tc_flight *flight = skb->skb_iif || skb->encapsulation ? tc_flight_find(skb) : NULL;

	if (flight)
		tc_flight_stamp_now(flight, hook->points[0]);
	else
		tc_prelude_add(skb, hook->points[0]);
}

/* For a function that has the socket, or an skb whose headers are not built. */
static void tc_on_early(const struct tc_hook *hook, const struct pt_regs *regs)
{
	tc_prelude_add(tc_argument(regs, 1), hook->points[0]);
}

/* The entry may have outlived its skb. This reads through no pointer that could fault. */
static bool tc_probe_sees(const struct tc_flight *flight, const struct sk_buff *skb)
{
	const unsigned char *head;
	u64 word;

	return !copy_from_kernel_nofault(&head, &skb->head, sizeof(head)) &&
	       !copy_from_kernel_nofault(&word, head + flight->network, sizeof(word)) &&
	       head == flight->head && word == flight->network_word;
}

/* The argument is a key. Only one that a default point has seen as an skb is looked into. */
static void tc_on_probe(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const void *skb = tc_argument(regs, hook->argument);
	struct tc_flight *flight;

	if (!skb || in_nmi() || this_cpu_xchg(tc_fine_cpu.probing, true))
		return;
	flight = tc_slots_find(&tc_flights, skb);
	if (flight && flight->state != TC_FLIGHT_SENT && tc_probe_sees(flight, skb))
		tc_flight_stamp_now(flight, hook->points[0]);
	else
		tc_prelude_add(skb, hook->points[0]);
	this_cpu_write(tc_fine_cpu.probing, false);
}

static void tc_on_syscall(const struct tc_hook *hook, const struct pt_regs *regs)
{
	struct tc_sender *sender = tc_slots_get(&tc_senders, current);

	if (sender) {
		sender->entered = tc_now();
		sender->number = task_pt_regs(current)->orig_ax;
	}
}

static void tc_on_napi_poll(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct napi_struct *napi = tc_argument(regs, 1);
	struct tc_napi *state = tc_napi_of(napi->napi_id);

	if (state)
		state->poll = tc_now();
}

void tc_fine_sent(struct tc_flight *flight, const struct sk_buff *skb)
{
	flight->state = TC_FLIGHT_SENT;
	__this_cpu_write(tc_fine_cpu.sent, skb);
	__this_cpu_write(tc_fine_cpu.sent_id, flight->id);
}

/* The skb may have been freed. */
TC_HANDLER(tc_on_driver_return, (void *hook, const struct sk_buff *skb), (hook, skb))
{
	if (__this_cpu_read(tc_fine_cpu.sent) != skb)
		return;
	__this_cpu_write(tc_fine_cpu.sent, NULL);
	tc_leg_stamp(__this_cpu_read(tc_fine_cpu.sent_id), TC_POINT_DRIVER_RETURN, tc_now(), tc_thread(), 0);
}

static void tc_fine_completed(const struct sk_buff *skb)
{
	struct tc_flight *flight = tc_slots_find(&tc_flights, skb);

	if (flight && flight->state == TC_FLIGHT_SENT) {
		tc_leg_stamp(flight->id, TC_POINT_TRANSMIT_COMPLETE, tc_now(), tc_thread(), 0);
		tc_flight_end(flight, skb);
	}
}

TC_HANDLER(tc_on_consume, (void *hook, const struct sk_buff *skb), (hook, skb))
{
	tc_fine_completed(skb);
}

/* Newer kernels hand another CPU's skb back to it here, and consume it only there and later. */
static void tc_on_napi_consume(const struct tc_hook *hook, const struct pt_regs *regs)
{
	if (tc_argument(regs, 1))
		tc_fine_completed(tc_argument(regs, 1));
}

void tc_fine_enqueued(const struct tc_flight *flight, const struct sock *sk)
{
	__this_cpu_write(tc_fine_cpu.enqueued, sk);
	__this_cpu_write(tc_fine_cpu.enqueued_id, flight->id);
}

/* If the socket has a sleeper, the next wake-up from this context is its reader's. */
static void tc_on_data_ready(const struct tc_hook *hook, const struct pt_regs *regs)
{
	struct tc_fine_cpu *cpu = this_cpu_ptr(&tc_fine_cpu);
	struct sock *sk = tc_argument(regs, 1);
	struct socket_wq *queue;

	if (cpu->enqueued != sk || cpu->waking)
		cpu->enqueued_id = 0;
	cpu->enqueued = sk;
	rcu_read_lock();
	queue = rcu_dereference(sk->sk_wq);
	/* No barrier: missing a sleeper that is just arriving costs only a stamp. */
	cpu->waking = queue && waitqueue_active(&queue->wait) && softirq_count();
	rcu_read_unlock();
	if (!cpu->waking)
		cpu->enqueued = NULL;
}

TC_HANDLER(tc_on_waking, (void *hook, struct task_struct *task), (hook, task))
{
	struct tc_fine_cpu *cpu = this_cpu_ptr(&tc_fine_cpu);

	if (!cpu->waking || hardirq_count())
		return;
	if (softirq_count() && cpu->enqueued_id)
		tc_leg_stamp(cpu->enqueued_id, TC_POINT_READER_WOKEN, tc_now(), task->pid, 0);
	else if (softirq_count() && cpu->enqueued)
		tc_tcp_woken(cpu->enqueued, task->pid);
	cpu->waking = false;
	cpu->enqueued = NULL;
}

/* An epoll with no sleeper wakes no one, and a later wake-up must not pass for the reader's. */
TC_HANDLER(tc_on_softirq_exit, (void *hook, unsigned int vector), (hook, vector))
{
	__this_cpu_write(tc_fine_cpu.waking, false);
}

#define TC_FINE(function, takes, handler, n, point, ...) \
	TC_FUNCTION(function, takes, handler, FINE, .argument = n, .points = { TC_POINT_##point }, __VA_ARGS__)

struct tc_hook tc_fine_hooks[] = {
	TC_FINE("__x64_sys_sendto", "-", tc_on_syscall, 0, SYSCALL_ENTER),
	TC_FINE("__x64_sys_sendmsg", "-", tc_on_syscall, 0, SYSCALL_ENTER),
	TC_FINE("__x64_sys_sendmmsg", "-", tc_on_syscall, 0, SYSCALL_ENTER),
	TC_FINE("__x64_sys_write", "-", tc_on_syscall, 0, SYSCALL_ENTER),
	TC_FINE("__x64_sys_writev", "-", tc_on_syscall, 0, SYSCALL_ENTER),
	TC_FINE("udp_send_skb", "~sk_buff", tc_on_early, 1, SOCKET_COPIED),
	TC_FINE("udp_v6_send_skb", "~sk_buff", tc_on_early, 1, SOCKET_COPIED, .module = "ipv6"),
	TC_FINE("__tcp_transmit_skb", "~sock", tc_on_early, 1, TCP_TRANSMIT),
	TC_FINE("__ip_local_out", "_,_,sk_buff", tc_on_output, 3, IP_BUILT),
	TC_FINE("__ip6_local_out", "_,_,sk_buff", tc_on_output, 3, IP_BUILT),
	TC_FINE("ip_output", "_,_,sk_buff", tc_on_output, 3, IP_LOCAL_OUT),
	TC_FINE("ip6_output", "_,_,sk_buff", tc_on_output, 3, IP_LOCAL_OUT, .module = "ipv6"),
	TC_FINE("ip_finish_output", "_,_,sk_buff", tc_on_output, 3, IP_POST_ROUTING),
	TC_FINE("ip6_finish_output", "_,_,sk_buff", tc_on_output, 3, IP_POST_ROUTING, .module = "ipv6"),
	TC_TRACEPOINT("net_dev_xmit", "~sk_buff", tc_on_driver_return, FINE, .points = { TC_POINT_DRIVER_RETURN }),
	TC_TRACEPOINT("consume_skb", "~sk_buff", tc_on_consume, FINE, .points = { TC_POINT_TRANSMIT_COMPLETE }),
	TC_FUNCTION("napi_consume_skb", "~sk_buff", tc_on_napi_consume, FINE),
	TC_FINE("__napi_poll", "napi_struct", tc_on_napi_poll, 1, NAPI_POLL),
	TC_FINE("br_handle_frame", "sk_buff*", tc_on_skb_pointer, 1, BRIDGE_RECEIVE, .module = "bridge"),
	TC_FINE("ovs_vport_receive", "_,sk_buff", tc_on_skb, 2, OVS_RECEIVE, .module = "openvswitch"),
	TC_FINE("ip_forward", "sk_buff", tc_on_skb, 1, IP_FORWARD),
	TC_FINE("ip6_forward", "sk_buff", tc_on_skb, 1, IP_FORWARD, .module = "ipv6"),
	TC_FINE("ip_rcv_core", "sk_buff", tc_on_skb, 1, IP_RECEIVE),
	TC_FINE("ip6_rcv_core", "sk_buff", tc_on_skb, 1, IP_RECEIVE, .module = "ipv6"),
	TC_FINE("udp_rcv", "sk_buff", tc_on_skb, 1, UDP_RECEIVE),
	TC_FINE("udpv6_rcv", "sk_buff", tc_on_skb, 1, UDP_RECEIVE, .module = "ipv6"),
	TC_FINE("tcp_v4_rcv", "sk_buff", tc_on_skb, 1, TCP_RECEIVE),
	TC_FINE("tcp_v6_rcv", "sk_buff", tc_on_skb, 1, TCP_RECEIVE, .module = "ipv6"),
	TC_FINE("tcp_add_backlog", "_,sk_buff", tc_on_skb, 2, SOCKET_BACKLOG),
	TC_TRACEPOINT("softirq_exit", "-", tc_on_softirq_exit, FINE),
	TC_TRACEPOINT("sched_waking", "task_struct", tc_on_waking, FINE),
	TC_FINE("sock_def_readable", "sock", tc_on_data_ready, 1, READER_WOKEN),
	{}
};

static bool tc_is_symbol(const char *name)
{
	size_t i, length = strnlen(name, TC_NAME_LEN);

	for (i = 0; i < length; i++)
		if (!isalnum(name[i]) && name[i] != '_')
			return false;
	return length && length < TC_NAME_LEN;
}

int tc_fine_start(const struct tc_config *config)
{
	unsigned int i;
	int cpu;

	tc_slots_clear(&tc_preludes);
	for_each_possible_cpu(cpu)
		memset(per_cpu_ptr(&tc_fine_cpu, cpu), 0, sizeof(struct tc_fine_cpu));
	memset(tc_probe_hooks, 0, sizeof(tc_probe_hooks));
	for (i = 0; i < TC_MAX_PROBES && config->probes[i].argument; i++) {
		if (config->probes[i].argument > 6 || !tc_is_symbol(config->probes[i].function))
			return -EINVAL;
		memcpy(tc_probe_names[i], config->probes[i].function, TC_NAME_LEN);
		tc_probe_hooks[i] = (struct tc_hook)TC_FUNCTION(tc_probe_names[i], NULL, tc_on_probe, PROBE,
			.argument = config->probes[i].argument, .points = { TC_POINT_PROBE + i });
	}
	return 0;
}

int tc_fine_init(void)
{
	return tc_slots_init(&tc_preludes, tc_sizes.threads / 4, sizeof(struct tc_prelude), HZ);
}

void tc_fine_uninit(void)
{
	tc_slots_uninit(&tc_preludes);
}
