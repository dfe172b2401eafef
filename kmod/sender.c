// SPDX-License-Identifier: GPL-2.0-only
#include "ring.h"
#include "sender.h"

struct tc_slots tc_senders __read_mostly;

__always_inline struct tc_sender *tc_sender_begin(const struct sock *sk)
{
	struct tc_sender *sender = in_task() ? tc_slots_get(&tc_senders, current) : NULL;

	if (!sender)
		return NULL;
	sender->sk = sk;
	sender->send = tc_now();
	sender->syscall = 0;
	if (unlikely(sender->entered)) {
		if (sender->number == task_pt_regs(current)->orig_ax)
			sender->syscall = sender->entered;
		sender->entered = 0;
	}
	return sender;
}

/* The send that this thread is in, if it made the skb. A datagram uses it up. */
__always_inline const struct tc_sender *tc_sender_take(const struct sk_buff *skb, u8 protocol)
{
	struct tc_sender *sender = in_task() ? tc_slots_find(&tc_senders, current) : NULL;

	if (!sender || sender->sk != skb->sk)
		return NULL;
	if (protocol != IPPROTO_TCP)
		sender->sk = NULL;
	return sender;
}

void tc_sender_reset(void)
{
	tc_slots_clear(&tc_senders);
}

int tc_sender_init(void)
{
	return tc_slots_init(&tc_senders, tc_sizes.threads, sizeof(struct tc_sender), HZ);
}

void tc_sender_uninit(void)
{
	tc_slots_uninit(&tc_senders);
}
