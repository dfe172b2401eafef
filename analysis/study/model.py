# SPDX-License-Identifier: MIT
"""A study's results: each cell's figures over its repeats, and what each setting moves."""

import os
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from timecapsule.analysis.formats.study import (
    EARLIER,
    NAME,
    REPEAT,
    RUNS,
    describe_settings,
    is_study,
    read_study,
    spell,
)
from timecapsule.analysis.report import bundle
from timecapsule.analysis.report.setup import Setup, setup_of
from timecapsule.analysis.requests.parts import REQUEST_LAYERS
from timecapsule.analysis.study import repeats
from timecapsule.analysis.study.measured import PERCENTILES, Measured, gathered, measure
from timecapsule.analysis.study.repeats import Estimate
from timecapsule.analysis.study.shifts import Shifts, paired
from timecapsule.analysis.study.sides import Progress, left_out, members_of
from timecapsule.analysis.summary.anonymize import Names, names_for
from timecapsule.analysis.summary.selection import Selection
from timecapsule.analysis.units import counted
from timecapsule.errors import UserError

CONFIDENCE = 0.95
TOLERANCE = 0.1
AT = ("p50", "p99")
_MOST_LOSSY = 6
_NAMES_NOTHING = re.compile(r"[\d.]{1,7} ?[a-zA-Zµ%]{0,4}|on|off")
_CHOICES = re.compile(r"(workload|background\.\d+)\.(tool|mode|protocol)|points|carry")


@dataclass
class Cell:
    settings: dict[str, Any]
    runs: list[Measured]
    """Those that have figures."""

    @property
    def label(self) -> str:
        return describe_settings(self.settings) or "all runs"

    def figures(self, at: str, layer: str | None = None) -> list[float]:
        """From each run: a percentile of the whole, or a layer's time near it."""
        return [run.layers[at].get(layer, 0) if layer else run.whole.at_ns[at] for run in self.runs]

    def estimate(self, at: str, layer: str | None = None) -> Estimate:
        return repeats.mean([self.figures(at, layer)], CONFIDENCE)

    def bounded(self, at: str, layer: str | None = None) -> dict[str, int | None]:
        value, margin = self.estimate(at, layer) if self.runs else (None, None)
        ends = (None, None) if value is None or margin is None else (max(value - margin, 0), value + margin)
        figures = zip(("ns", "low_ns", "high_ns"), (value, *ends), strict=True)
        return {key: None if ns is None else round(ns) for key, ns in figures}

    @cached_property
    def counts(self) -> dict[str, int]:
        """Of all its runs."""
        total: Counter[str] = Counter(dict.fromkeys(("count", "partial", "dropped", "unanswered"), 0))
        for run in self.runs:
            total.update(_counts(run))
        return dict(total)


@dataclass
class Effect:
    """Of one setting's value against its first, with the other settings held equal."""

    setting: str
    before: Any
    after: Any
    shifts: Shifts

    @property
    def verdict(self) -> str:
        return self.shifts.verdict if self.shifts.all else "unknown"


def _counts(run: Measured) -> dict[str, int]:
    lost = {status: run.journeys[status] for status in ("partial", "dropped")}
    return {"count": run.whole.journeys, **lost, "unanswered": run.counts["unanswered"]}


class Study:
    """See docs/python.md."""

    def __init__(
        self, folder: Path, selection: Selection, anonymize: bool, method: str, progress: Progress = iter
    ) -> None:
        if not is_study(folder):
            raise UserError(f"{folder}: has no {NAME}, so it is not a study; give the folder that `run` made")
        self.folder, self.anonymous, self.file = folder, anonymize, read_study(folder)
        self._members = members_of(folder, self.file)
        self.left_out: dict[str, str] = {}
        self.evidence: dict[str, Path] = {}
        """The files that it is made from, by their names in an archive."""
        measured: dict[str, Measured] = {}
        first: tuple[Names, Setup] | None = None
        for member in progress(self._members):
            name = member.folder.name
            try:
                trace = member.open(method)
                names = names_for(trace, anonymize)
                run = measure(trace, selection, names, member.settings)[0]
                if not run.main:
                    raise UserError("none of its journeys arrived")
            except UserError as error:
                self.left_out[name] = "it did not finish, or cannot be read" if anonymize else str(error)
                self._keep(name, {path.name: path for path in member.folder.glob("manifest.json")})
                continue
            measured[name], first = run, first or (names, setup_of(trace, names))
            self._keep(name, bundle.evidence(trace))
        if not first:
            raise UserError(f"{folder}: has no whole run. {' '.join(left_out(self.left_out)[:1])}")
        self.names, self.setup = first
        self.selection = self.names.name(selection.describe())
        self.title = "anonymous" if anonymize else self.names.name(folder.resolve().name)
        self.evidence |= {
            name: folder / name for name in (NAME, "experiment.toml") if (folder / name).is_file()
        }
        self.vary = {self.names.name(k): [self._shown(k, v) for v in vs] for k, vs in self.file.vary.items()}
        self.grid = [Cell(self._settings(settings), []) for settings in self.file.cells]
        for planned in (planned for planned in self.file.runs if planned.name in measured):
            measured[planned.name].settings = self.grid[planned.cell].settings
            self.grid[planned.cell].runs.append(measured[planned.name])
        for cell in (cell for cell in self.grid if cell.runs):
            ((main, _),) = Counter(run.main for run in cell.runs).most_common(1)
            for run in (run for run in cell.runs if run.main != main):
                self.left_out[run.name] = f"it has too few of what the other runs measure ({main})"
                del measured[run.name]
            cell.runs = [run for run in cell.runs if run.main == main]
        self.measured = measured

    def __repr__(self) -> str:
        return f"<Study of {counted(len(self.measured), 'run')} in {counted(len(self.grid), 'cell')}>"

    def _keep(self, run: str, files: dict[str, Path]) -> None:
        self.evidence |= {f"{RUNS}/{run}/{name}": path for name, path in files.items()}

    def _shown(self, key: str, value: Any) -> Any:
        """Text may hold names that no run lists."""
        harmless = isinstance(value, int | float) or _CHOICES.fullmatch(key)
        if not self.anonymous or harmless or (isinstance(value, str) and _NAMES_NOTHING.fullmatch(value)):
            return value
        known = [spell(each) for each in self.file.vary[key]] + [spell(value)]
        return f"value-{known.index(spell(value)) + 1}"

    def _settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {self.names.name(key): self._shown(key, value) for key, value in settings.items()}

    @cached_property
    def layers(self) -> list[str]:
        runs = self.measured.values()
        return [layer for layer in REQUEST_LAYERS if any(run.layers["mean"].get(layer) for run in runs)]

    def cells_with(self, key: str, value: Any) -> list[Cell]:
        return [cell for cell in self.grid if cell.runs and spell(cell.settings[key]) == spell(value)]

    @cached_property
    def moves(self) -> list[Effect]:
        found = []
        for key, values in self.vary.items():
            runs = [[run for cell in self.cells_with(key, value) for run in cell.runs] for value in values]
            base = next((at for at, some in enumerate(runs) if some), len(runs))
            for value, after in zip(values[base + 1 :], runs[base + 1 :], strict=True):
                pairs = paired(runs[base], after, [other for other in self.vary if other != key])
                shifts = Shifts([*filter(all, pairs)], TOLERANCE, percentiles=AT)
                found.append(Effect(key, values[base], value, shifts))
        return found

    @property
    def missing(self) -> list[str]:
        lines, runs = left_out(self.left_out), list(self.measured.values())
        if earlier := len(list(self.folder.glob(f"{EARLIER}/*.*"))):
            lines.append(f"Runs that did not finish and were made again: {earlier:,}, kept in {EARLIER}/.")
        lossy = [cell for cell in self.grid if cell.counts["dropped"] or cell.counts["unanswered"]]
        lossy.sort(key=lambda cell: -cell.counts["dropped"] - cell.counts["unanswered"])
        lines += [
            f"In {cell.label}: {counted(cell.counts['dropped'], 'packet')} dropped and "
            f"{counted(cell.counts['unanswered'], 'request')} unanswered; {cell.counts['count']:,} traced."
            for cell in lossy[:_MOST_LOSSY]
        ]
        lines += [f"{len(lossy) - _MOST_LOSSY:,} more cells lost fewer."] * (len(lossy) > _MOST_LOSSY)
        _, enough = PERCENTILES["p99"]
        if few := sum(run.whole.journeys < enough for run in runs):
            lines.append(
                f"With under {enough} traced, p99 is just the slowest. That is so in {counted(few, 'run')}."
            )
        return lines + gathered(runs, "missing")

    @property
    def warnings(self) -> list[str]:
        return gathered(list(self.measured.values()), "warnings")

    def _run_rows(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        rows = []
        for planned in self.file.runs:
            row = {"run": planned.name, REPEAT: planned.repeat, "left_out": self.left_out.get(planned.name)}
            if run := self.measured.get(planned.name):
                row |= {
                    "of": run.main,
                    **_counts(run),
                    "mean_ns": round(run.whole.sum_ns / run.whole.journeys),
                }
                row |= {f"{at}_ns": ns for at, ns in run.whole.at_ns.items()}
                row |= {f"{at}_{x}_ns": round(run.layers[at].get(x, 0)) for at in AT for x in self.layers}
            rows.append((self.grid[planned.cell].settings, row))
        return rows

    def _frame(self, rows: list[tuple[dict[str, Any], dict[str, Any]]]) -> pd.DataFrame:
        """A column for each setting comes first."""
        figures = pd.DataFrame([row for _, row in rows])
        settings = {
            f"values.{key}" if key in figures else key: [
                value if isinstance(value := own[key], int | float | str) else spell(value) for own, _ in rows
            ]
            for key in self.vary
        }
        return pd.concat([pd.DataFrame(settings, index=figures.index), figures], axis=1).convert_dtypes()

    @cached_property
    def runs(self) -> pd.DataFrame:
        return self._frame(self._run_rows())

    @cached_property
    def cells(self) -> pd.DataFrame:
        def row(cell: Cell) -> dict[str, Any]:
            figures = {
                "_".join(filter(None, (at, layer, key))): ns
                for layer in (None, *self.layers)
                for at in AT
                for key, ns in cell.bounded(at, layer).items()
            }
            return _about(cell) | figures

        return self._frame([(cell.settings, row(cell)) for cell in self.grid])

    @cached_property
    def segments(self) -> pd.DataFrame:
        return self._frame(
            [
                (
                    run.settings,
                    {"run": name, "direction": direction, "segment": segment, "layer": one.layer}
                    | {"count": one.journeys, "mean_ns": round(one.sum_ns / one.journeys)}
                    | {f"{at}_ns": ns for at, ns in one.at_ns.items()},
                )
                for name, run in self.measured.items()
                for (direction, segment), one in run.series.items()
            ]
        )

    @cached_property
    def effects(self) -> pd.DataFrame:
        columns = "setting before after direction segment layer percentile"
        columns += " before_ns after_ns change_ns low_ns high_ns verdict"
        rows = [
            {"setting": one.setting, "before": spell(one.before), "after": spell(one.after)} | shift.as_json()
            for one in self.moves
            for shift in one.shifts.all
        ]
        return pd.DataFrame(rows, columns=columns.split()).convert_dtypes()

    def _cell_json(self, cell: Cell) -> dict[str, Any]:
        figures = {at: cell.bounded(at) for at in AT}
        return {
            "settings": cell.settings,
            **_about(cell),
            "folders": [f"{RUNS}/{run.name}" for run in cell.runs],
            **{f"{at}_ns": figures[at]["ns"] for at in AT},
            **{end: {at: figures[at][end] for at in AT} for end in ("low_ns", "high_ns")},
            "layers": {at: {layer: cell.bounded(at, layer) for layer in self.layers} for at in ("mean", *AT)},
        }

    def as_json(self) -> dict[str, Any]:
        return {
            "selection": self.selection or None,
            "vary": self.vary,
            "confidence": CONFIDENCE,
            "cells": [self._cell_json(cell) for cell in self.grid],
            "effects": [
                {"setting": one.setting, "before": one.before, "after": one.after, "verdict": one.verdict}
                | {"moved": [shift.as_json() for shift in one.shifts.moved_segments]}
                | {
                    "totals": [shift.as_json() for shift in one.shifts.totals],
                    "unpaired": one.shifts.unpaired,
                }
                for one in self.moves
            ],
            "runs": [{"settings": settings} | row for settings, row in self._run_rows()],
            "setup": self.setup.as_json(),
            "missing": self.missing,
            "warnings": self.warnings,
        }


def _about(cell: Cell) -> dict[str, Any]:
    return {"runs": len(cell.runs), "of": cell.runs[0].main if cell.runs else None, **cell.counts}


def load_study(folder: str | os.PathLike[str], method: str = "auto") -> Study:
    """Read every run of a study."""
    return Study(Path(folder), Selection(), False, method)
