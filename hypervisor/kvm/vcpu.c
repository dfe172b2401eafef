// SPDX-License-Identifier: GPL-2.0-only
#include <linux/kvm_host.h>
#include <linux/uaccess.h>

#include "exits.h"
#include "vcpu.h"

struct tc_vcpu {
	/* Workers add and the vCPU takes. Each only tries this, so no one ever spins. */
	unsigned long busy;
	const int *mode;	/* in the kvm_vcpu that last entered, which may be gone */
	struct tc_batch waiting;
	struct tc_exits exits;
};

static struct tc_slots tc_vcpus __read_mostly;

__always_inline void tc_batch_add(struct tc_batch *batch, u64 id, u8 groups, u64 since)
{
	unsigned int count = tc_batch_count(batch);

	if (unlikely(count == TC_BATCH)) {
		if (!tc_is_always_on())
			tc_count(batch_full);
		return;
	}
	if (!count) {
		batch->since = since;
		batch->groups = 0;
	}
	batch->groups |= groups;
	batch->ids[count] = id;
	WRITE_ONCE(batch->count, count + 1);
}

__always_inline void tc_batch_stamp(const struct tc_batch *batch, u8 point, u64 tsc, u32 count)
{
	unsigned long i, legs = tc_batch_count(batch);

	if (tc_is_always_on()) {
		tc_held_go_on(batch, batch->ids[0], point, tsc, current->pid, count);
		return;
	}
	for (i = 0; i < legs; i++)
		tc_ring_write(TC_RECORD_STAMP, point, batch->ids[i], tsc, count, current->pid, 0);
}

/* A vhost worker borrows its VM's address space, which makes that the VM's name. */
static __always_inline const void *tc_vcpu_key(unsigned int vcpu_id)
{
	return (void *)((unsigned long)current->mm ^ vcpu_id * (1UL << 48 | 1));
}

/* False also where that is not known. */
static bool tc_vcpu_outside_guest(const struct tc_vcpu *vcpu)
{
	const int *address = READ_ONCE(vcpu->mode);
	int mode;

	return address && !copy_from_kernel_nofault(&mode, address, sizeof(mode)) && mode != IN_GUEST_MODE;
}

/*
 * A vCPU that is in its guest, or holds the lock, is running: there is no wait
 * to measure. With posted interrupts no entry will follow either, and legs that
 * were left waiting would take an unrelated one for theirs.
 */
__always_inline void tc_vcpu_interrupt(unsigned int vcpu_id, const struct tc_batch *batch)
{
	struct tc_vcpu *vcpu = current->mm ? tc_slots_find(&tc_vcpus, tc_vcpu_key(vcpu_id)) : NULL;
	unsigned int i, legs = tc_batch_count(batch);

	if (unlikely(batch->groups & TC_GROUP_FINE))
		tc_batch_stamp(batch, TC_POINT_VCPU_INTERRUPT, tc_now(), vcpu_id);
	if (!vcpu || !(batch->groups & TC_GROUP_DEFAULT) || test_and_set_bit_lock(0, &vcpu->busy))
		return;
	if (tc_is_always_on() && !vcpu->waiting.count)
		tc_held_pass(tc_held_waiting(batch, batch->ids[0]), &vcpu->waiting);
	for (i = 0; i < legs; i++)
		tc_batch_add(&vcpu->waiting, batch->ids[i], batch->groups, batch->since);
	clear_bit_unlock(0, &vcpu->busy);
	/* KVM sets the mode, has a barrier, and then fires kvm_entry. So that sees our legs, or we its mode. */
	smp_mb__after_atomic();
	if (tc_vcpu_outside_guest(vcpu) || test_and_set_bit_lock(0, &vcpu->busy))
		return;
	vcpu->waiting.count = 0;
	clear_bit_unlock(0, &vcpu->busy);
}

static noinline void tc_vcpu_runs(struct tc_vcpu *vcpu, unsigned int vcpu_id)
{
	u64 now;

	if (test_and_set_bit_lock(0, &vcpu->busy))
		return;
	now = tc_now();
	tc_check_wait(vcpu->waiting.since, now);
	tc_batch_stamp(&vcpu->waiting, TC_POINT_VCPU_RUN, now, vcpu_id);
	vcpu->waiting.count = 0;
	clear_bit_unlock(0, &vcpu->busy);
}

/* The tracepoint's later arguments have changed, but never its first. */
TC_HANDLER(tc_on_vcpu_entry, (void *hook, struct kvm_vcpu *entering), (hook, entering))
{
	struct tc_vcpu *vcpu = tc_slots_get(&tc_vcpus, tc_vcpu_key(entering->vcpu_id));

	if (!vcpu)
		return;
	WRITE_ONCE(vcpu->mode, &entering->mode);
	tc_exits_enter(&vcpu->exits, entering);
	if (READ_ONCE(vcpu->waiting.count))
		tc_vcpu_runs(vcpu, entering->vcpu_id);
}

/* ns is the whole halt, not the delay of the wake-up. */
TC_HANDLER(tc_on_vcpu_wakeup, (void *hook, u64 ns, bool waited), (hook, ns, waited))
{
	tc_event(TC_POINT_VCPU_HALT, ns, waited, current->pid, 0);
	tc_exit_forget();
}

TC_HANDLER(tc_on_vcpu_exit, (void *hook, u32 reason, int error), (hook, reason, error))
{
	/* A signal has nothing to do with why the vCPU left its guest. */
	if (error == -EINTR) {
		reason = KVM_EXIT_INTR;
		tc_exit_forget();
	}
	tc_event(TC_POINT_VCPU_EXIT, 0, reason, current->pid, 0);
	tc_exit_begins(reason == KVM_EXIT_MMIO ? TC_EXIT_MMIO : TC_EXIT_USER, reason);
}

TC_HANDLER(tc_on_tsc_offset, (void *hook, unsigned int vcpu_id, u64 before, u64 after),
	   (hook, vcpu_id, before, after))
{
	if (before != after)
		tc_event(TC_POINT_TSC_OFFSET, before, vcpu_id, current->tgid, after);
}

struct tc_hook tc_vcpu_hooks[] = {
	TC_TRACEPOINT("kvm_entry", "kvm_vcpu", tc_on_vcpu_entry, DEFAULT, .module = "kvm",
		      .points = { TC_POINT_VCPU_RUN }),
	TC_TRACEPOINT("kvm_vcpu_wakeup", "number,number", tc_on_vcpu_wakeup, SCHED, .module = "kvm",
		      .points = { TC_POINT_VCPU_HALT }),
	TC_TRACEPOINT("kvm_userspace_exit", "number,number", tc_on_vcpu_exit, SCHED, .module = "kvm",
		      .points = { TC_POINT_VCPU_EXIT }),
	TC_TRACEPOINT("kvm_write_tsc_offset", "number,number,number", tc_on_tsc_offset, BOUNDARY, .module = "kvm",
		      .points = { TC_POINT_TSC_OFFSET }),
	{}
};

void tc_vcpu_reset(void)
{
	tc_slots_clear(&tc_vcpus);
	tc_exits_reset();
}

int tc_vcpu_init(void)
{
	return tc_slots_init(&tc_vcpus, tc_sizes.threads / 2, sizeof(struct tc_vcpu), 120 * HZ);
}

void tc_vcpu_uninit(void)
{
	tc_slots_uninit(&tc_vcpus);
}
