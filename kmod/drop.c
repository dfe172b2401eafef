// SPDX-License-Identifier: GPL-2.0-only
#include "drop.h"
#include "leg.h"
#include "names.h"
#include "stamp.h"

struct tc_qdisc_drop {
	const struct sk_buff *skb;	/* only compared */
	u32 reason;
};

static DEFINE_PER_CPU(struct tc_qdisc_drop, tc_qdisc_drop);
static const char *const tc_reasons[] = { TC_DROP_REASON_NAMES };

/* Numbers differ between kernels, so the capture gets the name. The recorder adds those in the BTF. */
static void tc_name_reason(u32 reason)
{
	char text[24];
	const char *name = reason < ARRAY_SIZE(tc_reasons) ? tc_reasons[reason] : NULL;

	if (!tc_name_due(TC_NAME_REASON, reason, 0))
		return;
	if (!name) {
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

	if (tc_name_due(TC_NAME_PLACE, key, 0)) {
		snprintf(text, sizeof(text), "%ps", place);
		if (!strncmp(text, "0x", 2))
			strscpy(text, "unknown", sizeof(text));
		tc_name_write(TC_NAME_PLACE, key, 0, text, strlen(text));
	}
	return key;
}

TC_HANDLER(tc_on_free, (void *hook, struct sk_buff *skb, void *place, u32 reason),
	   (hook, skb, place, reason))
{
	struct tc_flight *flight;
	u64 now;

	if (tc_settings.delivered && tc_settings.delivered(skb, place))
		return;
	flight = tc_leg_find(skb);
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
		tc_flight_stamp(flight, TC_POINT_DROP, now, reason, 0, tc_name_place(place));
	}
	tc_flight_end(flight, skb);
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
