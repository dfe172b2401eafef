// SPDX-License-Identifier: GPL-2.0-only
#include "exits.h"
#include "settings.h"

#define TC_EXIT_DETAIL_BITS 48

DEFINE_PER_CPU(struct tc_exits *, tc_exiting);

/* NULL if the thread has been moved since it left the guest. */
static __always_inline struct tc_exits *tc_own_exits(void)
{
	struct tc_exits *exits = __this_cpu_read(tc_exiting);

	return exits && exits->thread == current ? exits : NULL;
}

/* The first reason stands, as when a port is passed on to user space. */
__always_inline void tc_exit_begins(unsigned int reason, u64 detail)
{
	struct tc_exits *exits = tc_own_exits();

	if (!exits || exits->left)
		return;
	exits->reason = reason;
	exits->sums[reason].detail = detail;
	exits->left = tc_now();
}

__always_inline void tc_exit_forget(void)
{
	struct tc_exits *exits = tc_own_exits();

	if (exits)
		exits->left = 0;
}

static u64 tc_microseconds(u64 cycles)
{
	return min_t(u64, cycles * 1000 / tsc_khz, U32_MAX);
}

static noinline void tc_exits_flush(struct tc_exits *exits, u64 now)
{
	u64 length = now - (exits->since ?: exits->left);
	const struct tc_exit_sum *most = exits->sums, *sum;

	for (sum = exits->sums; sum < exits->sums + TC_EXIT_REASONS; sum++)
		if (sum->cycles > most->cycles)
			most = sum;
	/* After a long time in the guest, one long exit stands for itself. */
	if (now - exits->left > tc_settings.late)
		length = min(length, most->cycles);
	if (most->cycles >= length / 8)
		tc_ring_write(TC_RECORD_EVENT, TC_POINT_VCPU_OUTSIDE,
			      tc_microseconds(length) << 32 | tc_microseconds(most->cycles), now,
			      most - exits->sums, current->pid,
			      min_t(u64, most->count, U16_MAX) << TC_EXIT_DETAIL_BITS |
			      (most->detail & GENMASK_ULL(TC_EXIT_DETAIL_BITS - 1, 0)));
	memset(exits->sums, 0, sizeof(exits->sums));
	exits->since = now;
}

noinline void tc_exit_ends(struct tc_exits *exits, const struct kvm_vcpu *vcpu)
{
	struct tc_exit_sum *sum = &exits->sums[exits->reason % TC_EXIT_REASONS];
	u64 now = tc_now();

	sum->cycles += now - exits->left;
	sum->count++;
	if (exits->reason == TC_EXIT_MMIO)
		sum->detail = READ_ONCE(vcpu->run->mmio.phys_addr);
	if (unlikely(now - exits->since > tc_settings.late))
		tc_exits_flush(exits, now);
	exits->left = 0;
}

TC_HANDLER(tc_on_port, (void *hook, u32 write, u32 port), (hook, write, port))
{
	tc_exit_begins(TC_EXIT_PORT, port);
}

TC_HANDLER(tc_on_msr, (void *hook, u32 write, u32 number), (hook, write, number))
{
	tc_exit_begins(TC_EXIT_MSR, number);
}

TC_HANDLER(tc_on_cpuid, (void *hook, u32 leaf), (hook, leaf))
{
	tc_exit_begins(TC_EXIT_CPUID, leaf);
}

TC_HANDLER(tc_on_hypercall, (void *hook, u32 number), (hook, number))
{
	tc_exit_begins(TC_EXIT_HYPERCALL, number);
}

/* Unlike the tracepoint, this is spared a doorbell's faults. The address would tell where the guest's kernel lies. */
static void tc_on_page_fault(const struct tc_hook *hook, const struct pt_regs *regs)
{
	tc_exit_begins(TC_EXIT_PAGE_FAULT, 0);
}

#define TC_EXITING .module = "kvm", .points = { TC_POINT_VCPU_OUTSIDE }

struct tc_hook tc_exit_hooks[] = {
	TC_TRACEPOINT("kvm_pio", "_,number", tc_on_port, STACKS, TC_EXITING),
	TC_TRACEPOINT("kvm_msr", "_,number", tc_on_msr, STACKS, TC_EXITING),
	TC_TRACEPOINT("kvm_cpuid", "number", tc_on_cpuid, STACKS, TC_EXITING),
	TC_TRACEPOINT("kvm_hypercall", "number", tc_on_hypercall, STACKS, TC_EXITING),
	TC_FUNCTION("kvm_tdp_page_fault", "-", tc_on_page_fault, STACKS, TC_EXITING),
	{}
};

void tc_exits_reset(void)
{
	int cpu;

	for_each_possible_cpu(cpu)
		per_cpu(tc_exiting, cpu) = NULL;
}
