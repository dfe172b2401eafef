// SPDX-License-Identifier: GPL-2.0-only
/*
 * The peer: our default points for UDP and TCP on the port PORT, in BPF that is as cheap as we can make it.
 * XEN is 1 or 0. It follows one packet at a time on one CPU, and its nodes' records are not joined.
 * A program's name begins with its group, by which the reader chooses it.
 */
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <stdbool.h>
#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>

#include "peer.h"

#define PF_KTHREAD	0x200000
#define CLIENT_NAME	0x70697274	/* "trip" */

/* libbpf finds where these fields are. */
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct sock_common { __be16 skc_dport; __u16 skc_num; };
struct sock { struct sock_common __sk_common; };
struct sk_buff { unsigned char *head, *data; __be16 protocol; __u16 network_header; };
struct task_struct { unsigned int __state, flags; int pid; char comm[16]; };
#pragma clang attribute pop

char LICENSE[] SEC("license") = "GPL";
struct peer_state state;

static __always_inline void emit_at(__u64 time, __u32 point, __u64 id, __u32 a, __u32 b)
{
	state.slots[__sync_fetch_and_add(&state.head, 1) % PEER_SLOTS] = (struct peer_record){ time, id, point, a, b };
}

static __always_inline void emit(__u32 point, __u64 id, __u32 a, __u32 b)
{
	emit_at(bpf_ktime_get_ns(), point, id, a, b);
}

static __always_inline __u32 thread(void)
{
	return bpf_get_current_pid_tgid();
}

static __always_inline int hold(__u32 point)
{
	state.held[point - INTERRUPT] = bpf_ktime_get_ns();
	return 0;
}

static __always_inline bool is_ours(const struct sock *sk)
{
	return sk->__sk_common.skc_num == PORT || sk->__sk_common.skc_dport == bpf_htons(PORT);
}

static __always_inline int at_socket(__u32 point, const struct sock *sk)
{
	if (is_ours(sk))
		emit(point, thread(), 0, 0);
	return 0;
}

static __always_inline bool follow(__u32 point, const struct sk_buff *skb)
{
	if ((__u64)skb != state.followed)
		return false;
	emit(point, state.followed_id, 0, 0);
	return true;
}

static __always_inline bool pick(__u32 point, const struct sk_buff *skb, __u8 protocol, const __be16 *ports, __u64 id)
{
	if ((protocol != IPPROTO_UDP && protocol != IPPROTO_TCP) ||
	    (ports[0] != bpf_htons(PORT) && ports[1] != bpf_htons(PORT))) {
		if ((__u64)skb == state.followed)
			state.followed = 0;
		return false;
	}
	state.followed = (__u64)skb;
	state.followed_id = id;
	emit(point, id, ports[0], ports[1]);
	return true;
}

static __always_inline bool enter(__u32 point, const struct sk_buff *skb, const void *header)
{
	struct { struct ipv6hdr ip; __be16 ports[2]; } six __attribute__((aligned(8)));
	struct { struct iphdr ip; __be16 ports[2]; } four __attribute__((aligned(8)));

	if (skb->protocol == bpf_htons(ETH_P_IPV6)) {
		bpf_probe_read_kernel(&six, sizeof(six), header);
		return pick(point, skb, six.ip.nexthdr, six.ports, 0);
	}
	bpf_probe_read_kernel(&four, sizeof(four), header);
	return pick(point, skb, four.ip.protocol, four.ports, four.ip.id);
}

static __always_inline int hand_over(__u32 point, __u32 next)
{
	if (state.awaited == point) {
		emit(point, thread(), 0, 0);
		state.awaited = next;
	}
	return 0;
}

SEC("fentry/udp_sendmsg") int BPF_PROG(all_send, struct sock *sk) { return at_socket(SEND, sk); }
SEC("fentry/udpv6_sendmsg") int BPF_PROG(all_send6, struct sock *sk) { return at_socket(SEND, sk); }
SEC("fentry/tcp_sendmsg") int BPF_PROG(all_write, struct sock *sk) { return at_socket(SEND, sk); }
SEC("fentry/tcp_data_ready") int BPF_PROG(all_readable, struct sock *sk) { return at_socket(ENQUEUE, sk); }
SEC("tp_btf/tcp_rcv_space_adjust") int BPF_PROG(all_read, struct sock *sk) { return at_socket(READ, sk); }

SEC("tp_btf/net_dev_queue") int BPF_PROG(all_queue, struct sk_buff *skb)
{
	enter(QUEUE, skb, skb->head + skb->network_header);
	return 0;
}

SEC("tp_btf/net_dev_start_xmit") int BPF_PROG(all_transmit, struct sk_buff *skb)
{
	if (follow(TRANSMIT, skb) && XEN)
		state.awaited = DEQUEUE;
	return 0;
}

SEC("tp_btf/netif_receive_skb") int BPF_PROG(all_receive, struct sk_buff *skb)
{
	if (!enter(RECEIVE, skb, skb->data))
		return 0;
#pragma unroll
	for (int i = 0; i < PEER_POINTS - INTERRUPT; i++) {
		if (state.held[i]) {
			emit_at(state.held[i], INTERRUPT + i, 0, 0, 0);
			state.held[i] = 0;
		}
	}
	return 0;
}

SEC("fentry/__udp_enqueue_schedule_skb") int BPF_PROG(all_enqueue, struct sock *sk, struct sk_buff *skb)
{
	if (is_ours(sk))
		follow(ENQUEUE, skb);
	return 0;
}

SEC("fentry/skb_consume_udp") int BPF_PROG(all_consume, struct sock *sk, struct sk_buff *skb)
{
	if (is_ours(sk))
		follow(READ, skb);
	return 0;
}

SEC("fentry/skb_recv_done") int kvm_guest_interrupt(void *context) { return hold(INTERRUPT); }
SEC("fentry/handle_tx_kick") int kvm_host_worker(void *context) { return hold(WORKER); }
SEC("fentry/vhost_add_used_and_signal_n") int kvm_host_signal(void *context) { return hand_over(SIGNAL, RUN); }
SEC("raw_tp/kvm_entry") int kvm_host_run(void *context) { return hand_over(RUN, 0); }

/* The vCPU's thread wakes the worker with a kick, and the client's with a packet. */
SEC("fentry/vhost_poll_wakeup") int kvm_host_kick(void *context)
{
	return *(__u32 *)bpf_get_current_task_btf()->comm == CLIENT_NAME ? 0 : hold(KICK);
}

SEC("tp_btf/skb_copy_datagram_iovec") int BPF_PROG(kvm_host_dequeue, struct sk_buff *skb)
{
	if (bpf_get_current_task_btf()->flags & PF_KTHREAD && follow(DEQUEUE, skb))
		state.awaited = SIGNAL;
	return 0;
}

SEC("fentry/xennet_rx_interrupt") int xen_guest_interrupt(void *context) { return hold(INTERRUPT); }
SEC("fentry/xenvif_tx_interrupt") int xen_host_event(void *context) { return hold(KICK); }
SEC("fentry/xenvif_poll") int xen_host_poll(void *context) { return hold(WORKER); }
SEC("fentry/xenvif_rx_copy_flush") int xen_host_copy(void *context) { return hand_over(DEQUEUE, SIGNAL); }
SEC("fentry/notify_remote_via_irq") int xen_host_notify(void *context) { return hand_over(SIGNAL, 0); }

SEC("tp_btf/sched_switch") int BPF_PROG(sched_switch, bool preempt, struct task_struct *prev, struct task_struct *next)
{
	emit(SWITCH, next->pid, prev->pid, prev->__state);
	return 0;
}

SEC("tp_btf/sched_waking") int BPF_PROG(sched_waking, struct task_struct *task)
{
	emit(WAKING, task->pid, thread(), 0);
	return 0;
}
