/* SPDX-License-Identifier: GPL-2.0-only */
/* The modules that add points to a recording. They come and go through session.h. */
#ifndef TC_PROVIDER_H
#define TC_PROVIDER_H

#include <linux/netdevice.h>

#include "hook.h"

struct tc_device;

/* A module that knows some kinds of device. Removing it ends the recording. */
struct tc_provider {
	struct tc_hook *hooks[3];	/* the second may be NULL */
	/* Fills in device and returns true if dev is one of its own. */
	bool (*classify)(const struct net_device *dev, struct tc_device *device);
	/* Optional. Forgets the last recording. No hook is attached. */
	void (*reset)(void);
	/* Optional. Returns true if this free is a delivery, and no drop. */
	bool (*delivered)(struct sk_buff *skb, void *place);

	struct list_head list;
};

/* Changes only while no recording runs. */
extern struct list_head tc_providers;

bool tc_providers_classify(const struct net_device *dev, struct tc_device *device);

#endif
