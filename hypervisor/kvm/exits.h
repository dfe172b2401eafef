/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Why a vCPU left its guest. kvm_exit does not pass the reason on, and would
 * cost every exit a hook. So an exit begins where KVM handles it, and ends at
 * the next entry. MMIO counts only where it goes to user space, which spares
 * every packet's doorbell. Exits are summed, and written if they took much of the time.
 */
#ifndef TC_EXITS_H
#define TC_EXITS_H

#include <linux/kvm_host.h>

#include "hook.h"
#include "ring.h"

struct tc_exits {
	const struct task_struct *thread;	/* only compared */
	u64 left;				/* 0 in the guest, and after any other exit */
	u64 since;				/* when the sums began */
	unsigned int reason;
	struct tc_exit_sum {
		u64 cycles;
		u64 detail;			/* of the last */
		u64 count;
	} sums[TC_EXIT_REASONS];
};

/* Of the vCPU that last entered its guest on this CPU. */
DECLARE_PER_CPU(struct tc_exits *, tc_exiting);

extern struct tc_hook tc_exit_hooks[];

void tc_exits_reset(void);
void tc_exit_begins(unsigned int reason, u64 detail);
void tc_exit_ends(struct tc_exits *exits, const struct kvm_vcpu *vcpu);
void tc_exit_forget(void);

static __always_inline void tc_exits_enter(struct tc_exits *exits, const struct kvm_vcpu *vcpu)
{
	__this_cpu_write(tc_exiting, exits);
	exits->thread = current;
	if (unlikely(exits->left))
		tc_exit_ends(exits, vcpu);
}

#endif
