# SPDX-License-Identifier: MIT
"""Checks of a run in which host-b was kept busy and guest-b was then saved and restored.

The lab's test makes such a run, and two of them are kept in format-1/.
"""

import json

import pytest

MS = 1_000_000
SCHEDULER_WORK_NS = 250_000
"""From the start of a wake-up to the end of the switch that follows, which is 100 to 200 µs when emulated.

Our wait for the CPU runs from the start of the wake-up to the end of the switch, and schedstat's from the run
queue to the start of the switch, so ours is the longer by up to this much. Only a wait that begins with a
preemption can be shorter: Linux dates that from the other task's wake-up, and we from the switch.
"""


def assert_agrees_with_schedstat(trace, culprit="sh"):
    """Returns each thread's runnable time, by us and by schedstat."""
    before, after = json.loads((trace.folder / "schedstat.json").read_text())
    threads = trace.threads("host-b")
    first, last = (threads.start_ns[threads.task == reader].max() for reader in ("read-before", "read-after"))
    threads = threads.assign(preempted=threads.groupby("thread").state.shift() == "running")
    ended = threads.start_ns + threads.duration_ns
    runnable = threads[(threads.state == "runnable") & ended.between(first, last)]
    assert len(after) >= 2
    sums = []
    for thread in after:
        own = runnable[runnable.thread == int(thread)]
        ours, theirs = own.duration_ns.sum(), after[thread] - before[thread]
        assert -own.preempted.sum() * SCHEDULER_WORK_NS <= ours - theirs <= len(own) * SCHEDULER_WORK_NS
        sums.append((ours, theirs))
    waits = trace.waits.query("node == 'host-b' and state == 'runnable' and not own and culprit != ''")
    assert waits.groupby("culprit", observed=True).duration_ns.sum().idxmax() == culprit
    return sums


def assert_agrees_with_stolen_time(trace):
    """Returns the vCPU's runnable time, by us and by the guest."""
    states = trace.vcpus("host-b")
    (domain,) = set(states.domain) - {0}
    states = states[states.domain == domain]
    stolen = trace.events("guest-b").query("point == 'stolen.time'")
    stolen = stolen[stolen.time_ns.between(states.start_ns.min(), states.start_ns.max())]
    assert len(stolen) > 10
    ended = states.start_ns + states.duration_ns
    runnable = states[
        (states.state == "runnable") & ended.between(stolen.time_ns.min(), stolen.time_ns.max())
    ]
    ours, theirs = runnable.duration_ns.sum(), stolen.c.max() - stolen.c.min()
    assert ours == pytest.approx(theirs, rel=0.1)
    assert "domain 0" in set(
        trace.waits.culprit[trace.waits.thread == f"vCPU 0 of domain {domain} (guest-b)"]
    )
    return ours, theirs


def assert_new_epoch(trace):
    complete = trace.journeys.query("status == 'complete'")
    assert len(complete) >= 190
    assert trace.counts["negative_segments"] == 0
    assert complete.total_ns.max() < 2000 * MS
    assert list(trace.clocks.epoch[trace.clocks.node == "guest-b"]) == [0, 1]
    assert any(warning.startswith("guest-b: a new clock epoch") for warning in trace.warnings)
