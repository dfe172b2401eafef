# SPDX-License-Identifier: MIT
"""The cause that a piece of a segment gives, by what the thread or the CPU was doing in it."""

import numpy as np
import pandas as pd

from timecapsule.analysis.findings.causes import KERNEL_BUSY, UNEXPLAINED
from timecapsule.analysis.journeys.sites import UNTRACED
from timecapsule.analysis.waits import functions
from timecapsule.analysis.waits.explain import NEIGHBOUR, NIC, STEAL
from timecapsule.analysis.waits.stacks import IN_KERNEL, KEEPS_THREADS_OFF, Activity

WAIT_CAUSES = {
    "vcpu": "vcpu-wait",
    "backend": "backend-wait",
    "softirq": "softirq-wait",
    "reader": "slow-reader",
}
_BY_KIND = {STEAL: STEAL, NIC: "interrupt-deferred", NEIGHBOUR: "neighbour-wait"}
_MOSTLY, _STOPPED_PART = 0.75, 0.25
SEEN = dict.fromkeys(["actor", "kind", "state", "activity", "stack", "waker", "waker_stack", "exit"], "")
COUNTED = {"exits": 0.0, "exit_ns": 0.0}
"""What a piece of excess keeps of its wait, and what it has without one. `actor` is the wait's thread."""


def _doing(waits: pd.DataFrame, *activities: int) -> pd.Series:
    return waits["activity"].isin([Activity(each).word for each in activities])


def _stood_still(waits: pd.DataFrame) -> pd.Series:
    """Whether the guest was seen to stop during that journey. Then whatever had its CPU was held up too."""
    if not (stopped := _doing(waits, Activity.STOPPED)).any():
        return stopped
    ns, visit = waits["duration_ns"], [waits["journey"], waits["node"]]
    return (ns * stopped).groupby(visit).transform("sum") > ns.groupby(visit).transform("sum") * _STOPPED_PART


def wait_causes(waits: pd.DataFrame) -> pd.Series:
    """Where a thread was kept from acting, or the layer underneath stood still. These come first."""
    runnable, foreign = waits["state"] == "runnable", (waits["culprit"] != "") & ~waits["own"]
    cause = waits["kind"].map(WAIT_CAUSES).fillna(UNEXPLAINED).where(runnable & foreign).astype(object)
    cause = cause.mask(waits["detail"].str.startswith("idle") & ~foreign, "idle-exit")
    cause = cause.mask(runnable & foreign & _doing(waits, *KEEPS_THREADS_OFF), KERNEL_BUSY)
    cause = cause.mask(runnable & _stood_still(waits), UNTRACED)
    cause = cause.mask(~runnable & _doing(waits, Activity.VMM), "vm-paused")
    cause = cause.mask(~runnable & _doing(waits, Activity.MEMORY), "host-memory")
    cause = cause.mask(waits["state"] == "throttled", "cpu-throttled")
    return waits["kind"].map(_BY_KIND).astype(object).combine_first(cause)


def own_causes(waits: pd.DataFrame) -> pd.Series:
    """What the thread or the CPU did itself. These count where no queue and no protocol explains the time.

    A thread's own system calls are the kernel's time only where they are most of its running in that
    segment. Then so is its running that no tick fell into.
    """
    running, in_kernel = waits["state"] == "running", _doing(waits, *IN_KERNEL)
    sampled = waits["duration_ns"] * (running & (waits["activity"] != ""))
    thread = [waits["segment"], waits["thread"]]
    kernel, own = ((sampled * factor).groupby(thread).transform("sum") for factor in (in_kernel, 1))
    # Of a vCPU, only the time outside its guest has pieces.
    mostly = kernel > np.where(
        waits["kind"] == "vcpu", sampled.groupby(waits["segment"]).transform("sum") / 2, _MOSTLY * own
    )
    busy = running & mostly & (in_kernel | (waits["activity"] == ""))
    busy |= _doing(waits, *KEEPS_THREADS_OFF) & ~(running & _doing(waits, Activity.UNPREEMPTED))
    busy &= waits["start_ns"] < waits["backlog_ns"]
    paging = [
        text for text in waits["stack"].unique() if functions.pages_in_for_a_guest(functions.split(text))
    ]
    cases = {
        "host-memory": (waits["state"] == "asleep") & waits["stack"].isin(paging),
        "blocked": _doing(waits, Activity.BLOCKED),
        UNTRACED: _doing(waits, Activity.STOPPED),
        KERNEL_BUSY: busy,
    }
    causes = pd.Series(np.select(list(cases.values()), list(cases), ""), waits.index, dtype=object)
    return causes.mask(causes == "")


def seen_in(waits: pd.DataFrame, ns: pd.Series) -> pd.DataFrame:
    """The waits, as pieces of excess of those lengths."""
    part = ns / waits["duration_ns"].clip(lower=1)
    return waits.assign(ns=ns, actor=waits["thread"], **{name: waits[name] * part for name in COUNTED})


def explain_rest(rest: pd.DataFrame, waits: pd.DataFrame, on: list[str]) -> pd.DataFrame:
    """Cut each of the `rest` by its waits, which share the columns `on`, and give those their own causes.

    `rest` has `ns`, and a `cause` and a `node` for where the waits have none, or it is `settled`.
    From its `backlog_ns` on, the thread was at work on earlier packets.
    """
    plain = rest.assign(thread="", culprit="", detail="", **SEEN, **COUNTED)
    if waits.empty or rest.empty:
        return plain
    waits = waits.merge(rest.assign(of=np.arange(len(rest))), on=on, suffixes=("", "_rest"))
    causes = own_causes(waits).mask(waits["settled"])
    claimed = waits.groupby("of")["duration_ns"].transform("sum").clip(lower=1)
    pieces = seen_in(waits, waits["duration_ns"] * np.minimum(waits["ns"] / claimed, 1) // 1)
    pieces = pieces.assign(
        cause=causes.fillna(waits["cause"]),
        node=waits["node"].where(causes.notna(), waits["node_rest"]),
        **{name: waits[name].where(causes.notna(), "") for name in ("thread", "culprit", "detail")},
    )
    left = rest["ns"].to_numpy() - np.bincount(pieces["of"], pieces["ns"], len(rest))
    return pd.concat(
        [plain.assign(ns=left)[left > 0], pieces.loc[pieces["ns"] > 0, plain.columns]], ignore_index=True
    )
