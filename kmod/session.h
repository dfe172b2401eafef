/* SPDX-License-Identifier: GPL-2.0-only */
/* One recording: its settings, and the modules that add points to it. */
#ifndef TC_SESSION_H
#define TC_SESSION_H

#include <linux/skbuff.h>

#include "abi.h"
#include "device.h"
#include "hook.h"

struct tc_flight;

/* A module that knows some kinds of device. Removing it ends the recording. */
struct tc_provider {
	struct tc_hook *hooks[2];	/* the second may be NULL */
	/* Fills in device and returns true if dev is one of its own. */
	bool (*classify)(const struct net_device *dev, struct tc_device *device);
	/* Optional. Forgets the last recording. No hook is attached. */
	void (*reset)(void);
	/* Optional. Returns true if this free is a delivery, and no drop. */
	bool (*delivered)(struct sk_buff *skb, void *place);

	struct list_head list;
};

/* Written only while no hook reads it, but for live, splits_rewritten and budget. */
struct tc_session {
	u64 trigger;		/* in cycles */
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

extern struct tc_session tc_session;
extern struct mutex tc_session_lock;

extern struct tc_hook tc_drop_hooks[], tc_receive_hooks[], tc_transmit_hooks[], tc_socket_hooks[];
extern struct tc_hook tc_ingress_hooks[], tc_egress_hooks[];
extern struct tc_hook tc_tcp_hooks[], tc_fine_hooks[], tc_probe_hooks[], tc_sched_hooks[];

static inline bool tc_session_live(void)
{
	/* Pairs with tc_session_attach(): all that a recording needs is in place. */
	return smp_load_acquire(&tc_session.live);
}

int tc_sched_start(const struct tc_config *config);

int tc_session_open(void);
void tc_session_close(void);
int tc_session_start(const struct tc_config *config);
void tc_session_stop(void);
bool tc_session_running(void);
void tc_session_show_hooks(struct seq_file *file);

void tc_provider_register(struct tc_provider *provider);
void tc_provider_unregister(struct tc_provider *provider);
bool tc_providers_classify(const struct net_device *dev, struct tc_device *device);

#endif
