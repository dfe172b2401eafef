// SPDX-License-Identifier: GPL-2.0-only
#include <linux/cgroup.h>
#include <linux/ipv6.h>
#include <linux/pid.h>

#include "filter.h"
#include "ring.h"
#include "verdict.h"

/* TCP is sampled by blocks of this many sequence numbers, which NAT and segmentation keep. */
#define TC_BLOCK_SHIFT	5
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
		tc_filter_adopt(&packet->tuple);
	return READ_ONCE(tc_own_flows[packet->flow % TC_OWN_FLOWS]) == packet->flow;
}

static __always_inline u32 tc_sample_choice(u32 value)
{
	return reciprocal_scale(tc_mix_end(tc_mix(0, value)), tc_session.sample);
}

__always_inline bool tc_sample_key(u64 key)
{
	return tc_session.sample == 1 || !tc_sample_choice(key);
}

/* Of each run of `sample` blocks, a hash picks one. Is one of those in this range? */
bool tc_sample_range(u32 seq, u32 length)
{
	u32 first = seq >> TC_BLOCK_SHIFT, last = (seq + length - 1) >> TC_BLOCK_SHIFT;
	u32 sample = tc_session.sample, run;

	if (sample == 1 || last < first || last - first >= 2 * sample)
		return true;
	for (run = first / sample; run <= last / sample; run++) {
		u32 picked = run * sample + tc_sample_choice(run);

		if (picked >= first && picked <= last)
			return true;
	}
	return false;
}

/* Every node comes to the same answer, with or without a capsule. */
bool tc_sample_packet(const struct sk_buff *skb, const struct tc_packet *packet, u16 *flags)
{
	unsigned int part, parts;

	if (packet->protocol == IPPROTO_TCP) {
		if (tc_sample_range((u32)packet->key + packet->length - 1, 1))
			return true;
		*flags |= TC_LEG_COVER;
		return !(*flags & TC_LEG_LOCAL) && tc_sample_range(packet->key, packet->length);
	}
	if (tc_sample_key(packet->key))
		return true;
	parts = tc_packet_parts(skb, packet);
	for (part = 1; part < parts; part++) {
		if (tc_sample_key(tc_packet_part_key(skb, packet, part))) {
			*flags |= TC_LEG_COVER;
			return true;
		}
	}
	return false;
}

static int tc_filter_compile(const struct tc_config *config)
{
	struct sock_fprog_kern source = { .len = config->filter_len };
	int err;

	if (config->filter_len > BPF_MAXINSNS)
		return -E2BIG;
	source.filter = memdup_user(u64_to_user_ptr(config->filter), bpf_classic_proglen((&source)));
	if (IS_ERR(source.filter))
		return PTR_ERR(source.filter);
	err = bpf_prog_create(&tc_filter.program, &source);
	if (!err)
		tc_verdicts_start(source.filter, source.len);
	kfree(source.filter);
	return err;
}

int tc_filter_start(const struct tc_config *config)
{
	int err = 0;

	if (config->filter_len)
		err = tc_filter_compile(config);
	else
		tc_verdicts_start(NULL, 0);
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
	tc_filter.program = NULL;
	tc_cgroup = NULL;
	tc_process = NULL;
}
