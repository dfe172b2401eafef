# SPDX-License-Identifier: MIT
"""`timecapsule.load`: a run, or some capture files, as journeys on one timeline."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from timecapsule.analysis.formats.flows import Flows
from timecapsule.analysis.formats.gather import gather
from timecapsule.analysis.formats.manifest import read_manifest
from timecapsule.analysis.journeys.batching import BATCH_RECORDS, assemble, plan
from timecapsule.analysis.journeys.clockfit import Calibrator, RoughClocks
from timecapsule.analysis.journeys.clocktable import clock_table, clock_warnings
from timecapsule.analysis.journeys.counted import histogram_table
from timecapsule.analysis.journeys.ends import Machines
from timecapsule.analysis.journeys.groups import Group
from timecapsule.analysis.requests.follow import Follower
from timecapsule.analysis.waits.vcpus import XenTraces
from timecapsule.analysis.window import Context, Window
from timecapsule.calib import Relation
from timecapsule.calib.timeline import METHODS
from timecapsule.errors import UserError

Source = str | os.PathLike[str]


class Totals(NamedTuple):
    """What is known only after a pass over all the windows."""

    clocks: pd.DataFrame
    warnings: list[str]
    counts: dict[str, int]


class Windows:
    """A run's windows in order. Each pass over them reads the captures again, unless there is only one."""

    def __init__(self, trace: "Trace") -> None:
        self._trace = trace

    def __len__(self) -> int:
        return len(self._trace._plan)

    def __iter__(self) -> Iterator[Window]:
        trace = self._trace
        if len(self) == 1 or trace._kept is not None:
            return iter(trace._all)
        return iter(trace.show_progress(_one_ahead(trace._read()), len(self)))


def _one_ahead(windows: Iterator[Window]) -> Iterator[Window]:
    """Join the next window in a thread while the caller works on this one."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, windows, None)
        while (window := coming.result()) is not None:
            coming = pool.submit(next, windows, None)
            yield window


class Trace:
    """See docs/python.md."""

    def __init__(self, given: Sequence[Path], method: str, exact: bool, window_records: int) -> None:
        self.folder = given[0] if len(given) == 1 and given[0].is_dir() else None
        self.method, self._exact = method, exact
        self.manifest, self.described = read_manifest(self.folder)
        """The manifest as it was saved, and the part of it that the analysis reads."""
        gathered = gather(given)
        nodes, self.passed_over = gathered.nodes, gathered.passed_over
        self.nodes = {node.name: node for node in nodes}
        for host in nodes:
            for vm in host.vms:
                if vm.get("name") in self.nodes and vm["name"] != host.name:
                    self.nodes[vm["name"]].host = host.name
        self._name_machines()
        self.flow_table = Flows(nodes)
        self.lost_records = sum(node.lost_records for node in nodes)
        self._rough = RoughClocks(nodes)
        ends = [self._rough.ns(index, np.array([node.last_tick]))[0] for index, node in enumerate(nodes)]
        self._ends_ns = list(map(int, ends))
        self.duration_ns = max(self._ends_ns)
        self.covered = self._rough.covered()
        """Rows of a start and an end: the spans for which every flight recorder has records."""
        self._plan = plan(self._rough, window_records)
        self._xen = XenTraces(nodes, self.described)
        self._totals: Totals | None = None
        self._kept: list[Window] | None = None
        """All the windows, once a frame of the whole run has needed them."""
        self.show_progress: Callable[[Iterator[Window], int], Iterable[Window]] = lambda windows, _: windows
        """Wraps each pass over the captures, given the number of windows in it."""

    def __repr__(self) -> str:
        return f"<Trace of {', '.join(self.nodes)}: {self.duration_ns / 1e9:.1f} s>"

    def _name_machines(self) -> None:
        for name, listed in self.described.nodes.items():
            if name in self.nodes:
                self.nodes[name].listed_host = listed.host
                self.nodes[name].vm_names |= {f"domain {x.id}": x.name for x in listed.domains if x.name}
        for name, listed in self.described.nodes.items():
            if listed.host in self.nodes:
                own = (listed.domain, f"domain {listed.domain_id}")
                self.nodes[listed.host].vm_names |= dict.fromkeys(own, name)

    @property
    def flows(self) -> pd.DataFrame:
        return self.flow_table.frame

    @property
    def dom0s_without_xentrace(self) -> list[str]:
        return [x.name for x in self.nodes.values() if x.is_dom0 and x.name not in self._xen.traces]

    def file(self, name: str) -> Path | None:
        """A file that the manifest names, if it is there and inside the run."""
        if self.folder is None or not os.path.isfile(path := self.folder / name):
            return None
        return path if path.resolve().is_relative_to(self.folder.resolve()) else None

    def windows(self) -> Windows:
        return Windows(self)

    def _read(self) -> Iterator[Window]:
        flows, port = self.flow_table, self.described.clock_probe_port
        probes = flows.are("udp") & ((flows.sport == port) | (flows.dport == port))
        machines = Machines(list(self.nodes.values()))
        follower = Follower(flows, machines, self._ends_ns, self.covered)
        context = Context(flows, probes, self._xen, machines, follower)
        calibrator = Calibrator(self._rough, self.method, self._exact)
        relations: list[Relation] = []
        counts: Counter[str] = Counter()
        for assembled in assemble(self._plan, calibrator):
            relations += assembled.assembly.fit.timeline.relations.values()
            window = Window(assembled, context)
            del assembled
            counts.update(window.counts)
            yield window
            del window
        table = clock_table(calibrator, relations)
        self._totals = Totals(table, clock_warnings(calibrator, table), dict(counts))

    def _after_a_pass(self) -> Totals:
        if self._totals is None:
            for _ in self.windows():
                pass
        assert self._totals is not None
        return self._totals

    @property
    def clocks(self) -> pd.DataFrame:
        return self._after_a_pass().clocks

    @property
    def counts(self) -> dict[str, int]:
        return self._after_a_pass().counts

    @property
    def warnings(self) -> list[str]:
        found = [f"{path.name} was passed over: {why}." for path, why in self.passed_over.items()]
        found += [warning for node in self.nodes.values() for warning in node.warnings()]
        if len({node.header.get("sample", 1) for node in self.nodes.values()}) > 1:
            found.append(
                "The nodes sampled at different rates, so journeys that are joined by key are partial."
            )
        if len({node.header.get("keys", 1) for node in self.nodes.values()}) > 1:
            found.append(
                "The nodes' modules are of releases that make keys differently, so UDP journeys that are "
                "joined by key may be partial."
            )
        return found + self._after_a_pass().warnings + self._xen.warnings

    @property
    def _all(self) -> list[Window]:
        if self._kept is None:
            self._kept = list(self._read())
        return self._kept

    @cached_property
    def groups(self) -> list[Group]:
        starts = np.cumsum([0, *map(len, self._all)])
        return [
            replace(group, rows=group.rows + start) if start else group
            for window, start in zip(self._all, starts, strict=False)
            for group in window.groups
        ]

    @cached_property
    def journeys(self) -> pd.DataFrame:
        starts = np.cumsum([0, *(len(window.groups) for window in self._all)])
        frames = (window.journeys for window in self._all)
        return _stack(
            frame.assign(group=frame["group"] + start) for frame, start in zip(frames, starts, strict=False)
        )

    @cached_property
    def stamps(self) -> pd.DataFrame:
        return _stack(window.stamps for window in self._all)

    @cached_property
    def segments(self) -> pd.DataFrame:
        return _stack(window.segments for window in self._all)

    @cached_property
    def round_trips(self) -> pd.DataFrame:
        return _stack(window.round_trips for window in self._all)

    @cached_property
    def requests(self) -> pd.DataFrame:
        return _stack(window.requests for window in self._all)

    @cached_property
    def request_layers(self) -> pd.DataFrame:
        return _stack(window.request_layers for window in self._all)

    @cached_property
    def tcp_states(self) -> pd.DataFrame:
        return _stack(window.tcp_states for window in self._all)

    @cached_property
    def histograms(self) -> pd.DataFrame:
        return histogram_table(self.nodes.values())

    @cached_property
    def asides(self) -> pd.DataFrame:
        return _stack(window.asides for window in self._all)

    @cached_property
    def waits(self) -> pd.DataFrame:
        return _stack(window.waits for window in self._all)

    def events(self, node: str) -> pd.DataFrame:
        return _stack(window.events(node) for window in self._all)

    def threads(self, node: str) -> pd.DataFrame:
        return _stack(window.threads(node) for window in self._all)

    def vcpus(self, dom0: str) -> pd.DataFrame:
        if dom0 not in self._xen.traces:
            raise UserError(f"there is no xentrace data for {dom0!r}: put NODE.xentrace beside its NODE.tcap")
        spans = ((stretch.start_ns, stretch.whole_until_ns) for stretch in self._plan)
        return _stack(window.vcpus(dom0, *span) for window, span in zip(self._all, spans, strict=True))


def _stack(parts: Iterable[pd.DataFrame]) -> pd.DataFrame:
    frames = list(parts)
    if len(frames) == 1:
        return frames[0]
    for name in map(str, frames[0].select_dtypes("category")):
        every = list(dict.fromkeys(each for frame in frames for each in frame[name].cat.categories))
        frames = [frame.assign(**{name: frame[name].cat.set_categories(every)}) for frame in frames]
    return pd.concat(frames, ignore_index=True)


def load(
    source: Source | Iterable[Source],
    method: str = "auto",
    *,
    exact: bool = True,
    window_records: int = BATCH_RECORDS,
) -> Trace:
    """Open a run's folder, a capture file, or several of them.

    `method` is "auto" or "paper". With `exact=False`, KVM guests' clocks are estimated like any other.
    `window_records` is about how many records are in memory at once.
    """
    if method not in METHODS:
        raise UserError(f"there is no calibration method {method!r}: use {' or '.join(METHODS)}")
    given = [Path(source)] if isinstance(source, str | os.PathLike) else [Path(each) for each in source]
    if not given:
        raise UserError("no capture was given: name a run, or capture files")
    return Trace(given, method, exact, window_records)
