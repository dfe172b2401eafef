// SPDX-License-Identifier: GPL-2.0-only
#include <linux/jhash.h>

#include "drop.h"
#include "leg.h"
#include "names.h"
#include "stamp.h"
#include "transmit.h"

#define TC_STACK_DEPTH		16
#define TC_CALLERS		5
#define TC_STACKS_A_TICK	16

struct tc_qdisc_drop {
	const struct sk_buff *skb;	/* only compared */
	u32 reason;
};

struct tc_unwound {
	unsigned long tick;
	unsigned int stacks;
};

static DEFINE_PER_CPU(struct tc_qdisc_drop, tc_qdisc_drop);
static DEFINE_PER_CPU(struct tc_unwound, tc_unwound);
static const char *const tc_reasons[] = { TC_DROP_REASON_NAMES };

/* Numbers differ between kernels, so the capture gets the name. The recorder adds those in the BTF. */
static void tc_name_reason(u32 reason)
{
	char text[24];
	const char *name = reason < ARRAY_SIZE(tc_reasons) ? tc_reasons[reason] : NULL;

	if (!tc_name_due(TC_NAME_REASON, reason, 0))
		return;
	if (reason == TC_REASON_LISTEN_OVERFLOW) {
		name = "TCP_LISTEN_OVERFLOW";
	} else if (reason == TC_REASON_REQ_Q_FULL) {
		name = "TCP_REQ_Q_FULL";
	} else if (!name) {
		/* The high half names a subsystem, such as Open vSwitch, with reasons of its own. */
		snprintf(text, sizeof(text), "SUBSYSTEM_%u_%u", reason >> 16, reason & 0xffff);
		name = text;
	}
	tc_name_write(TC_NAME_REASON, reason, 0, name, strlen(name));
}

static u32 tc_name_place(void *place)
{
	char text[TC_NAME_LEN];
	u32 key = tc_name_address(place);

	if (tc_name_due(TC_NAME_PLACE, key, 0))
		tc_name_write(TC_NAME_PLACE, key, 0, text, tc_print_function(text, sizeof(text), place));
	return key;
}

/* Unwinding is dear, and a flood of drops must not be made worse. */
static bool tc_may_unwind(void)
{
	struct tc_unwound *unwound = this_cpu_ptr(&tc_unwound);
	unsigned long tick = jiffies;

	if (unwound->tick != tick)
		*unwound = (struct tc_unwound){ tick, 0 };
	return unwound->stacks++ < TC_STACKS_A_TICK;
}

/* Who called the function that dropped a packet: that tells netfilter's chains apart. 0 if it is not known. */
static noinline u16 tc_name_callers(void *place)
{
	unsigned long stack[TC_STACK_DEPTH];
	unsigned int at = 0, end, length = 0;
	char text[TC_CALLERS * 40];
	u16 key;

	end = tc_may_unwind() ? stack_trace_save(stack, ARRAY_SIZE(stack), 0) : 0;
	while (at < end && stack[at] != (unsigned long)place)
		at++;
	if (++at >= end)
		return 0;
	end = min(end, at + TC_CALLERS);
	key = (u16)tc_name_address((void *)(long)jhash(stack + at, (end - at) * sizeof(*stack), 0)) ?: 1;
	if (!tc_name_due(TC_NAME_CALLERS, key, 0))
		return key;
	for (; at < end && length + 8 < sizeof(text); at++) {
		length += tc_print_function(text + length, sizeof(text) - length - 1, (void *)stack[at]);
		text[length++] = ',';
	}
	text[length - 1] = 0;
	tc_name_write(TC_NAME_CALLERS, key, 0, text, length);
	return key;
}

void tc_drop_foreseen(struct tc_flight *flight, const struct sk_buff *skb, u32 reason, const struct tc_hook *hook)
{
	u32 place = tc_name_address(hook);

	if (tc_name_due(TC_NAME_PLACE, place, 0))
		tc_name_write(TC_NAME_PLACE, place, 0, hook->name, strlen(hook->name));
	tc_name_reason(reason);
	tc_flight_stamp(flight, TC_POINT_DROP, tc_now(), reason, 0, place);
	tc_flight_finish(flight, skb);
}

TC_HANDLER(tc_on_free, (void *hook, struct sk_buff *skb, void *place, u32 reason),
	   (hook, skb, place, reason))
{
	struct tc_flight *flight;
	u64 now;

	if (tc_settings.delivered && tc_settings.delivered(skb, place))
		return;
	flight = tc_leg_find(skb);
	if (!flight && unlikely(tc_is_netfilter_drop(reason)))
		flight = tc_transmit_refused(skb);
	if (!flight)
		return;
	now = tc_now();
	/* Some drivers free what they have sent this way. */
	if (flight->state == TC_FLIGHT_SENT) {
		tc_leg_stamp(flight->id, TC_POINT_TRANSMIT_COMPLETE, now, tc_thread(), 0);
	} else {
		reason = this_cpu_xchg(tc_qdisc_drop.skb, NULL) == skb ? __this_cpu_read(tc_qdisc_drop.reason) :
									tc_drop_reason(reason);
		tc_name_reason(reason);
		tc_flight_stamp(flight, TC_POINT_DROP, now, reason, tc_name_callers(place), tc_name_place(place));
	}
	tc_flight_finish(flight, skb);
}

/* In newer kernels a qdisc's own reason comes here, and the free that follows says only QDISC_DROP. */
TC_HANDLER(tc_on_qdisc_drop, (void *hook, void *qdisc, void *queue, void *dev, struct sk_buff *skb, u32 reason),
	   (hook, qdisc, queue, dev, skb, reason))
{
	if (tc_leg_find(skb))
		*this_cpu_ptr(&tc_qdisc_drop) = (struct tc_qdisc_drop){ skb, reason };
}

struct tc_hook tc_drop_hooks[] = {
	TC_TRACEPOINT("qdisc_drop", "_,_,_,sk_buff,number", tc_on_qdisc_drop, BOUNDARY),
	TC_TRACEPOINT("kfree_skb", "sk_buff,~void", tc_on_free, BOUNDARY, .essential = true, .points = { TC_POINT_DROP }),
	{}
};
