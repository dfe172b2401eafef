# SPDX-License-Identifier: MIT
"""`timecapsule.load`: a run, or some capture files, as journeys on one timeline."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from timecapsule.analysis.formats.capture import read_capture
from timecapsule.analysis.formats.flows import flow_table
from timecapsule.analysis.formats.nodes import gather_nodes
from timecapsule.analysis.journeys.batching import BATCH_RECORDS, assemble, plan
from timecapsule.analysis.journeys.clockfit import Calibrator, RoughClocks
from timecapsule.analysis.journeys.clocktable import clock_table, clock_warnings
from timecapsule.analysis.journeys.groups import Group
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

    def __init__(
        self, paths: Sequence[Path], folder: Path | None, method: str, exact: bool, window_records: int
    ) -> None:
        self.folder, self.method, self._exact = folder, method, exact
        self.manifest = _manifest(folder)
        with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
            nodes = gather_nodes(list(pool.map(read_capture, paths)))
        self.nodes = {node.name: node for node in nodes}
        for host in nodes:
            for vm in host.vms:
                if vm.get("name") in self.nodes and vm["name"] != host.name:
                    self.nodes[vm["name"]].host = host.name
        self.flows = flow_table(nodes)
        self.lost_records = sum(node.lost_records for node in nodes)
        self._rough = RoughClocks(nodes)
        ends = [self._rough.ns(index, np.array([node.last_tick]))[0] for index, node in enumerate(nodes)]
        self.duration_ns = int(max(ends))
        self._plan = plan(self._rough, window_records)
        self._xen = XenTraces(nodes, self.manifest)
        self._totals: Totals | None = None
        self._kept: list[Window] | None = None
        """All the windows, once a frame of the whole run has needed them."""
        self.show_progress: Callable[[Iterator[Window], int], Iterable[Window]] = lambda windows, _: windows
        """Wraps each pass over the captures, given the number of windows in it."""

    def __repr__(self) -> str:
        return f"<Trace of {', '.join(self.nodes)}: {self.duration_ns / 1e9:.1f} s>"

    def windows(self) -> Windows:
        return Windows(self)

    def _read(self) -> Iterator[Window]:
        port = self.manifest.get("clock_probe_port")
        probes = (self.flows["protocol"] == "udp") & (
            (self.flows["sport"] == port) | (self.flows["dport"] == port)
        )
        context = Context(self.flows, probes.to_numpy(), self._xen)
        calibrator = Calibrator(self._rough, self.method, self._exact)
        relations: list[Relation] = []
        counts: Counter[str] = Counter()
        for assembly, rows, strays in assemble(self._plan, calibrator):
            relations += assembly.fit.timeline.relations.values()
            window = Window(assembly, rows, strays, context)
            del assembly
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
        found = [warning for node in self.nodes.values() for warning in node.warnings()]
        if len({node.header.get("sample", 1) for node in self.nodes.values()}) > 1:
            found.append(
                "The nodes sampled at different rates, so journeys that are joined by key are partial."
            )
        if len({str(node.header.get("keys", 1)) for node in self.nodes.values()}) > 1:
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


def _manifest(folder: Path | None) -> dict[str, Any]:
    path = folder and folder / "manifest.json"
    if not path or not path.exists():
        return {}
    try:
        manifest = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(
            f"{path}: cannot be read ({error}): mend it, or give the capture files instead"
        ) from error
    if not isinstance(manifest, dict):
        raise UserError(f"{path}: not a run's manifest: remove it, or give the capture files instead")
    return manifest


def _captures_in(folder: Path) -> list[Path]:
    paths = sorted([*folder.glob("captures/*.tcap"), *folder.glob("*.tcap")])
    if not paths:
        raise UserError(f"{folder}: no captures (*.tcap) here or in captures/: give a run, or capture files")
    return paths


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
    folders = [path for path in given if path.is_dir()]
    paths = [each for path in given for each in (_captures_in(path) if path in folders else [path])]
    return Trace(paths, folders[0] if len(given) == 1 and folders else None, method, exact, window_records)
