// SPDX-License-Identifier: GPL-2.0-only
#include <linux/slab.h>

#include "settings.h"
#include "verdict.h"

/* The bytes of a plain packet that a struct tc_known_flow holds. */
#define TC_FLOW_BYTES	(BIT(0) | GENMASK(7, 6) | BIT(9) | GENMASK(23, 12))
#define TC_FLOW6_BYTES	(BIT(0) | BIT(6) | GENMASK(43, 8))
/* Its first byte. IPv6's has half of the traffic class too. */
#define TC_PLAIN_FIRST	0x45
#define TC_PLAIN6_FIRST	0x60

/* What the accumulator holds as an instruction begins: a byte, or one of these. */
#define TC_UNREACHED	-1
#define TC_ANYTHING	-2

#define TC_KNOWN_BYTES	(sizeof(struct tc_known_flow) << TC_VERDICT_BITS)

struct tc_known_flow __percpu *tc_known_flows __read_mostly;

/* For IPv4, and for IPv6. */
static bool tc_remembering[2] __read_mostly;

static bool tc_load_is_of_flow(const struct sock_filter *load, bool six)
{
	unsigned int size = BPF_SIZE(load->code) == BPF_W ? 4 : BPF_SIZE(load->code) == BPF_H ? 2 : 1;
	u64 at = load->k;

	if (BPF_MODE(load->code) == BPF_IND && !six)
		at += sizeof(struct iphdr);
	else if (BPF_MODE(load->code) != BPF_ABS)
		return false;
	return at < tc_plain_bytes(six) && !((BIT(size) - 1) << at & ~(six ? TC_FLOW6_BYTES : TC_FLOW_BYTES));
}

static void tc_reach(s16 *state, int value)
{
	*state = *state == TC_UNREACHED || *state == value ? value : TC_ANYTHING;
}

/*
 * Follows every way that a plain packet with this first byte can take through
 * a checked program, which jumps only forward. The accumulator is tracked just
 * far enough to leave out the other family's branches. For IPv4, libpcap
 * indexes by the header's length.
 */
static bool tc_reads_only_flow(const struct sock_filter *step, unsigned int length, u8 first, s16 *state)
{
	memset16((u16 *)state, TC_UNREACHED, length + 1);
	state[0] = TC_ANYTHING;
	for (; length--; step++, state++) {
		bool decided = *state >= 0 && step->code == (BPF_JMP | BPF_JEQ | BPF_K);

		if (*state == TC_UNREACHED || BPF_CLASS(step->code) == BPF_RET)
			continue;
		if (step->code == (BPF_JMP | BPF_JA)) {
			tc_reach(&state[1 + step->k], *state);
		} else if (BPF_CLASS(step->code) == BPF_JMP) {
			if (!decided || *state == step->k)
				tc_reach(&state[1 + step->jt], *state);
			if (!decided || *state != step->k)
				tc_reach(&state[1 + step->jf], *state);
		} else if (step->code == (BPF_LD | BPF_B | BPF_ABS) && !step->k) {
			tc_reach(&state[1], first);
		} else if (step->code == (BPF_ALU | BPF_AND | BPF_K)) {
			tc_reach(&state[1], *state >= 0 ? *state & step->k : TC_ANYTHING);
		} else if (step->code == (BPF_LDX | BPF_B | BPF_MSH) && !step->k) {
			tc_reach(&state[1], *state);
		} else if (BPF_CLASS(step->code) == BPF_LD && tc_load_is_of_flow(step, first != TC_PLAIN_FIRST)) {
			tc_reach(&state[1], TC_ANYTHING);
		} else {
			return false;
		}
	}
	return true;
}

/* The program may be empty. With a prelude, no packet may be passed over. */
void tc_verdicts_start(const struct sock_filter *program, unsigned int length)
{
	s16 *states = kmalloc_array(length + 1, sizeof(*states), GFP_KERNEL);
	bool may = states && !tc_settings.prelude;
	int cpu, class;

	tc_remembering[0] = may && tc_reads_only_flow(program, length, TC_PLAIN_FIRST, states);
	for (class = 0; class < 16; class++)
		may = may && tc_reads_only_flow(program, length, TC_PLAIN6_FIRST | class, states);
	tc_remembering[1] = may;
	kfree(states);
	for_each_possible_cpu(cpu)
		memset(per_cpu_ptr(tc_known_flows, cpu), 0, TC_KNOWN_BYTES);
}

static __always_inline const struct tc_known_flow *tc_flow_add(struct sk_buff *skb, int offset, bool six)
{
	const void *ip = skb->data + offset;
	struct tc_known_flow *known;

	/* The filter sees only a copy of a shared skb, and there may be no memory for that. */
	if (!tc_remembering[six] || skb_headlen(skb) < offset + tc_plain_bytes(six) || skb_shared(skb))
		return NULL;
	known = tc_flow_slot(ip, offset, six);
	if (!tc_packet_plain_tuple(skb, offset, six, &known->tuple))
		return NULL;
	known->ports = tc_plain_ports(ip, six);
	known->shape = tc_plain_shape(ip, six);
	known->flow = tc_tuple_flow(&known->tuple);
	if (!tc_filter_match_at(skb, offset))
		known->verdict = TC_VERDICT_REFUSED;
	else if (tc_settings.sample != 1 && known->tuple.protocol == IPPROTO_UDP && !tc_filter.by_task)
		known->verdict = TC_VERDICT_SAMPLED;
	else
		known->verdict = TC_VERDICT_MATCHED;
	return known;
}

__always_inline const struct tc_known_flow *tc_flow_learn(struct sk_buff *skb, int offset, __be16 type)
{
	if (type == htons(ETH_P_IP))
		return tc_flow_add(skb, offset, false);
	return type == htons(ETH_P_IPV6) ? tc_flow_add(skb, offset, true) : NULL;
}

int tc_verdicts_init(void)
{
	tc_known_flows = __alloc_percpu(TC_KNOWN_BYTES, SMP_CACHE_BYTES);
	return tc_known_flows ? 0 : -ENOMEM;
}

void tc_verdicts_uninit(void)
{
	free_percpu(tc_known_flows);
}
