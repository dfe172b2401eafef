# SPDX-License-Identifier: MIT
"""Which segments moved between two sets of runs, and by how much."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from timecapsule.analysis.formats.study import spell
from timecapsule.analysis.journeys.sites import UNTRACED
from timecapsule.analysis.report.document import Table
from timecapsule.analysis.requests.parts import SERVER
from timecapsule.analysis.study import bootstrap, repeats
from timecapsule.analysis.study.measured import END_TO_END, PERCENTILES, Durations, Key, Measured
from timecapsule.analysis.summary.direction import REQUEST
from timecapsule.analysis.units import format_ns

Pair = tuple[list[Measured], list[Measured]]
"""The runs before and after, which are alike in all other settings."""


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

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"change_ns": self.change_ns}


def paired(before: Sequence[Measured], after: Sequence[Measured], alike: Sequence[str]) -> list[Pair]:
    """Sort the runs by their values of these settings. One side of a pair may be empty."""
    pairs: dict[tuple[str, ...], Pair] = {}
    for side, runs in enumerate((before, after)):
        for run in runs:
            pairs.setdefault(tuple(spell(run.settings.get(key)) for key in alike), ([], []))[side].append(run)
    return list(pairs.values())


def _mean(pairs: list[Pair], figure: Callable[[Measured], float]) -> list[float]:
    """For each side."""
    return [fmean(fmean(map(figure, pair[side])) for pair in pairs) for side in (0, 1)]


class Shifts:
    def __init__(
        self,
        pairs: list[Pair],
        tolerance: float,
        samples: Sequence[Mapping[Key, Durations]] = (),
        percentiles: Sequence[str] = tuple(PERCENTILES),
    ) -> None:
        """With `samples`, there is one run on each side, and the intervals come from inside those."""
        self._pairs, self._percentiles, self.tolerance = pairs, percentiles, tolerance
        self.all: list[Shift] = []
        self.unpaired: list[str] = []
        sides = [[run for pair in pairs for run in pair[side]] for side in (0, 1)]
        old, new = ({key: one.layer for run in runs for key, one in run.series.items()} for runs in sides)
        for key, layer in (old | new).items():
            if key in old and key in new:
                self._compare(key, layer, samples)
                continue
            word, runs, other = ("before", sides[0], new) if key in old else ("after", sides[1], old)
            own, whole = (sum(r.series[k].sum_ns for r in runs if k in r.series) for k in (key, _whole(key)))
            if key == _whole(key):
                self.unpaired.append(f"{key[0]} is only {word}.")
            elif _whole(key) in other and own > tolerance * whole:
                self.unpaired.append(f"{key[1]} is only {word}: a stamp is absent on the other side.")
        self.moved = sorted(
            (s for s in self.all if s.verdict in ("slower", "faster")), key=lambda s: -abs(s.change_ns)
        )

    def _with_enough(self, key: Key, fewest: int) -> list[Pair]:
        def enough(runs: list[Measured]) -> list[Measured]:
            return [run for run in runs if key in run.series and run.series[key].sampled >= fewest]

        return [pair for old, new in self._pairs if all(pair := (enough(old), enough(new)))]

    def _compare(self, key: Key, layer: str | None, samples: Sequence[Mapping[Key, Durations]]) -> None:
        usable = {
            at: pairs for at in self._percentiles if (pairs := self._with_enough(key, PERCENTILES[at][1]))
        }
        inside = None
        if samples and usable:
            before, after = (sample[key].in_order for sample in samples)
            inside = bootstrap.difference(before, after, [PERCENTILES[at][0] for at in usable])
        for row, (at, pairs) in enumerate(usable.items()):
            if interval := _between_runs(key, at, pairs) if inside is None else inside[row].tolist():
                self.all.append(self._shift(key, layer, at, pairs, *interval))

    def _shift(
        self, key: Key, layer: str | None, at: str, pairs: list[Pair], low: float, high: float
    ) -> Shift:
        first, second = _mean(pairs, lambda run: run.series[key].at_ns[at])
        least = self.tolerance * min(_mean(pairs, lambda run: run.series[_whole(key)].at_ns[at]))
        # Where no round trip vouches for it, the wire's time may have moved only with the clocks' error.
        if layer in ("wire", UNTRACED):
            least = max(least, sum(_mean(pairs, lambda run: run.clock_error_ns.get(key[0], 0))))
        verdict = "unclear" if abs(second - first) > least else "same"
        verdict = "slower" if low > least else "faster" if high < -least else verdict
        return Shift(*key, layer, at, round(first), round(second), round(low), round(high), verdict)

    @property
    def totals(self) -> list[Shift]:
        return [shift for shift in self.all if shift.segment == END_TO_END]

    @property
    def segments(self) -> list[Shift]:
        return [shift for shift in self.all if shift.segment != END_TO_END]

    @property
    def moved_segments(self) -> list[Shift]:
        return [shift for shift in self.moved if shift.segment != END_TO_END]

    @property
    def verdict(self) -> str:
        """What the whole journeys did, or else the segments. Any that is slower decides."""
        verdicts = {s.verdict for s in self.moved if s.segment == END_TO_END} or {
            s.verdict for s in self.moved
        }
        return "slower" if "slower" in verdicts else "faster" if verdicts else "same"

    @property
    def unclear(self) -> bool:
        return any(shift.verdict == "unclear" for shift in self.totals)

    def largest(self) -> str:
        """A sentence or two, where something has moved."""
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
            f"The largest move is in {where}: its {top.percentile} "
            f"went from {format_ns(top.before_ns)} to {format_ns(top.after_ns)}."
        ) + (" Something also moved the other way." if len(agreeing) < len(self.moved) else "")


def _whole(key: Key) -> Key:
    return key[0], END_TO_END


def _between_runs(key: Key, at: str, pairs: list[Pair]) -> list[float]:
    """The interval's ends, if any cell was run twice."""

    def figures(runs: list[Measured]) -> list[float]:
        return [run.series[key].at_ns[at] for run in runs]

    value, margin = repeats.change([(figures(old), figures(new)) for old, new in pairs], bootstrap.CONFIDENCE)
    return [] if margin is None else [value - margin, value + margin]


def shift_table(shifts: list[Shift], intervals: bool = True) -> Table:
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
