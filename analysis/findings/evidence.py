# SPDX-License-Identifier: MIT
"""What the stacks of a finding's excess have that those of fast journeys have not."""

import pandas as pd

from timecapsule.analysis.findings.causes import KERNEL_BUSY
from timecapsule.analysis.findings.finding import Cluster, Finding, Profile
from timecapsule.analysis.units import counted, format_ns, format_share
from timecapsule.analysis.waits import functions
from timecapsule.analysis.waits.stacks import KEEPS_INTERRUPTS_OFF, Activity

MOST_STACKS = 200
_COMMON = 0.7
"""A function is the culprit if it is the innermost that is on this share of the stacks, by time."""
_NAMED_BY_FUNCTION = (KERNEL_BUSY, "blocked", "host-memory")
_NO_STACK = (Activity.USER.word, Activity.GUEST.word, Activity.VMM.word)
_ONCE_A_STALL = [Activity(each).word for each in KEEPS_INTERRUPTS_OFF]
_HOW = {
    Activity.UNPREEMPTED.word: "in kernel code that did not give way",
    Activity.SOFTIRQS_OFF.word: "in kernel code with softirqs off",
    Activity.INTERRUPTS_OFF.word: "in kernel code with interrupts off",
    Activity.SOFTIRQ.word: "in a softirq",
    Activity.KERNEL.word: "in kernel code",
    Activity.USER.word: "in user space",
    Activity.GUEST.word: "in a guest",
}


def heaviest(part: pd.DataFrame, column: str) -> str | None:
    """The value that goes with the most time, unless most of the time goes with none."""
    sums = part.groupby(column)["weighted"].sum()
    named = sums.drop("", errors="ignore")
    return str(named.idxmax()) if named.sum() >= sums.sum() / 2 > 0 else None


def _stacks(part: pd.DataFrame) -> pd.Series:
    return part[part["stack"] != ""].groupby("stack")["weighted"].sum().sort_values(ascending=False)


def ticks_bear_out(part: pd.DataFrame) -> bool:
    """Whether the kernel was seen to run. A pause of the whole machine makes one tick late, and no more."""
    seen = part["weighted"][(part["stack"] != "") & ~part["activity"].isin(_ONCE_A_STALL)].sum()
    return bool(seen >= _COMMON * part["weighted"].sum())


def has_one_place(part: pd.DataFrame) -> bool:
    """Whether late ticks came in one function, which pauses of the whole machine would not."""
    late = _stacks(part[part["activity"].isin(_ONCE_A_STALL)])
    places = late.groupby(functions.innermost).sum()
    return bool(late.sum() < part["weighted"].sum() / 2 or places.max() >= _COMMON * late.sum())


def add_stacks(finding: Finding, part: pd.DataFrame, fast: pd.Series, cluster: Cluster) -> None:
    """`fast` has the time that a fast journey spends on each stack."""
    whole, stacks = part["weighted"].sum(), _stacks(part)
    running, stackless = part["state"] == "running", part["stack"] == ""
    between_faults = running & stackless & (part["activity"] == Activity.MEMORY.word)
    in_kernel = (running | (part["state"] == "asleep")) & ~part["activity"].isin(_NO_STACK) & ~between_faults
    known = (part["actor"] != "") & ~(in_kernel & stackless)
    finding.accounted = round(
        float(part["weighted"][known | part["actor"].isin(cluster.NO_THREADS)].sum() / whole), 4
    )
    finding.of_a_vm = heaviest(part, "kind") in ("vcpu", "backend")
    sums = part.groupby(["node", "actor", "state", "stack"])["weighted"].sum().nlargest(MOST_STACKS)
    finding.profile = [
        Profile(
            row["node"],
            row["actor"],
            row["state"],
            list(functions.split(row["stack"])),
            round(row["weighted"]),
        )
        for row in sums.reset_index().to_dict("records")
    ]
    unsampled = running & (part["activity"] == "") | between_faults
    if stacks.sum() >= (whole - part["weighted"][unsampled].sum()) / 2 > 0:
        _name_the_function(finding, stacks, fast)
    elif 0 < finding.excess_ns < cluster.late_ns.get(finding.node, 0):
        late = format_ns(cluster.late_ns[finding.node])
        finding.evidence.append(
            f"Stacks are taken only from {late} up: record with a lower `late` to get them."
        )
    finding.evidence += [*_running(part), *_woken(part), *_exits(part, max(finding.journeys, 1))]


def _name_the_function(finding: Finding, stacks: pd.Series, fast: pd.Series) -> None:
    slow, usual = functions.time_by_function(stacks.items()), functions.time_by_function(fast.items())
    more = {name: ns - usual[name] * finding.journeys for name, ns in slow.items()}
    common = {name for name, ns in more.items() if ns >= _COMMON * max(*more.values(), 1)}
    finding.stack = list(functions.split(str(stacks.index[0])))
    for stack in (functions.split(str(text)) for text in stacks.index):
        if culprit := next((name for name in stack if name in common), None):
            finding.stack = list(stack)
            if finding.cause in _NAMED_BY_FUNCTION:
                task = f" in {finding.culprit}" if finding.culprit else ""
                finding.culprit = culprit + task
            fast_ones = (
                "" if finding.throughout else f", against {format_ns(usual[culprit])} in a fast journey"
            )
            share, each = format_share(slow[culprit] / stacks.sum()), slow[culprit] / max(finding.journeys, 1)
            finding.evidence.append(
                f"{culprit} is on {share} of the stacks: {format_ns(each)} each time{fast_ones}."
            )
            return


def _work(activity: str, text: str) -> str:
    stack = functions.split(text)
    if activity == Activity.INTERRUPT.word:
        return f"in the interrupt handler {stack[0]}"
    if activity == Activity.SOFTIRQ.word and len(stack) == 1:  # it was timed, and not sampled
        return f"in the timer {stack[0]}"
    work = functions.deferred_work(stack)
    return f"in {work}" if work and activity != Activity.INTERRUPTS_OFF.word else _HOW[activity]


def _running(part: pd.DataFrame) -> list[str]:
    sampled = part[part["activity"].isin([*_HOW, Activity.INTERRUPT.word])]
    if sampled["weighted"].sum() < part["weighted"].sum() / 4:
        return []
    sums = sampled.groupby(["activity", "stack"], as_index=False)[["weighted"]].sum()
    shares = sums["weighted"].groupby(list(map(_work, sums["activity"], sums["stack"]))).sum()
    shares = (shares / shares.sum()).nlargest(3)
    return [
        f"The CPU was {', '.join(f'{work} ({format_share(x)})' for work, x in shares.items() if x >= 0.05)}."
    ]


def _woken(part: pd.DataFrame) -> list[str]:
    if not (waker := heaviest(part, "waker")):
        return []
    own = functions.telling(functions.split(heaviest(part[part["waker"] == waker], "waker_stack") or ""))
    slept = f", which had itself been asleep in {functions.SEPARATOR.join(own[:6])}" if own else ""
    return [f"It was woken by {waker}{slept}."]


def _exits(part: pd.DataFrame, journeys: int) -> list[str]:
    sums = (part[["exits", "exit_ns"]].mul(part["weighted"] / part["ns"], axis=0)).groupby(part["exit"]).sum()
    sums = sums[sums["exit_ns"] >= part["weighted"].sum() / 10].nlargest(3, "exit_ns") / journeys
    return [
        f"Each was held up by {counted(max(round(row['exits']), 1), 'exit')} for {name}, "
        f"which took {format_ns(row['exit_ns'])}."
        for name, row in sums.iterrows()
    ]
