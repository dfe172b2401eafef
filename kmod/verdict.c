// SPDX-License-Identifier: GPL-2.0-only
#include <linux/slab.h>

#include "settings.h"
#include "verdict.h"

/* The bytes of a plain packet that a struct tc_known_flow holds. */
#define TC_FLOW_BYTES	(BIT(0) | GENMASK(7, 6) | BIT(9) | GENMASK(23, 12))
#define TC_PLAIN_FIRST	0x45

/* What the accumulator holds as an instruction begins: a byte, or one of these. */
#define TC_UNREACHED	-1
#define TC_ANYTHING	-2

#define TC_KNOWN_BYTES	(sizeof(struct tc_known_flow) << TC_VERDICT_BITS)

struct tc_known_flow __percpu *tc_known_flows __read_mostly;

static bool tc_remembering __read_mostly;

static bool tc_load_is_of_flow(const struct sock_filter *load)
{
	unsigned int size = BPF_SIZE(load->code) == BPF_W ? 4 : BPF_SIZE(load->code) == BPF_H ? 2 : 1;
	u64 at = load->k;

	if (BPF_MODE(load->code) == BPF_IND)
		at += sizeof(struct iphdr);
	else if (BPF_MODE(load->code) != BPF_ABS)
		return false;
	return at < TC_PLAIN_BYTES && !((BIT(size) - 1) << at & ~TC_FLOW_BYTES);
}

static void tc_reach(s16 *state, int value)
{
	*state = *state == TC_UNREACHED || *state == value ? value : TC_ANYTHING;
}

/*
 * Follows every way that a plain packet can take through a checked program,
 * which jumps only forward. The accumulator is tracked just far enough to
 * leave out the branches for IPv6. libpcap indexes by the header's length.
 */
static bool tc_reads_only_flow(const struct sock_filter *step, unsigned int length, s16 *state)
{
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
			tc_reach(&state[1], TC_PLAIN_FIRST);
		} else if (step->code == (BPF_ALU | BPF_AND | BPF_K)) {
			tc_reach(&state[1], *state >= 0 ? *state & step->k : TC_ANYTHING);
		} else if (step->code == (BPF_LDX | BPF_B | BPF_MSH) && !step->k) {
			tc_reach(&state[1], *state);
		} else if (BPF_CLASS(step->code) == BPF_LD && tc_load_is_of_flow(step)) {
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
	int cpu;

	if (states)
		memset16((u16 *)states, TC_UNREACHED, length + 1);
	tc_remembering = states && !tc_settings.prelude && tc_reads_only_flow(program, length, states);
	kfree(states);
	for_each_possible_cpu(cpu)
		memset(per_cpu_ptr(tc_known_flows, cpu), 0, TC_KNOWN_BYTES);
}

enum tc_verdict tc_verdict_learn(struct sk_buff *skb, const struct tc_packet *packet)
{
	const struct iphdr *ip = (const void *)(skb->data + packet->network);
	enum tc_verdict verdict = TC_VERDICT_MATCHED;

	/* The filter sees only a copy of a shared skb, and there may be no memory for that. */
	if (!tc_remembering || !tc_packet_is_plain(skb, packet) || skb_shared(skb))
		return TC_VERDICT_UNKNOWN;
	if (!tc_filter_match(skb, packet))
		verdict = TC_VERDICT_REFUSED;
	else if (tc_settings.sample != 1 && packet->protocol == IPPROTO_UDP && !tc_filter.by_task)
		verdict = TC_VERDICT_SAMPLED;
	*tc_flow_slot(ip, packet->network) = (struct tc_known_flow){
		tc_plain_addresses(ip), tc_plain_ports(ip), tc_plain_shape(ip), verdict
	};
	return verdict;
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
