# SPDX-License-Identifier: MIT
"""One side of a comparison: a run, a folder of runs, or some of a study's."""

import contextlib
import difflib
import tomllib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from timecapsule.analysis.formats import manifest
from timecapsule.analysis.formats.study import REPEAT, RUNS, StudyFile, is_study, read_study, spell
from timecapsule.analysis.study.measured import Durations, Key, Measured, measure
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.summary.distribution import Distribution
from timecapsule.analysis.summary.selection import Selection
from timecapsule.analysis.trace import Trace, load
from timecapsule.analysis.units import printable
from timecapsule.errors import UserError


class Member(NamedTuple):
    """A run among others."""

    folder: Path
    settings: dict[str, Any]
    repeat: int = 0

    def open(self, method: str = "auto") -> Trace:
        """Raises UserError unless the run is whole: one that was cut short would pass for a quiet one."""
        if not self.folder.exists():
            raise UserError("it has not been made")
        described = manifest.read_manifest(self.folder)[1]
        if described.status == "failed":
            raise UserError(f"it failed ({printable(' | '.join(described.errors))})")
        if described.status in ("running", "interrupted"):
            raise UserError("it did not finish")
        return load(self.folder, method)


Progress = Callable[[Sequence[Member]], Iterable[Member]]


def members_of(folder: Path, study: StudyFile) -> list[Member]:
    return [Member(folder / RUNS / run.name, study.cells[run.cell], run.repeat) for run in study.runs]


def left_out(reasons: dict[str, str]) -> list[str]:
    """From each run's reason."""
    runs = defaultdict(list)
    for name, reason in reasons.items():
        runs[reason].append(name)
    return [
        f"Run {names[0]} is left out, as {reason}."
        if len(names) == 1
        else f"{len(names):,} runs are left out, from {names[0]} on. Of each: {reason}."
        for reason, names in runs.items()
    ]


@dataclass
class Side:
    label: str
    chosen: set[str] = field(default_factory=set)
    """The settings by which its runs were picked."""
    runs: list[Measured] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    distributions: dict[Key, Distribution] = field(default_factory=lambda: defaultdict(Distribution))
    """Of all its runs together."""
    samples: dict[Key, Durations] = field(default_factory=dict)
    """Of the last."""

    def add(self, trace: Trace, selection: Selection, settings: dict[str, Any]) -> None:
        measured, self.samples = measure(trace, selection, Names(), settings)
        self.runs.append(measured)
        for key, durations in self.samples.items():
            self.distributions[key].include(durations.distribution)


def _label(name: str, selection: Selection, choices: Sequence[str] = ()) -> str:
    about = ", ".join(filter(None, [*choices, selection.describe()]))
    return printable(name + f" ({about})" * bool(about))


def side(trace: Trace, selection: Selection, label: str) -> Side:
    found = Side(_label(label, selection))
    found.add(trace, selection, {})
    return found


def _choose(members: list[Member], choices: Sequence[str], option: str) -> tuple[list[Member], set[str]]:
    """Each choice is KEY=VALUE. A key that comes twice may have either value."""
    settings = [member.settings | {REPEAT: member.repeat} for member in members]
    wanted: dict[str, set[str]] = defaultdict(set)
    for choice in choices:
        key, _, text = (part.strip() for part in choice.partition("="))
        if key not in settings[0]:
            (nearest,) = difflib.get_close_matches(key, settings[0], n=1, cutoff=0)
            raise UserError(f"{option} {choice}: the study does not vary that; write {nearest}=VALUE")
        spellings, there = {text}, dict.fromkeys(spell(each[key]) for each in settings)
        with contextlib.suppress(tomllib.TOMLDecodeError, TypeError):
            spellings.add(spell(tomllib.loads(f"value = {text}")["value"]))
        if spellings.isdisjoint(there):
            raise UserError(f"{option} {choice}: no run has that value; give one of {', '.join(there)}")
        wanted[key] |= spellings
    fits = (all(spell(each[key]) in texts for key, texts in wanted.items()) for each in settings)
    return [member for member, fit in zip(members, fits, strict=True) if fit], set(wanted)


def find_members(path: Path, choices: Sequence[str], option: str) -> tuple[list[Member], set[str]]:
    """The runs and the keys that chose them. There are none where the path is itself one run."""
    if is_study(path):
        return _choose(members_of(path, read_study(path)), choices, option)
    if choices:
        raise UserError(f"{path}: is no study, and {option} picks among a study's runs; leave it out")

    def is_run(folder: Path) -> bool:
        return any(any(folder.glob(name)) for name in (manifest.NAME, "captures/*.tcap", "*.tcap"))

    inside = sorted(path.iterdir()) if path.is_dir() and not is_run(path) else []
    return [Member(folder, {}) for folder in inside if folder.is_dir() and is_run(folder)], set()


def side_of_many(
    path: Path, members: Iterable[Member], chosen: set[str], choices: Sequence[str], selection: Selection
) -> Side:
    found = Side(_label(str(path), selection, choices), chosen)
    for member in members:
        try:
            found.add(member.open(), selection, member.settings)
        except UserError as error:
            found.left_out[printable(member.folder.name)] = str(error)
    if not found.runs:
        raise UserError(f"{found.label}: has no whole run. {left_out(found.left_out)[0]}")
    return found
