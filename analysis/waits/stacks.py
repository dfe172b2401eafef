# SPDX-License-Identifier: MIT
"""What one node's CPUs ran and its threads slept on, from its kernel stacks."""

from collections.abc import Callable
from enum import IntEnum
from functools import cached_property

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import Array, find, firsts, mix, sort_by
from timecapsule.analysis.formats.points import Point
from timecapsule.analysis.formats.records import LOW_HALF, Mode, high_half
from timecapsule.analysis.waits import functions
from timecapsule.analysis.waits.threads import Threads
from timecapsule.analysis.waits.tracks import ASLEEP, RUNNABLE, RUNNING, UNKNOWN, Track

LONGEST_TICK_NS = 10_000_000


class Activity(IntEnum):
    """Of whatever had the CPU, or of a sleep. docs/stalls.md explains them."""

    NONE = 0
    USER = 1
    GUEST = 2
    KERNEL = 3
    UNPREEMPTED = 4
    SOFTIRQS_OFF = 5
    SOFTIRQ = 6
    INTERRUPTS_OFF = 7
    INTERRUPT = 8
    WAITING = 9
    BLOCKED = 10
    MEMORY = 11
    VMM = 12
    STOPPED = 13

    @property
    def word(self) -> str:
        return self.name.lower().replace("_", " ") if self else ""


IN_KERNEL = range(Activity.KERNEL, Activity.INTERRUPT + 1)
KEEPS_THREADS_OFF = range(Activity.UNPREEMPTED, Activity.INTERRUPT + 1)
KEEPS_SOFTIRQS_OFF = range(Activity.SOFTIRQS_OFF, Activity.INTERRUPT + 1)
KEEPS_INTERRUPTS_OFF = range(Activity.INTERRUPTS_OFF, Activity.INTERRUPT + 1)


def _activities(flags: Array) -> Array:
    mode = flags & Mode.MASK.value
    cases = {
        Activity.USER: mode == Mode.USER,
        Activity.GUEST: mode == Mode.GUEST,
        Activity.INTERRUPT: mode == Mode.INTERRUPT,
        Activity.INTERRUPTS_OFF: flags & Mode.IRQS_OFF.value != 0,
        Activity.SOFTIRQ: mode == Mode.SOFTIRQ,
        Activity.SOFTIRQS_OFF: flags & Mode.SOFTIRQS_OFF.value != 0,
        Activity.UNPREEMPTED: flags & Mode.UNPREEMPTED.value != 0,
    }
    return np.select(list(cases.values()), list(cases), Activity.KERNEL)


class Stacks:
    """Adds `activity` and `stack`, an event's id or 0, to pieces of time.

    `seen_below` says that a pause of this whole node would be known from elsewhere.
    """

    def __init__(self, threads: Threads, seen_below: bool) -> None:
        self.threads, self.node, self._seen_below = threads, threads.node, seen_below

    def __bool__(self) -> bool:
        return self.threads.has(Point.CPU_SAMPLE) or self.threads.has(Point.THREAD_SLEPT)

    def test(self, stacks: Array, holds: Callable[[functions.Stack], bool]) -> Array:
        codes, distinct = pd.factorize(stacks)
        return np.array([holds(self.node.stack(each)) for each in distinct.tolist()], bool)[codes]

    @cached_property
    def _samples(self) -> pd.DataFrame:
        """By CPU and time. The last row stands for no sample."""
        events, time, cpu = self.threads.events(Point.CPU_SAMPLE)
        order = sort_by(cpu, time)
        events, time, cpu = events[order], time[order], cpu[order]
        since = time - (events["c"] * (1e9 / self.node.tsc_hz)).astype(np.int64)
        activity = _activities(events["a"])
        exact = np.isin(activity, KEEPS_INTERRUPTS_OFF)
        if not self._seen_below:
            # A tick that is late, or finds the same instruction again, may well mean that the vCPU stood.
            again = (events["id"] == np.roll(events["id"], 1)) & (events["id"] != 0) & ~firsts(cpu)
            activity[exact | again | np.roll(again, -1)] = Activity.STOPPED
        columns = {
            "cpu": cpu,
            "since": np.where(firsts(cpu), since, np.clip(since, np.roll(time, 1), time)),
            "time": time,
            "thread": events["b"],
            "activity": activity,
            "stack": events["id"],
            "exact": exact,
        }
        none = {"cpu": UNKNOWN, "thread": UNKNOWN}
        return pd.DataFrame(
            {name: np.append(column.astype(np.int64), none.get(name, 0)) for name, column in columns.items()}
        )

    @cached_property
    def _sampled(self) -> Track:
        """By CPU: the `sample` that stands for this time, or if `past`, the one before it."""
        samples = self._samples[:-1]
        cpu, rows = samples["cpu"].to_numpy(), np.arange(len(samples))
        time = samples[["since", "time"]].to_numpy().ravel()
        return Track(cpu.repeat(2), time, sample=rows.repeat(2), past=np.tile([0, 1], len(rows)))

    def on_cpu(self, pieces: pd.DataFrame, cpu: Array, runner: str | None) -> pd.DataFrame:
        """Cut by the samples of these CPUs, or if `runner` names a column, by those of that thread.

        A tick tells of one moment. It speaks for the time around it only in the segment that it fell into.
        """
        pieces = self._sampled.cut(pieces.assign(on=cpu), cpu)
        samples = {name: column.to_numpy() for name, column in self._samples.items()}
        row, past, on = (pieces.pop(name).to_numpy() for name in ("sample", "past", "on"))

        def speaks(row: Array, past: Array | bool) -> Array:
            time, exact = samples["time"][row], samples["exact"][row] == 1
            inside = (pieces["opens"] <= time) & (time <= pieces["closes"])
            near = inside & (pieces["start"] - time < LONGEST_TICK_NS)
            own = samples["thread"][row] == pieces[runner] if runner else True
            return (samples["cpu"][row] == on) & own & np.where(exact, np.logical_not(past), near)

        before = np.maximum(row - 1, UNKNOWN)
        row = np.where(
            speaks(row, past == 1), row, np.where(speaks(before, True) & (past == 0), before, UNKNOWN)
        )
        return pieces.assign(
            activity=samples["activity"][row], stack=samples["stack"][row], runner=samples["thread"][row]
        )

    @cached_property
    def _slept(self) -> tuple[Array, Array, Array]:
        """For each sleep with a stack: its thread and end as one key, and then with a last row for none."""
        events, time, _ = self.threads.events(Point.THREAD_SLEPT)
        key = mix(events["b"].astype(np.int64), time)
        return key, np.append(events["id"], 0), np.append(events["a"] == 1, False)

    def of_sleeps(self, thread: Array, until: Array, waker: Array) -> tuple[Array, Array]:
        """The activity and the stack."""
        key, stacks, uninterruptible = self._slept
        row = find(key, mix(thread, until))
        stack = stacks[row]
        waiting = np.where(
            waker > 0,
            self.test(stack, lambda each: functions.sleeps_of_its_own_accord(each, True)),
            self.test(stack, lambda each: functions.sleeps_of_its_own_accord(each, False)),
        )
        activity = np.where(waiting & ~uninterruptible[row], Activity.WAITING, Activity.BLOCKED)
        return np.where(stack == 0, Activity.NONE, activity), stack

    def asleep_at(self, thread: Array, time: Array) -> tuple[Array, Array]:
        """The same for whichever sleep these threads were in."""
        found = self.threads.states.at(thread, time)
        return self.of_sleeps(thread, np.where(found["state"] == ASLEEP, found["until"], 0), found["waker"])

    def explain(self, pieces: pd.DataFrame) -> pd.DataFrame:
        """For what `Threads.explain` gives. Also adds the `waker_stack`, on which a waker itself slept."""
        if not self:
            return pieces.assign(activity=Activity.NONE.value, stack=0, waker_stack=0)
        state = pieces["state"]
        pieces = pieces.assign(runner=pieces["thread"].where(state == RUNNING, pieces["holder"]))
        cpu = np.where(state.isin([RUNNING, RUNNABLE]), pieces["cpu"], UNKNOWN)
        pieces = self.on_cpu(pieces, cpu, "runner").drop(columns="runner")
        asleep = (pieces["state"] == ASLEEP).to_numpy()
        thread, until, waker, start, end = (
            pieces[name].to_numpy()[asleep] for name in ("thread", "until", "waker", "start", "end")
        )
        activity, stack = (pieces[name].to_numpy(copy=True) for name in ("activity", "stack"))
        activity[asleep], stack[asleep] = self.of_sleeps(thread, until, waker)
        wakers = np.zeros(len(pieces), np.int64)
        wakers[asleep] = self.asleep_at(waker, (start + end) // 2)[1]
        return pieces.assign(activity=activity, stack=stack, waker_stack=wakers)

    @cached_property
    def page_ins(self) -> Track:
        """With key 0: the `paging` stack of a worker that is bringing a page in for some guest, or 0."""
        events, end, _ = self.threads.events(Point.THREAD_SLEPT)
        own = self.test(events["id"], functions.pages_in_for_a_guest)
        events, end = events[own], end[own]
        start = self.threads.states.at(events["b"].astype(np.int64), end - 1)["since"]
        time, order = np.r_[start, end], np.argsort(np.r_[start, end], kind="stable")
        order = order[np.tile(start != UNKNOWN, 2)[order]]
        under_way = np.cumsum(np.where(order < len(end), 1, -1))
        paging = np.tile(events["id"], 2)[order] * (under_way > 0)
        return Track(np.zeros(len(order)), time[order], paging=paging)

    @cached_property
    def exits(self) -> Track:
        """By vCPU thread: its costliest `exit`, and how many `exits` took how many µs `of` how many."""
        events, end, _ = self.threads.events(Point.VCPU_OUTSIDE)
        length = high_half(events["id"])
        values = {
            "exit": events["a"].astype(np.int64) << 48 | events["c"] & (1 << 48) - 1,
            "exits": events["c"] >> 48 & 0xFFFF,
            "exit_us": events["id"] & LOW_HALF,
            "of": length,
        }
        # Lengths are rounded down, so one stretch begins no earlier than the one before has ended.
        return Track(
            np.tile(events["b"], 2),
            np.r_[end, end - np.maximum(length - 1, 0) * 1000],
            **{name: np.r_[np.full(len(end), UNKNOWN), column] for name, column in values.items()},
        )
