// SPDX-License-Identifier: GPL-2.0-only
#include "fine.h"
#include "leg.h"
#include "napi.h"
#include "prelude.h"
#include "sender.h"
#include "stamp.h"
#include "tcp.h"

/* What this CPU is in the middle of, with bottom halves off. */
struct tc_fine_cpu {
	const struct sk_buff *sent;
	u64 sent_id;
	const struct sock *enqueued;	/* the socket that is about to wake its reader */
	u64 enqueued_id;
	bool waking;
};

static DEFINE_PER_CPU(struct tc_fine_cpu, tc_fine_cpu);

static void tc_on_skb(const struct tc_hook *hook, const struct pt_regs *regs)
{
	struct tc_flight *flight = tc_leg_find(tc_argument(regs, hook->argument));

	if (flight && flight->state != TC_FLIGHT_SENT)
		tc_flight_stamp_now(flight, hook->points[0]);
}

static void tc_on_skb_pointer(const struct tc_hook *hook, const struct pt_regs *regs)
{
	struct tc_flight *flight = tc_leg_find(*(struct sk_buff **)tc_argument(regs, 1));

	if (flight)
		tc_flight_stamp_now(flight, hook->points[0]);
}

/* Forwarded and tunnelled packets pass these functions too, and already have a leg. */
static void tc_on_output(const struct tc_hook *hook, const struct pt_regs *regs)
{
	const struct sk_buff *skb = tc_argument(regs, hook->argument);
	struct tc_flight *flight = skb->skb_iif || skb->encapsulation ? tc_leg_find(skb) : NULL;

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

void tc_fine_reset(void)
{
	int cpu;

	for_each_possible_cpu(cpu)
		memset(per_cpu_ptr(&tc_fine_cpu, cpu), 0, sizeof(struct tc_fine_cpu));
}
