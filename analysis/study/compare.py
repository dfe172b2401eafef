# SPDX-License-Identifier: MIT
"""A comparison of two sides, in words, tables, JSON and plots."""

import re
from collections import Counter, defaultdict
from functools import partial
from typing import Any

from timecapsule.analysis.formats.study import describe_settings
from timecapsule.analysis.report.document import Bullets, Section, Table
from timecapsule.analysis.study.bootstrap import CONFIDENCE
from timecapsule.analysis.study.measured import END_TO_END, EXPERIMENT, PERCENTILES, Measured, gathered
from timecapsule.analysis.study.shifts import Shifts, paired, shift_table
from timecapsule.analysis.study.sides import Side, left_out
from timecapsule.analysis.units import counted, format_share, printable
from timecapsule.errors import UserError

ONE_RUN = (
    "With one run on each side, this cannot tell a change from the variation between runs: two runs of the "
    "same set-up often differ by more than these intervals. Repeat each side to know, as a [study] does."
)
_MOST_PANELS = 5


class Comparison:
    def __init__(self, before: Side, after: Side, tolerance: float) -> None:
        self.before, self.after, self.tolerance = before, after, tolerance
        self.sides = {"before": before, "after": after}
        # Settings that nobody chose are held equal: each run is set only against those that have its own.
        shared = (key for key in before.runs[0].settings if key in after.runs[0].settings)
        self.alike = [key for key in shared if key not in before.chosen | after.chosen]
        pairs = paired(before.runs, after.runs, self.alike)
        self.pairs = [pair for pair in pairs if all(pair)]
        self.single = len(before.runs) == len(after.runs) == 1
        both = f"{before.label} and {after.label}"
        if not self.pairs or (not self.single and max(len(runs) for pair in self.pairs for runs in pair) < 2):
            raise UserError(
                f"{both} have no cell in common that was run twice; pick one cell on each side with "
                "--before KEY=VALUE and --after KEY=VALUE"
            )
        self.shifts = Shifts(self.pairs, tolerance, [before.samples, after.samples] * self.single)
        if not self.shifts.all:
            raise UserError(
                f"{both} have no direction in common with {PERCENTILES['p50'][1]} "
                "journeys each; record longer, with the same names for the nodes"
            )
        self.moved, self.verdict = self.shifts.moved, self.shifts.verdict
        self.unpaired = self.shifts.unpaired + [
            f"{describe_settings((old + new)[0].settings)} is only {'before' if old else 'after'}."
            for old, new in pairs
            if not (old and new)
        ]

    def differences(self) -> list[dict[str, str | None]]:
        old, new = (_facts([run for pair in self.pairs for run in pair[side]]) for side in (0, 1))
        return [
            {"node": node, "setting": key, "before": old.get((node, key)), "after": new.get((node, key))}
            for node, key in old | new
            if old.get((node, key)) != new.get((node, key))
        ]

    def as_json(self) -> dict[str, Any]:
        shifts = self.shifts
        lists = {"moved": shifts.moved_segments, "totals": shifts.totals, "segments": shifts.segments}
        return {
            "verdict": self.verdict,
            "confidence": CONFIDENCE,
            "tolerance": self.tolerance,
            "caveat": ONE_RUN if self.single else None,
            **{name: [shift.as_json() for shift in rows] for name, rows in lists.items()},
            "unpaired": self.unpaired,
            "environment": self.differences(),
            **{word: _about(one) for word, one in self.sides.items()},
        }

    def sections(self) -> list[Section]:
        opening = Section("Time Capsule comparison", [self._answer(), *[ONE_RUN] * self.single])
        about = {word.title(): _about(one) for word, one in self.sides.items()}
        lines = [
            f"{word}: {one['label']}; {counted(one['runs'], 'run')}; "
            + ", ".join(f"{n:,} {status}" for status, n in one["journeys"].items())
            + f", {one['lost_records']:,} records lost."
            + f" Unanswered: {one['unanswered']:,} of {one['requests']:,} requests." * bool(one["requests"])
            for word, one in about.items()
        ]
        both = [warning for warning in about["Before"]["warnings"] if warning in about["After"]["warnings"]]
        lines += both + [
            f"{word}: {w}" for word, one in about.items() for w in one["warnings"] if w not in both
        ]
        opening.blocks.append(Bullets(lines + self.unpaired))
        parts = [opening, Section("End to end", [shift_table(self.shifts.totals), self._method()])]
        if segments := self.shifts.moved_segments:
            parts.append(Section("Segments that moved", [shift_table(segments)]))
        rest = [shift for shift in self.shifts.segments if shift.percentile != "p90"]
        return [
            *parts,
            Section("What differs", [self._differences() or "Nothing that was recorded differs."]),
            Section("All segments", [shift_table(rest, intervals=False)], detail=True),
        ]

    def _answer(self) -> str:
        if self.moved:
            return f"After is {self.verdict} than before. {self.shifts.largest()}"
        return "No change: no segment moved by more than the tolerance and its own variation." + (
            " The figures marked unclear vary too much to say either way." * self.shifts.unclear
        )

    def _method(self) -> str:
        totals = self.shifts.totals
        return (
            "Each figure is the mean over the runs. " * (not self.single)
            + f"It is averaged over {printable(' and '.join(self.alike))} too. " * (len(self.pairs) > 1)
            + f"The interval is for the change, at {CONFIDENCE:.0%} confidence"
            + (". " if self.single else ", and holds the variation between runs. ")
            + f"A change counts when all of its interval is beyond {format_share(self.tolerance)} of the "
            "whole journey's time."
            + " The tail is not compared where there are too few journeys."
            * (len(totals) < len(PERCENTILES) * len({shift.direction for shift in totals}))
        )

    def _differences(self) -> Table | None:
        """What differs alike on several nodes has one row."""
        nodes = defaultdict(list)
        for row in self.differences():
            nodes[row["setting"], *_differing(row["before"], row["after"])].append(row["node"] or "")
        rows = [
            [f"{', '.join(names)} {setting}".removeprefix(f"{EXPERIMENT} "), old, new]
            for (setting, old, new), names in nodes.items()
        ]
        return Table(["setting", "before", "after"], rows) if rows else None

    def files(self) -> dict[str, bytes]:
        from timecapsule.analysis.report import files, plots

        totals = dict.fromkeys((shift.direction, END_TO_END) for shift in self.shifts.totals)
        moved = dict.fromkeys((shift.direction, shift.segment) for shift in self.shifts.moved_segments)
        panels = {
            direction if segment == END_TO_END else segment: [
                plots.Curve(word, one.distributions[direction, segment]) for word, one in self.sides.items()
            ]
            for direction, segment in list(totals)[:_MOST_PANELS] + list(moved)[:_MOST_PANELS]
        }
        caption = "CDFs of whole journeys and of the segments that moved most, with the tail stretched."
        drawn = [plots.render("compare", caption, partial(plots.cdfs, "Before and after", panels))]
        parts = self.sections()
        return files.with_plots(
            "compare", files.render_page("page.html.j2", drawn, opening=parts), parts, self.as_json(), drawn
        )


def _about(side: Side) -> dict[str, Any]:
    journeys, counts = Counter[str](), Counter[str]()
    for run in side.runs:
        journeys.update(run.journeys)
        counts.update(run.counts)
    warnings = left_out(side.left_out) + gathered(side.runs, "warnings")
    return {"label": side.label, "runs": len(side.runs), "journeys": journeys, "warnings": warnings} | counts


def _facts(runs: list[Measured]) -> dict[tuple[str, str], str]:
    """A line for each value that a setting had."""
    values = defaultdict(set)
    for run in runs:
        for key, text in run.facts.items():
            values[key].add(text)
    return {key: "\n".join(sorted(texts)) for key, texts in values.items()}


def _differing(before: str | None, after: str | None) -> tuple[str, str]:
    """Of two lists of settings, only the items that are not in both."""
    old, new = ([] if text is None else re.split(r"\n|, |; ", text) for text in (before, after))

    def only(ours: list[str], theirs: list[str]) -> str:
        return "\n".join(dict.fromkeys(item for item in ours if item not in theirs)) or "-"

    return only(old, new), only(new, old)
