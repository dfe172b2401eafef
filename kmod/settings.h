/* SPDX-License-Identifier: GPL-2.0-only */
/* What the hooks know of the recording. session.c sets it. */
#ifndef TC_SETTINGS_H
#define TC_SETTINGS_H

#include <linux/skbuff.h>

/* Written only while no hook reads it, but for live, splits_rewritten and budget. */
struct tc_settings {
	u64 slow;		/* these four in cycles; this is 0 unless the recording is always on */
	u64 trigger;
	u64 late;
	u64 notable;		/* the shorter of the last two */
	u32 late_ns;
	u32 sample;
	u32 path_mtu;
	s32 vhost_work;
	u8 groups;
	u8 carry;
	bool prelude;		/* some points come before a leg can begin */
	bool live;		/* legs may begin */
	bool splits_rewritten;	/* NAT has changed a traced GSO skb or fragment */
	bool limited;
	bool (*delivered)(struct sk_buff *skb, void *place);
	atomic64_t budget ____cacheline_aligned;
};

extern struct tc_settings tc_settings;

static __always_inline bool tc_is_always_on(void)
{
	return unlikely(tc_settings.slow);
}

static inline bool tc_is_live(void)
{
	/* Pairs with tc_session_attach(): all that a recording needs is in place. */
	return smp_load_acquire(&tc_settings.live);
}

#endif
