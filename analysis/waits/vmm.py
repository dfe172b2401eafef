# SPDX-License-Identifier: MIT
"""Why a KVM vCPU was outside its guest, or a backend stood still: the host's memory, or the VMM."""

from functools import cached_property

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import Array
from timecapsule.analysis.waits import functions
from timecapsule.analysis.waits.stacks import IN_KERNEL, Activity, Stacks
from timecapsule.analysis.waits.tracks import ASLEEP, RUNNABLE, RUNNING, THROTTLED, UNKNOWN

KVM_EXITS = {2: "IO", 3: "HYPERCALL", 5: "HLT", 6: "MMIO", 7: "IRQ_WINDOW_OPEN", 8: "SHUTDOWN", 10: "INTR"}
KVM_EXITS |= {24: "SYSTEM_EVENT", 26: "IOAPIC_EOI", 29: "X86_RDMSR", 30: "X86_WRMSR", 31: "DIRTY_RING_FULL"}
EXITS = ["exit", "exits", "exit_us", "of"]
"""The columns that `Stacks.exits` adds."""
_EXITS = ("I/O port {:#x}", "MMIO at {:#x}", "MSR {:#x}", "CPUID {:#x}", "hypercall {}", "a page fault")
"""As `enum tc_exit_reason` numbers them. The next is an exit to user space."""
_PAGE_FAULT = len(_EXITS) - 1
"""Those before it are instructions of the guest's."""
_FAULTING = 1 / 4
"""A fault also costs the way out and in and a colder TLB, which pass for the guest's time. So a stretch in
which faults have this part is all theirs."""
_OWN_CODE = (Activity.KERNEL, Activity.UNPREEMPTED, Activity.WAITING, Activity.BLOCKED)


def exit_name(code: int) -> str:
    reason, detail = code >> 48, code & (1 << 48) - 1
    if code == UNKNOWN:
        return ""
    return (
        _EXITS[reason].format(detail) if reason < len(_EXITS) else f"KVM_EXIT_{KVM_EXITS.get(detail, detail)}"
    )


def with_exits(pieces: pd.DataFrame) -> pd.DataFrame:
    """Give each piece its part of its stretch's exits: the `exit`, how many `exits`, and their `exit_ns`."""
    code, exits, exit_us, of = (
        pieces[name].fillna(UNKNOWN).to_numpy(np.int64) if name in pieces else np.full(len(pieces), UNKNOWN)
        for name in EXITS
    )
    state, start, end = (pieces[name].to_numpy() for name in ("state", "start", "end"))
    # An exit during which the vCPU lost its CPU is long for that reason alone.
    code = np.where((state == RUNNABLE) | (state == THROTTLED), UNKNOWN, code)
    part = (end - start) / np.maximum(of, 1) * (code != UNKNOWN)
    return pieces.assign(exit=code, exits=exits * part / 1000, exit_ns=exit_us * part)


class Vmms:
    """Of one host."""

    def __init__(self, stacks: Stacks) -> None:
        self.stacks, self.threads = stacks, stacks.threads
        named = [vcpu["tid"] for vm in stacks.node.vms for vcpu in vm.get("vcpus", []) if vcpu.get("tid")]
        self.vcpus = np.unique(np.r_[named, self.threads.halts.key, self.threads.exits.key].astype(np.int64))

    @cached_property
    def processes(self) -> Array:
        return self.threads.process(self.vcpus)

    def explain(self, pieces: pd.DataFrame, wanted: Array | None = None) -> pd.DataFrame:
        """For what `Stacks.explain` gives. `wanted` says where a vCPU had work, by default everywhere.

        KVM halts a vCPU while a worker fetches its page, so such a halt is told by that worker's sleep.
        """
        if not self.stacks or not len(self.vcpus) or pieces.empty:
            return pieces
        is_vcpu, asleep = pieces["thread"].isin(self.vcpus), pieces["state"] == ASLEEP
        key = np.where(is_vcpu & asleep & (True if wanted is None else wanted), 0, UNKNOWN)
        pieces = self.stacks.page_ins.cut(pieces, key)
        pieces = self.stacks.exits.cut(pieces, pieces["thread"].to_numpy())
        thread, activity, stack = (pieces[name].to_numpy() for name in ("thread", "activity", "stack"))
        own = pieces["state"].isin([ASLEEP, RUNNING]).to_numpy()
        vcpu, code = own & np.isin(thread, self.vcpus), own & np.isin(activity, _OWN_CODE)
        left = vcpu & ((activity == Activity.USER) | code & ~self.stacks.test(stack, functions.is_inside_kvm))
        of_a_vm = np.isin(self.threads.process(thread), self.processes)
        faults = code & of_a_vm & self.stacks.test(stack, functions.waits_for_memory)
        kind, exits, exit_us, of = (pieces[name].to_numpy() for name in EXITS)
        faulting = vcpu & (kind >> 48 == _PAGE_FAULT) & (exit_us >= of * _FAULTING)
        faults |= faulting & ~left & np.isin(activity, [Activity.GUEST, Activity.KERNEL])
        # Short exits that the guest's own instructions made are the cost of its code.
        short = np.isin(kind >> 48, range(_PAGE_FAULT)) & (exit_us * 1000 < exits * self.stacks.node.late_ns)
        asked = vcpu & short & ~faults & ~np.isin(activity, [Activity.SOFTIRQ, Activity.INTERRUPT])
        paging = pieces.pop("paging").to_numpy() * (~left & ~faults & (activity != Activity.BLOCKED))
        cases = {Activity.MEMORY: faults | (paging > 0), Activity.GUEST: asked, Activity.VMM: left}
        return pieces.assign(
            activity=np.select(list(cases.values()), list(cases), activity),
            stack=np.where(paging > 0, paging, stack * ~asked),
        )

    def outside(self, pieces: pd.DataFrame) -> Array:
        """Which of a vCPU's pieces the host spent on something other than the guest or its halt."""
        start = pieces["start"].to_numpy()
        polls = self.threads.halts.at(pieces["thread"].to_numpy(), start)["halted"] == 1
        in_kernel = (pieces["state"] == RUNNING) & pieces["activity"].isin(IN_KERNEL) & ~polls
        return (in_kernel | pieces["activity"].isin([Activity.MEMORY, Activity.VMM])).to_numpy()

    def paused(self, sleeps: pd.DataFrame) -> tuple[list[pd.DataFrame], pd.DataFrame]:
        """Cut the sleeps of a VM's other threads: into those of a vCPU while all were held, and the rest.

        A VMM stops its backends with its vCPUs, so their sleep is then no fault of theirs.
        """
        held, process = [], self.threads.process(sleeps["thread"].to_numpy())
        rest = [sleeps[~np.isin(process, self.processes)]]
        for vm in np.intersect1d(process, self.processes).tolist():
            vcpus, own = self.vcpus[self.processes == vm], sleeps[process == vm].reset_index(drop=True)
            first = self.threads.explain(own.assign(waiter=vcpus[0], sleep=own.index))
            middle = (first["start"].to_numpy() + first["end"].to_numpy()) // 2
            every = (first["state"] == ASLEEP).to_numpy(copy=True)
            for vcpu in vcpus.tolist():
                stack = self.stacks.asleep_at(np.full(len(first), vcpu), middle)[1]
                every &= (stack != 0) & ~self.stacks.test(stack, functions.is_inside_kvm)
            every &= first["sleep"].isin(own.index[~own["thread"].isin(vcpus)]).to_numpy()
            held.append(self.explain(self.stacks.explain(first[every])))
            others = first[~every & first["sleep"].isin(first["sleep"][every])]
            rest.append(
                own.take(others["sleep"]).assign(**{x: others[x].to_numpy() for x in ("start", "end")})
            )
            rest.append(own[~own.index.isin(first["sleep"][every])])
        return held, pd.concat(rest)
