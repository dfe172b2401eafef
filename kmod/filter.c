// SPDX-License-Identifier: GPL-2.0-only
#include <linux/cgroup.h>
#include <linux/ipv6.h>
#include <linux/pid.h>

#include "filter.h"
#include "ring.h"

#define TC_FILTER_COPY	128
#define TC_OWN_FLOWS	4096

struct tc_filter tc_filter __read_mostly;

static u32 tc_ifindex, tc_netns;
static struct pid *tc_process;
static struct cgroup *tc_cgroup;
/* An arriving packet has no task yet, so we remember the flows that the task has used. */
static u32 tc_own_flows[TC_OWN_FLOWS];

/*
 * For an skb whose data pointer cannot be moved, and for IPv6 with extension
 * headers (fragments, BIG TCP), behind which a pcap filter finds no ports. The
 * filter sees the packet's start without them.
 */
bool tc_filter_match_copy(const struct sk_buff *skb, const struct tc_packet *packet)
{
	int header = packet->extended ? sizeof(struct ipv6hdr) : packet->transport - packet->network;
	int rest = min_t(int, skb->len - packet->transport, TC_FILTER_COPY);
	struct sk_buff *copy = IS_ENABLED(CONFIG_PREEMPT_RT) ? NULL :
			       alloc_skb(header + rest, GFP_ATOMIC | __GFP_NOWARN);
	bool match = false;

	if (!copy) {
		tc_count(no_memory);
		return false;
	}
	if (!skb_copy_bits(skb, packet->network, __skb_put(copy, header), header) &&
	    !skb_copy_bits(skb, packet->transport, __skb_put(copy, rest), rest)) {
		if (packet->extended)
			((struct ipv6hdr *)copy->data)->nexthdr = packet->protocol;
		match = bpf_prog_run(tc_filter.program, copy);
	}
	__kfree_skb(copy);
	return match;
}

bool tc_filter_owns_current(void)
{
	bool owns;

	if (in_serving_softirq() || hardirq_count() || (tc_process && task_tgid(current) != tc_process))
		return false;
	rcu_read_lock();
	owns = !tc_cgroup || task_under_cgroup_hierarchy(current, tc_cgroup);
	rcu_read_unlock();
	return owns;
}

static void tc_filter_adopt_flow(u32 flow)
{
	if (READ_ONCE(tc_own_flows[flow % TC_OWN_FLOWS]) != flow)
		WRITE_ONCE(tc_own_flows[flow % TC_OWN_FLOWS], flow);
}

void tc_filter_adopt(const struct tc_tuple *tuple)
{
	tc_filter_adopt_flow(tc_tuple_flow(tuple));
	tc_filter_adopt_flow(tc_tuple_reverse_flow(tuple));
}

bool tc_filter_in_scope(const struct sk_buff *skb, const struct tc_packet *packet, bool local)
{
	if ((tc_ifindex && skb->dev->ifindex != tc_ifindex) ||
	    (tc_netns && dev_net(skb->dev)->ns.inum != tc_netns))
		return false;
	if (!tc_filter.by_task)
		return true;
	if (local && tc_filter_owns_current())
		tc_filter_adopt(packet->tuple);
	return READ_ONCE(tc_own_flows[packet->flow % TC_OWN_FLOWS]) == packet->flow;
}

static int tc_filter_compile(const struct tc_config *config)
{
	struct sock_fprog_kern source = { .len = config->filter_len };

	if (config->filter_len > BPF_MAXINSNS)
		return -E2BIG;
	source.filter = memdup_user(u64_to_user_ptr(config->filter), bpf_classic_proglen((&source)));
	if (IS_ERR(source.filter))
		return PTR_ERR(source.filter);
	tc_filter.source = source;
	return bpf_prog_create(&tc_filter.program, &source);
}

int tc_filter_start(const struct tc_config *config)
{
	int err = config->filter_len ? tc_filter_compile(config) : 0;

	if (!err && config->pid) {
		tc_process = find_get_pid(config->pid);
		err = tc_process ? 0 : -ESRCH;
	}
	if (!err && config->cgroup_fd >= 0) {
		struct cgroup *cgroup = cgroup_get_from_fd(config->cgroup_fd);

		err = PTR_ERR_OR_ZERO(cgroup);
		tc_cgroup = err ? NULL : cgroup;
	}
	tc_ifindex = config->ifindex;
	tc_netns = config->netns;
	tc_filter.by_device = tc_ifindex || tc_netns;
	tc_filter.by_task = tc_process || tc_cgroup;
	memset(tc_own_flows, 0, sizeof(tc_own_flows));
	if (err)
		tc_filter_stop();
	return err;
}

void tc_filter_stop(void)
{
	if (tc_filter.program)
		bpf_prog_destroy(tc_filter.program);
	if (tc_cgroup)
		cgroup_put(tc_cgroup);
	put_pid(tc_process);
	kfree(tc_filter.source.filter);
	tc_filter.program = NULL;
	tc_filter.source = (struct sock_fprog_kern){};
	tc_cgroup = NULL;
	tc_process = NULL;
}
