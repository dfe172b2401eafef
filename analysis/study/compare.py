# SPDX-License-Identifier: MIT
"""Which segments moved between two runs."""

import dataclasses
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from timecapsule.analysis.journeys.sites import UNTRACED
from timecapsule.analysis.report import bootstrap
from timecapsule.analysis.report.document import Bullets, Section, Table
from timecapsule.analysis.report.model import environment_of, nodes_of
from timecapsule.analysis.requests.parts import SERVER
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.summary.direction import REQUEST, ROUND_TRIP, Direction
from timecapsule.analysis.summary.distribution import Distribution
from timecapsule.analysis.summary.requests import RequestSummary
from timecapsule.analysis.summary.selection import Selection
from timecapsule.analysis.summary.summarize import summarize
from timecapsule.analysis.trace import Trace
from timecapsule.analysis.units import format_ns, format_share
from timecapsule.errors import UserError

END_TO_END = "end to end"
# Each percentile, and the fewest journeys on each side that can speak for it.
PERCENTILES = {"p50": (0.5, 2 * bootstrap.BLOCKS), "p90": (0.9, 50), "p99": (0.99, 100)}
_NODE_FACTS = ("kernel", "hypervisor", "version", "cpus", "profile", "sample", "carry", "filter")
_MOST_PANELS = 5


@dataclass(frozen=True)
class Shift:
    direction: str
    segment: str
    layer: str | None
    percentile: str
    before_ns: int
    after_ns: int
    low_ns: int
    high_ns: int
    verdict: str
    """slower, faster, same, or unclear: a large move that its interval does not bear out"""

    @property
    def change_ns(self) -> int:
        return self.after_ns - self.before_ns


@dataclass
class Side:
    label: str
    directions: dict[str, Direction]
    journeys: dict[str, int]
    lost_records: int
    facts: dict[tuple[str, str], str]
    warnings: list[str]
    requests: RequestSummary


def side(trace: Trace, selection: Selection, label: str) -> Side:
    names = Names()
    summary = summarize(trace, selection, names)
    facts = {(n, key): str(node[key]) for n, node in nodes_of(trace, names).items() for key in _NODE_FACTS}
    facts |= {
        (n, key): text for n, node in environment_of(trace, names).items() for key, text in node.items()
    }
    whole = [way for way in [summary.requests.direction] if way and summary.by_requests]
    return Side(
        label=names.name(label + (f" ({selection.describe()})" if selection else "")),
        directions={direction.name: direction for direction in whole + summary.with_round_trip},
        journeys=summary.journeys,
        lost_records=int(trace.lost_records),
        facts=facts,
        warnings=[names.text(warning) for warning in trace.warnings],
        requests=summary.requests,
    )


class Comparison:
    def __init__(self, before: Side, after: Side, tolerance: float) -> None:
        self.before, self.after, self.tolerance = before, after, tolerance
        self.distributions: dict[tuple[str, str], tuple[Distribution, Distribution]] = {}
        self.shifts: list[Shift] = []
        self.unpaired: list[str] = []
        for name in before.directions | after.directions:
            if name in before.directions and name in after.directions:
                self._add_direction(before.directions[name], after.directions[name])
            else:
                self.unpaired.append(f"{name} is only {'before' if name in before.directions else 'after'}.")
        if not self.shifts:
            raise UserError(
                f"{before.label} and {after.label} have no direction in common with {PERCENTILES['p50'][1]} "
                "journeys each; record longer, with the same names for the nodes"
            )
        self.moved = sorted(
            (s for s in self.shifts if s.verdict in ("slower", "faster")), key=lambda s: -abs(s.change_ns)
        )

    def _add_direction(self, before: Direction, after: Direction) -> None:
        old, new = dict(_series(before, self.before)), dict(_series(after, self.after))
        # Where no round trip vouches for it, the wire's time may have moved only with the clocks' error.
        error = 0.0
        if ROUND_TRIP not in self.before.directions:
            both = sum(d.sample["error_ns"].median() for d in (before, after))
            error = float(np.nan_to_num(both, posinf=0))
        for name in old | new:
            if name not in old or name not in new:
                word, direction, series = ("before", before, old) if name in old else ("after", after, new)
                if series[name][1].sum > self.tolerance * direction.total.sum:
                    self.unpaired.append(f"{name} is only {word}: a stamp is absent on the other side.")
                continue
            (layer, was, values_before), (_, now, values_after) = old[name], new[name]
            self.distributions[before.name, name] = was, now
            count = min(len(values_before), len(values_after))
            usable = {key: fraction for key, (fraction, fewest) in PERCENTILES.items() if count >= fewest}
            if not usable:
                continue
            intervals = bootstrap.difference(values_before, values_after, list(usable.values()))
            for (key, fraction), (low, high) in zip(usable.items(), intervals, strict=True):
                first, second = int(was.quantiles(fraction)), int(now.quantiles(fraction))
                least = self.tolerance * float(min(d.total.quantiles(fraction) for d in (before, after)))
                if layer in ("wire", UNTRACED):
                    least = max(least, error)
                verdict = "unclear" if abs(second - first) > least else "same"
                verdict = "slower" if low > least else "faster" if high < -least else verdict
                self.shifts.append(
                    Shift(before.name, name, layer, key, first, second, int(low), int(high), verdict)
                )

    @property
    def verdict(self) -> str:
        """What the whole journeys did, or else the segments. Any that is slower decides."""
        verdicts = {s.verdict for s in self.moved if s.segment == END_TO_END} or {
            s.verdict for s in self.moved
        }
        return "slower" if "slower" in verdicts else "faster" if verdicts else "same"

    def differences(self) -> list[dict[str, str | None]]:
        old, new = self.before.facts, self.after.facts
        return [
            {"node": node, "setting": key, "before": old.get((node, key)), "after": new.get((node, key))}
            for node, key in old | new
            if old.get((node, key)) != new.get((node, key))
        ]

    def as_json(self) -> dict[str, Any]:
        def rows(shifts: list[Shift]) -> list[dict[str, Any]]:
            return [dataclasses.asdict(shift) | {"change_ns": shift.change_ns} for shift in shifts]

        return {
            "verdict": self.verdict,
            "confidence": bootstrap.CONFIDENCE,
            "tolerance": self.tolerance,
            "moved": rows([shift for shift in self.moved if shift.segment != END_TO_END]),
            "totals": rows([shift for shift in self.shifts if shift.segment == END_TO_END]),
            "segments": rows([shift for shift in self.shifts if shift.segment != END_TO_END]),
            "unpaired": self.unpaired,
            "environment": self.differences(),
            **{
                word: {key: getattr(one, key) for key in ("label", "journeys", "lost_records", "warnings")}
                | {"requests": one.requests.count, "unanswered": one.requests.counts["unanswered"]}
                for word, one in (("before", self.before), ("after", self.after))
            },
        }

    def sections(self) -> list[Section]:
        opening = Section("Time Capsule comparison", [self._answer()])
        sides = {"Before": self.before, "After": self.after}
        lines = [
            f"{word}: {one.label}; {', '.join(f'{n:,} {status}' for status, n in one.journeys.items())}, "
            f"{one.lost_records:,} records lost."
            + f" Unanswered: {one.requests.counts['unanswered']:,} of {one.requests.count:,} requests."
            * bool(one.requests.count)
            for word, one in sides.items()
        ]
        both = [warning for warning in self.before.warnings if warning in self.after.warnings]
        lines += both + [f"{word}: {w}" for word, one in sides.items() for w in one.warnings if w not in both]
        opening.blocks.append(Bullets(lines + self.unpaired))
        method = (
            f"The interval is for the change, at {bootstrap.CONFIDENCE:.0%} confidence. A change counts when "
            f"all of its interval is beyond {format_share(self.tolerance)} of the whole journey's time."
        )
        totals = [shift for shift in self.shifts if shift.segment == END_TO_END]
        if len(totals) < len(PERCENTILES) * len({shift.direction for shift in totals}):
            method += " The tail is not compared where there are too few journeys."
        parts = [opening, Section("End to end", [_table(totals), method])]
        if segments := [shift for shift in self.moved if shift.segment != END_TO_END]:
            parts.append(Section("Segments that moved", [_table(segments)]))
        rows = [
            [f"{d['node']} {d['setting']}", *_differing(d["before"], d["after"])] for d in self.differences()
        ]
        block = Table(["setting", "before", "after"], rows) if rows else "Nothing that was recorded differs."
        rest = [shift for shift in self.shifts if shift.segment != END_TO_END and shift.percentile != "p90"]
        return [
            *parts,
            Section("Environment", [block]),
            Section("All segments", [_table(rest, intervals=False)], detail=True),
        ]

    def _answer(self) -> str:
        if not self.moved:
            return "No change: no segment moved by more than the tolerance and its own variation."
        agreeing = [shift for shift in self.moved if shift.verdict == self.verdict]
        # A request's part says less than a segment of it, but the server's has none.
        named = (
            s for s in agreeing if s.segment != END_TO_END and (s.direction != REQUEST or s.layer == SERVER)
        )
        top = next(named, next((shift for shift in agreeing if shift.segment != END_TO_END), agreeing[0]))
        where = (
            f"{top.direction}, end to end" if top.segment == END_TO_END else f"{top.segment} ({top.layer})"
        )
        return (
            f"After is {self.verdict} than before. The largest move is in {where}: its {top.percentile} "
            f"went from {format_ns(top.before_ns)} to {format_ns(top.after_ns)}."
        ) + (" Something also moved the other way." if len(agreeing) < len(self.moved) else "")

    def files(self) -> dict[str, bytes]:
        from timecapsule.analysis.report import files, plots

        totals = [key for key in self.distributions if key[1] == END_TO_END][:_MOST_PANELS]
        moved = dict.fromkeys((s.direction, s.segment) for s in self.moved if s.segment != END_TO_END)
        panels = {
            direction if segment == END_TO_END else segment: [
                plots.Curve(word, distribution)
                for word, distribution in zip(
                    ("before", "after"), self.distributions[direction, segment], strict=True
                )
            ]
            for direction, segment in totals + list(moved)[:_MOST_PANELS]
        }
        caption = "CDFs of whole journeys and of the segments that moved most, with the tail stretched."
        drawn = [plots.render("compare", caption, partial(plots.cdfs, "Before and after", panels))]
        parts = self.sections()
        return files.with_plots(
            "compare", files.render_page("page.html.j2", drawn, opening=parts), parts, self.as_json(), drawn
        )


def _series(
    direction: Direction, of: Side
) -> Iterator[tuple[str, tuple[str | None, Distribution, NDArray[Any]]]]:
    """Each segment's name, layer, distribution, and its sampled durations in time order."""
    random = direction.sample["random"].to_numpy()
    yield END_TO_END, (None, direction.total, direction.sample["total_ns"].to_numpy()[random])
    for part, times in of.requests.parts.items() if direction.name == REQUEST else ():
        if times.sum:
            yield f"{REQUEST}: {part}", (part, times, direction.sample[f"{part}_part"].to_numpy()[random])
    for (segment, distribution), values in zip(
        direction.segments.items(), direction.durations[random].T, strict=True
    ):
        yield segment.name, (segment.layer, distribution, values[~np.isnan(values)])


def _table(shifts: list[Shift], intervals: bool = True) -> Table:
    rows = [
        [
            shift.direction if shift.segment == END_TO_END else shift.segment,
            shift.percentile,
            format_ns(shift.before_ns),
            format_ns(shift.after_ns),
            f"{format_ns(shift.low_ns, signed=True)} to {format_ns(shift.high_ns, signed=True)}",
            shift.verdict,
        ]
        for shift in shifts
    ]
    return Table(["", "at", "before", "after", "interval", ""], rows, range(2, 5), () if intervals else (4,))


def _differing(before: str | None, after: str | None) -> list[str]:
    """Of two lists of settings, only the items that are not in both."""
    old, new = ([] if text is None else re.split(r"\n|, |; ", text) for text in (before, after))
    return [
        "\n".join(item for item in ours if item not in theirs) or "-"
        for ours, theirs in ((old, new), (new, old))
    ]
