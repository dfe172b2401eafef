# SPDX-License-Identifier: MIT
"""What Xen's scheduler did on one host, from the xentrace file beside its dom0's capture."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import Array, firsts, labels, lasts
from timecapsule.analysis.formats import xentrace
from timecapsule.analysis.formats.manifest import Manifest
from timecapsule.analysis.formats.nodes import Node
from timecapsule.analysis.formats.points import Point
from timecapsule.analysis.journeys.clockfit import Fit
from timecapsule.analysis.journeys.groups import Group, Source
from timecapsule.analysis.units import counted
from timecapsule.analysis.waits.events import task_name
from timecapsule.analysis.waits.tracks import ASLEEP, RUNNABLE, RUNNING, STATES, UNKNOWN, Track
from timecapsule.errors import UserError

STATE_OF = np.full(16, ASLEEP)
STATE_OF[[xentrace.RUNNING, xentrace.RUNNABLE]] = RUNNING, RUNNABLE
STOLEN = 0x22004
CONTEXT_S = 2


class XenTraces:
    """Each dom0's xentrace data. It has the machine's own TSC, which is also dom0's."""

    def __init__(self, nodes: Sequence[Node], manifest: Manifest) -> None:
        self._manifest = manifest
        self.guests: dict[tuple[str, int], str] = {}
        """The traced guests, by their host and domain id."""
        self.warnings: list[str] = []
        self.traces: dict[str, xentrace.Xentrace] = {}
        for node in nodes:
            if not (path := node.xentrace):
                if node.is_dom0:
                    self.warnings.append(f"{node.name}: it has no xentrace file, so Xen's waits are unknown.")
                continue
            try:
                trace = xentrace.read(path)
            except UserError as error:
                cause = str(error).removeprefix(f"{path}: ")
                self.warnings.append(f"{node.name}: its xentrace file is left out ({cause}).")
                continue
            if trace.covered[1] < node.bases[0] or trace.covered[0] > node.bases[0] + node.last_tick:
                self.warnings.append(f"{node.name}: its xentrace file covers none of it, and is left out.")
                continue
            if trace.lost:
                lost = counted(trace.lost, "record")
                self.warnings.append(f"{node.name}: xentrace lost {lost}; no wait is read there.")
            self.traces[node.name] = trace

    def domain_of(self, guest: Node) -> int:
        """The id that the run gives, for a guest that received nothing."""
        return self._manifest.node(guest.name).domain_id or UNKNOWN

    def domain_name(self, host: str, domain: int) -> str:
        """Such as "domain 3 (web)", with the name that the run or the journeys give."""
        names = {each.id: each.name for each in self._manifest.node(host).domains}
        names |= {each: guest for (on, each), guest in self.guests.items() if on == host}
        return f"domain {domain} ({names[domain]})" if domain and names.get(domain) else f"domain {domain}"


def guest_domains(source: Source, groups: Sequence[Group]) -> Track:
    """By guest: its `domain` id, which a restore changes. Netback names each queue's thread after it."""
    found = [np.empty((3, 0), np.int64)]
    for group in groups:
        if Point.NETBACK_COPY in group.points and source.sites.node(group.sites[-1]).role == "guest":
            column = len(group.points) - 1 - group.points[::-1].index(Point.NETBACK_COPY)
            host, threads = source.sites.node(group.sites[column]), source.batch.thread(group.at[:, column])
            for thread, row in zip(*np.unique(threads, return_index=True), strict=True):
                if vif := re.match(r"vif(\d+)\.", task_name(host, thread)):
                    found.append(np.array([[group.sites[-1] >> 8], [group.time_ns[row, 0]], [int(vif[1])]]))
    guest, time, domain = np.concatenate(found, axis=1)
    track = Track(guest, time, domain=domain)
    track.time[firsts(track.key)] = 0
    return track


class Vcpus:
    """A vCPU is `domain << 16 | number`."""

    def __init__(self, trace: xentrace.Xentrace, node: Node, index: int, fit: Fit) -> None:
        first, last = fit.span(index)
        around = [first - CONTEXT_S * node.tsc_hz, last + CONTEXT_S * node.tsc_hz]
        near = slice(*np.searchsorted(trace.tsc, node.bases[0] + np.array(around, np.int64)))
        tsc, cpu, event, words = (
            trace.tsc[near],
            trace.cpu[near],
            trace.event[near],
            trace.words[near].astype(np.int64),
        )
        time = fit.ns(index, tsc - node.bases[0])

        rows = event & xentrace.RUNSTATE_MASK == xentrace.RUNSTATE
        who, old, new = words[rows, 0], event[rows] >> 8 & 15, event[rows] >> 4 & 15
        self.states = Track(who, time[rows], state=new, old=old, cpu=cpu[rows], tsc=tsc[rows])
        values = self.states.values
        began, state = values.pop("tsc"), values["state"]
        sound = (np.roll(values.pop("old"), -1) == state) & ~lasts(self.states.key)
        sound &= xentrace.trusted(trace, began, np.roll(began, -1))
        values["cpu"] = np.where(state == xentrace.RUNNABLE, np.roll(values["cpu"], -1), values["cpu"])
        values["offline"] = (sound & (state == xentrace.OFFLINE)).astype(np.int64)
        values["state"] = np.where(sound, STATE_OF[state], UNKNOWN)
        runs = new == xentrace.RUNNING
        self.holders = Track(cpu[rows][runs], time[rows][runs], holder=who[runs])

        rows = np.isin(event, list(xentrace.CREDIT_EVENTS))
        named = np.where((event[rows] == STOLEN)[:, None], words[rows, 1:3], words[rows, :2])
        vcpu = np.where(event[rows] >= xentrace.CREDIT2, named[:, 0], named[:, 0] << 16 | named[:, 1])
        self.credit = Track(vcpu, time[rows], event=event[rows])

    def explain(self, waits: pd.DataFrame) -> pd.DataFrame:
        """Cut rows with `start`, `end` and `waiter` by `state`, and add the `holder` of the CPU."""
        pieces = self.states.cut(waits, waits["waiter"].to_numpy())
        return self.holders.cut(pieces, np.where(pieces["state"] == RUNNABLE, pieces["cpu"], UNKNOWN))

    def frame(self, since_ns: float, until_ns: float) -> pd.DataFrame:
        """Each state that a vCPU entered between these times."""
        track = self.states
        rows = (track.values["state"] != UNKNOWN) & (track.key >> 16 != xentrace.IDLE_DOMAIN)
        rows &= (track.time >= since_ns) & (track.time < until_ns)
        columns = {
            "domain": track.key[rows] >> 16,
            "vcpu": track.key[rows] & 0xFFFF,
            "state": labels(track.values["state"][rows], STATES),
            "start_ns": track.time[rows],
            "duration_ns": (np.roll(track.time, -1) - track.time)[rows],
            "cpu": track.values["cpu"][rows],
        }
        return pd.DataFrame(columns)

    def credit_events(self, pieces: pd.DataFrame, column: str) -> Array:
        """The scheduler's last record of each vCPU as the piece began, or -1. credit2 decides just after."""
        key, start, end = (pieces[name].to_numpy() for name in (column, "start", "end"))
        later = self.credit.at(key, (start + end) // 2)["event"]
        return np.where(later >= xentrace.CREDIT2, later, self.credit.at(key, start)["event"])
