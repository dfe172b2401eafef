/* SPDX-License-Identifier: GPL-2.0-only */
/* Which packets begin a journey: the pcap filter and the scope. */
#ifndef TC_FILTER_H
#define TC_FILTER_H

#include "abi.h"
#include "compat.h"
#include "packet.h"

struct tc_filter {
	struct bpf_prog *program;
	bool by_device;		/* an interface or a namespace */
	bool by_task;		/* a process or a cgroup */
	struct sock_fprog_kern source;	/* of the program; empty if there is none */
};

extern struct tc_filter tc_filter;

int tc_filter_start(const struct tc_config *config);
void tc_filter_stop(void);
bool tc_filter_in_scope(const struct sk_buff *skb, const struct tc_packet *packet, bool local);
bool tc_filter_match_copy(const struct sk_buff *skb, const struct tc_packet *packet);
bool tc_filter_owns_current(void);
void tc_filter_adopt(const struct tc_tuple *tuple);

/* Classic BPF loads count from skb->data, so that moves to the IP header for the run. The skb is not shared. */
static __always_inline bool tc_filter_match_at(struct sk_buff *skb, int offset)
{
	bool match;

	if (!tc_filter.program)
		return true;
	skb->data += offset;
	skb->len -= offset;
	match = bpf_prog_run(tc_filter.program, skb);
	skb->data -= offset;
	skb->len += offset;
	return match;
}

static __always_inline bool tc_filter_match(struct sk_buff *skb, const struct tc_packet *packet)
{
	if (tc_filter.program && unlikely(packet->network > (int)skb_headlen(skb) || skb_shared(skb) || packet->extended))
		return tc_filter_match_copy(skb, packet);
	return tc_filter_match_at(skb, packet->network);
}

#endif
