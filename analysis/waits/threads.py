# SPDX-License-Identifier: MIT
"""What Linux's scheduler did on one node: each thread's state, and who had each CPU."""

from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import Array, find, firsts, labels, lasts, mix, sort_by
from timecapsule.analysis.formats.points import Point
from timecapsule.analysis.journeys.groups import Source
from timecapsule.analysis.waits.events import task_name, task_names
from timecapsule.analysis.waits.tracks import ASLEEP, RUNNABLE, RUNNING, STATES, THROTTLED, UNKNOWN, Track

TASK_CONTEXT, SOFTIRQ_CONTEXT = 0, 1
WOKEN = len(STATES)
LEFT_IDLE = 0xFFFF
SOFTIRQ_THREADS = ("ksoftirqd/", "napi/", "irq/")
MAX_CHAIN = 3


class _Changes(NamedTuple):
    """By thread and time: each switch to it and away from it, and each wake-up, whose `state` is WOKEN."""

    thread: Array
    time: Array
    state: Array
    cpu: Array
    waker: Array


class Threads:
    def __init__(self, source: Source, index: int) -> None:
        self._source, self._index, self.node = source, index, source.batch.nodes[index]
        batch = source.batch
        own = dict(batch.by_node(batch.events.at))[index]
        self._at, self._points = batch.events.at[own], batch.events.point[own]

    def _of(self, *points: str) -> Array:
        """The positions of these points' events."""
        found = reduce(np.logical_or, (self._points == self.node.number(point) for point in points))
        return self._at.take(np.flatnonzero(found)).astype(np.intp)

    def events(self, *points: str) -> tuple[Array, Array, Array]:
        """Records, times and CPUs."""
        at = self._of(*points)
        records = self._source.batch.take(at)
        return (
            records,
            self._source.fit.ns(self._index, records["tsc"]),
            self._source.batch.cpu.take(at).astype(np.int64),
        )

    @cached_property
    def _switches(self) -> tuple[Array, Array, Array]:
        return self.events(Point.SCHED_SWITCH)

    def __bool__(self) -> bool:
        return self.has(Point.SCHED_SWITCH)

    def has(self, point: str) -> bool:
        return bool((self._points == self.node.number(point)).any())

    def is_softirq(self, threads: Array) -> Array:
        codes, distinct = pd.factorize(threads)
        return np.array(
            [task_name(self.node, each).startswith(SOFTIRQ_THREADS) for each in distinct.tolist()], bool
        )[codes]

    @cached_property
    def _processes(self) -> dict[int, int]:
        """By thread, as of the last switch to it."""
        switches = self._switches[0]
        codes, threads = pd.factorize(switches["id"])
        last = np.empty(len(threads), np.int64)
        last[codes] = np.arange(len(codes))
        return dict(zip(threads.tolist(), switches["c"][last].tolist(), strict=True))

    def process(self, threads: Array) -> Array:
        """Each thread's process. A vhost worker counts as its QEMU's, also where it is a kernel thread."""
        codes, distinct = pd.factorize(threads)
        processes = np.array([self._processes.get(each, each) for each in distinct.tolist()], np.int64)
        for row, thread in enumerate(distinct.tolist()):
            prefix, _, owner = task_name(self.node, thread).partition("-")
            if prefix == "vhost" and owner.isdecimal():
                processes[row] = int(owner)
        return processes[codes]

    def _changes(self) -> _Changes:
        """Without the idle thread, and without the wake-ups of threads that were not asleep."""
        (switches, switched, cpu), (wakes, woken, _) = self._switches, self.events(Point.SCHED_WAKE)
        away, to = np.flatnonzero(switches["b"] != 0), np.flatnonzero(switches["id"] != 0)
        # Of records with the same time, a switch away comes first and a switch to the thread last.
        thread = np.concatenate([switches["b"][away], wakes["id"], switches["id"][to]])
        time = np.concatenate([switched[away], woken, switched[to]])
        state = np.repeat(np.array([RUNNABLE, WOKEN, RUNNING], np.int8), [len(away), len(wakes), len(to)])
        np.putmask(state[: len(away)], switches["a"][away] == 1, ASLEEP)
        order = sort_by(thread, time)
        thread, state = thread.take(order), state.take(order)

        before, after, opens = np.roll(state, 1), np.roll(state, -1), firsts(thread)
        # Always on, the record of a sleep that began long before the slow leg is missing.
        real = (thread != 0) & ((state != WOKEN) | (before == ASLEEP) | opens | bool(self.node.slow_ns))
        # A wake-up just before the switch to sleep cancels that sleep.
        state[(state == ASLEEP) & (before == WOKEN) & (after == RUNNING) & ~opens & ~lasts(thread)] = RUNNABLE
        if not real.all():
            order, thread, state = order[real], thread[real], state[real]

        # An interrupt's wake-up is not the doing of the thread that it interrupted.
        by_thread, in_softirq = wakes["a"] == TASK_CONTEXT, np.flatnonzero(wakes["a"] == SOFTIRQ_CONTEXT)
        by_thread[in_softirq] = self.is_softirq(wakes["b"][in_softirq])
        waker = np.full(len(time), UNKNOWN)
        np.copyto(waker[len(away) : len(away) + len(wakes)], wakes["b"], where=by_thread)
        cpu = np.concatenate([cpu[away], wakes["c"], cpu[to]])
        return _Changes(thread, time.take(order), state, cpu.take(order), waker.take(order))

    @cached_property
    def states(self) -> Track:
        """By thread: `state`, `since` and `until` when, the `cpu` that it has or gets next, `waker`."""
        thread, time, change, cpu, waker = self._changes()
        state = np.where(change == WOKEN, RUNNABLE, change)
        following, last = np.roll(change, -1), lasts(thread)
        # Where records are missing, a state is not followed by one that can end it, and nothing is claimed.
        ends_well = (
            (state == RUNNING) & ((following == ASLEEP) | (following == RUNNABLE))
            | (state == RUNNABLE) & (following == RUNNING)
            | (state == ASLEEP) & (following == WOKEN)
        )
        return Track(
            thread,
            time,
            state=np.where(last & (state != RUNNABLE) | ~last & ends_well, state, UNKNOWN),
            cpu=np.where(state == RUNNABLE, np.roll(cpu, -1), cpu),
            waker=np.where((state == ASLEEP) & ~last, np.roll(waker, -1), UNKNOWN),
            until=np.where(last, UNKNOWN, np.roll(time, -1)),
            since=time,
        )

    @cached_property
    def holders(self) -> Track:
        """By CPU: the thread that is its `holder`."""
        switches, time, cpu = self._switches
        track = Track(cpu, time, holder=switches["id"], before=switches["b"])
        holder, leaves = track.values["holder"], np.roll(track.values.pop("before"), -1)
        track.values["holder"] = np.where((leaves == holder) | lasts(track.key), holder, UNKNOWN)
        return track

    @cached_property
    def idle_states(self) -> Track:
        """By CPU: its `idle` state. A CPU that wakes a thread is up, though Linux says so only later."""
        events, time, cpu = self.events(
            *((Point.CPU_IDLE, Point.SCHED_WAKE) if self.has(Point.CPU_IDLE) else (Point.CPU_IDLE,))
        )
        enters = (events["point"] == self.node.number(Point.CPU_IDLE)) & (events["a"] != LEFT_IDLE)
        return Track(cpu, time, idle=np.where(enters, events["a"].astype(np.int64), UNKNOWN))

    @cached_property
    def halts(self) -> Track:
        """By vCPU thread: `halted` is 1 during a halt."""
        events, end, _ = self.events(Point.VCPU_HALT)
        halted = np.r_[np.zeros(len(end)), np.ones(len(end))]
        time = np.r_[end, end - events["id"]]
        return Track(np.r_[events["b"], events["b"]], time, halted=halted, since=time)

    @cached_property
    def exits(self) -> Track:
        events, time, _ = self.events(Point.VCPU_EXIT)
        return Track(events["b"], time, reason=events["a"], since=time)

    @cached_property
    def _recorded(self) -> Track:
        """Always on, a moment has records only `within` some slow leg's evidence."""
        events, end, _ = self.events(Point.LEG_SLOW)
        time = np.r_[self._source.fit.ns(self._index, events["tsc"] - events["c"]), end]
        order = np.argsort(time, kind="stable")
        within = np.cumsum(np.repeat([1, -1], len(end))[order])
        edge = firsts(within > 0)
        return Track(np.zeros(edge.sum()), time[order][edge], within=within[edge])

    def _where_recorded(self, pieces: pd.DataFrame) -> pd.DataFrame:
        """Between slow legs there are no records, so a state cannot be taken to have lasted."""
        if not self.node.slow_ns:
            return pieces
        pieces = self._recorded.cut(pieces, np.zeros(len(pieces), np.int64))
        within = pieces.pop("within") > 0
        return pieces.assign(state=pieces["state"].where(within, UNKNOWN))

    def _throttled(self, pieces: pd.DataFrame) -> pd.DataFrame:
        """Runnable time in which the thread's run queue, whose tag is `quota`, was out of quota.

        A run queue is known as a process's when one of its threads was running as it was throttled.
        """
        events, time, cpu = self.events(Point.CGROUP_THROTTLE, Point.CGROUP_UNTHROTTLE)
        begins = events["point"] == self.node.number(Point.CGROUP_THROTTLE)
        if not begins.any():
            return pieces.assign(quota=UNKNOWN)
        owners = pd.DataFrame({"owner": mix(self.process(events["b"]), cpu), "tag": events["id"]})
        owners = owners[begins & (events["b"] != 0)].value_counts(sort=False).reset_index()
        owners = owners.sort_values("count", ascending=False, kind="stable")
        tags = pd.unique(events["id"])
        owner = find(
            owners["owner"].to_numpy(),
            mix(self.process(pieces["thread"].to_numpy()), pieces["cpu"].to_numpy()),
        )
        key = np.append(find(tags, owners["tag"].to_numpy()), UNKNOWN)[owner]
        quota = Track(find(tags, events["id"]), time, quota=np.where(begins, events["id"], UNKNOWN))
        if self.node.slow_ns:  # its end may have come between slow legs
            tag = quota.values["quota"]
            tag[(np.roll(tag, -1) != UNKNOWN) | lasts(quota.key)] = UNKNOWN
        pieces = quota.cut(pieces, np.where(pieces["state"] == RUNNABLE, key, UNKNOWN))
        return pieces.assign(state=np.where(pieces["quota"] != UNKNOWN, THROTTLED, pieces["state"]))

    def _follow_wakers(self, pieces: pd.DataFrame, depth: int) -> pd.DataFrame:
        """Where a sleeper's waker was itself kept from running, that is the wait."""
        chained = (pieces["state"] == ASLEEP) & (pieces["waker"] > 0) & (pieces["until"] == pieces["end"])
        if depth == MAX_CHAIN or not chained.any():
            return pieces
        sleeps = pieces[chained].reset_index(drop=True)
        asked = sleeps[["start", "end"]].assign(sleep=sleeps.index, thread=sleeps["waker"])
        wakers = self._follow_wakers(self.states.cut(asked, asked["thread"].to_numpy()), depth + 1)
        kept = (wakers["state"] == RUNNABLE).to_numpy()
        mixed = (
            sleeps.take(wakers["sleep"].to_numpy())
            .reset_index(drop=True)
            .assign(start=wakers["start"], end=wakers["end"])
        )
        for column in ("thread", "state", "cpu"):
            mixed[column] = np.where(kept, wakers[column], mixed[column])
        return pd.concat([pieces[~chained], mixed], ignore_index=True)

    def explain(self, waits: pd.DataFrame) -> pd.DataFrame:
        """Cut rows of `start`, `end` and `waiter` by `state`; add `thread` (who waited), `holder`, `idle`."""
        pieces = self.states.cut(waits.assign(thread=waits["waiter"]), waits["waiter"].to_numpy())
        pieces = self._throttled(self._follow_wakers(self._where_recorded(pieces), 0))
        pieces = self.holders.cut(pieces, np.where(pieces["state"] == RUNNABLE, pieces["cpu"], UNKNOWN))
        return self.idle_states.cut(pieces, np.where(pieces["holder"] == 0, pieces["cpu"], UNKNOWN))

    def frame(self) -> pd.DataFrame:
        """Each state that a thread was in from one record to the next."""
        track, batch = self.states, self._source.batch
        old = self._at[self._at < batch.fresh[self._index]]
        since = self._source.fit.ns(self._index, batch.records["tsc"][old]).max(initial=0)
        rows = (track.values["state"] != UNKNOWN) & (track.values["until"] > since)
        if self.node.slow_ns:
            first, last = (self._recorded.time.searchsorted(ns) for ns in (track.time, track.values["until"]))
            rows &= (first == last) & (first % 2 == 1)
        columns = {
            "thread": track.key[rows],
            "task": task_names(self.node, track.key[rows]),
            "state": labels(track.values["state"][rows], STATES),
            "start_ns": track.time[rows],
            "duration_ns": (track.values["until"] - track.time)[rows],
            "cpu": track.values["cpu"][rows],
        }
        return pd.DataFrame(columns)
