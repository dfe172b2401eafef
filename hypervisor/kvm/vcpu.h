/* SPDX-License-Identifier: GPL-2.0-only */
/* From a backend's signal to the vCPU that takes the interrupt. */
#ifndef TC_VCPU_H
#define TC_VCPU_H

#include "hook.h"
#include "stamp.h"

/* vhost-net signals once more than 64 packets are done. */
#define TC_BATCH 65

/* Legs whose skbs are gone, and that wait together for the next handover. Always on, only the first is stamped. */
struct tc_batch {
	unsigned int count;
	u8 groups;
	u64 since;		/* the last stamp of the first */
	u64 ids[TC_BATCH];
};

static inline unsigned int tc_batch_count(const struct tc_batch *batch)
{
	return min_t(unsigned int, READ_ONCE(batch->count), TC_BATCH);
}

extern struct tc_hook tc_vcpu_hooks[];

int tc_vcpu_init(void);
void tc_vcpu_uninit(void);
void tc_vcpu_reset(void);
void tc_batch_add(struct tc_batch *batch, u64 id, u8 groups, u64 since);
void tc_batch_stamp(const struct tc_batch *batch, u8 point, u64 tsc, u32 count);
/* The current thread raises an interrupt for these legs on a vCPU of its own VM. */
void tc_vcpu_interrupt(unsigned int vcpu_id, const struct tc_batch *batch);

#endif
