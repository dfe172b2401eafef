# SPDX-License-Identifier: MIT
"""What is kept of a run to set it against others: so little that a thousand fit in memory."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from timecapsule.analysis.formats.study import spell
from timecapsule.analysis.report.missing import missing
from timecapsule.analysis.report.model import nodes_of, run_warnings
from timecapsule.analysis.report.setup import as_typed, environment_of
from timecapsule.analysis.study.bootstrap import BLOCKS
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.summary.direction import REQUEST, STACKS, Direction
from timecapsule.analysis.summary.distribution import Distribution
from timecapsule.analysis.summary.selection import Selection
from timecapsule.analysis.summary.summarize import Summary, summarize
from timecapsule.analysis.trace import Trace

END_TO_END = "end to end"
# Each percentile, and the fewest journeys in a run that can speak for it.
PERCENTILES = {"p50": (0.5, 2 * BLOCKS), "p90": (0.9, 50), "p99": (0.99, 100)}
EXPERIMENT = "experiment"
"""Takes a node's place for the settings that are the whole run's."""
_NODE_FACTS = ("kernel", "hypervisor", "version", "cpus", "profile", "sample", "carry", "filter")
_REACHING = re.compile(
    r"ssh_config|node_timeout|work_dir|modules|recorder|sign_\w+|self_test|port_check"
    r"|nodes\..*\.(ssh|user|host|domain)"
)
"""Keys of an experiment that change nothing that is measured."""

Key = tuple[str, str]
"""A direction, and one of its segments or parts, or END_TO_END."""


class Series(NamedTuple):
    layer: str | None
    journeys: int
    sampled: int
    sum_ns: int
    at_ns: dict[str, int]
    """By percentile."""


class Durations(NamedTuple):
    layer: str | None
    distribution: Distribution
    in_order: NDArray[Any]
    """A random sample, by time."""


@dataclass
class Measured:
    name: str
    settings: dict[str, Any]
    series: dict[Key, Series]
    main: str | None
    """The direction that speaks for the run."""
    layers: dict[str, dict[str, float]]
    """Its stacks."""
    clock_error_ns: dict[str, float]
    """By direction. Empty where round trips vouch for the wire."""
    journeys: dict[str, int]
    counts: dict[str, int]
    facts: dict[tuple[str, str], str]
    """By node and setting."""
    warnings: list[str]
    missing: list[str]

    @property
    def whole(self) -> Series:
        return self.series[self.main or "", END_TO_END]


def measure(
    trace: Trace, selection: Selection, names: Names, settings: dict[str, Any]
) -> tuple[Measured, dict[Key, Durations]]:
    summary = summarize(trace, selection, names)
    requests, main = summary.requests, summary.main
    ways = [way for way in [requests.direction] if way and (summary.by_requests or way is main)]
    ways += summary.with_round_trip
    durations = {(way.name, name): found for way in ways for name, found in _durations(way, summary)}
    fractions = [fraction for fraction, _ in PERCENTILES.values()]
    series = {
        key: Series(
            layer,
            times.count,
            len(in_order),
            times.sum,
            dict(zip(PERCENTILES, times.quantiles(fractions).tolist(), strict=True)),
        )
        for key, (layer, times, in_order) in durations.items()
    }
    errors = {} if summary.round_trip else {way.name: way.sample["error_ns"].median() for way in ways}
    counts = {"lost_records": int(trace.lost_records), "requests": requests.count}
    measured = Measured(
        name=trace.folder.name if trace.folder else "",
        settings=settings,
        series=series,
        main=main.name if main else None,
        layers={stack: main.layers(stack) for stack in STACKS} if main else {},
        clock_error_ns={name: float(np.nan_to_num(ns, posinf=0)) for name, ns in errors.items()},
        journeys=summary.journeys,
        counts=counts | {"unanswered": requests.counts["unanswered"]},
        facts=_facts(trace, names),
        warnings=[names.text(warning) for warning in trace.warnings + run_warnings(trace, names)],
        missing=missing(trace, summary, names),
    )
    return measured, durations


def _durations(direction: Direction, summary: Summary) -> Iterator[tuple[str, Durations]]:
    random = direction.sample["random"].to_numpy()
    yield END_TO_END, Durations(None, direction.total, direction.sample["total_ns"].to_numpy()[random])
    for part, times in summary.requests.parts.items() if direction.name == REQUEST else ():
        if times.sum:
            in_order = direction.sample[f"{part}_part"].to_numpy()[random]
            yield f"{REQUEST}: {part}", Durations(part, times, in_order)
    for (segment, times), values in zip(
        direction.segments.items(), direction.durations[random].T, strict=True
    ):
        yield segment.name, Durations(segment.layer, times, values[~np.isnan(values)])


def _keys(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """An experiment's values under their dotted keys, as `run --set` takes them."""
    if isinstance(value, list) and value and all(isinstance(each, dict) for each in value):
        value = dict(enumerate(value, 1))
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _keys(inner, f"{key}.{name}" if key else str(name))
    elif isinstance(value, list) and value:
        yield key, as_typed(list(map(str, value)))
    elif value not in (None, []):
        yield key, spell(value)


def _facts(trace: Trace, names: Names) -> dict[tuple[str, str], str]:
    keys = dict(_keys(trace.manifest.get("experiment") or {}))
    facts = {
        (EXPERIMENT, names.name(k)): names.text(v) for k, v in keys.items() if not _REACHING.fullmatch(k)
    }
    facts |= {(n, key): str(node[key]) for n, node in nodes_of(trace, names).items() for key in _NODE_FACTS}
    return facts | {
        (n, key): text for n, node in environment_of(trace, names).items() for key, text in node.items()
    }


def gathered(runs: Sequence[Measured], kind: str) -> list[str]:
    """The runs' `warnings` or `missing`. Those that differ only in their figures are said once."""
    if len(runs) == 1:
        return list(getattr(runs[0], kind))
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for run in runs:
        for line in getattr(run, kind):
            alike[re.sub(r"<?\d[\d,.]*( [nµm]?s\b)?|s\b", "", line)].setdefault(run.name, line)
    lines = []
    for said in alike.values():
        name, line = next(iter(said.items()))
        more = f", and likewise {len(said) - 1} more" * (len(said) > 1)
        lines.append(line if Counter(said.values())[line] == len(runs) else f"Run {name}{more}: {line}")
    return lines
