# SPDX-License-Identifier: MIT
"""A study's design: the experiments that a file's [study] stands for, and the order of their runs."""

import copy
import difflib
import itertools
import math
import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from timecapsule.analysis.formats.study import MAX_RUNS, REPEAT, Planned, describe_settings, spell
from timecapsule.analysis.units import counted, format_seconds
from timecapsule.cli.experiment import loading
from timecapsule.cli.experiment.file import VALUE_NAME, Experiment, StudySpec, parse_table
from timecapsule.errors import UserError

SECONDS_BETWEEN = 10
"""What to allow for starting and collecting a run. The emulated lab needs nearly that."""


@dataclass
class Cell:
    settings: dict[str, Any]
    experiment: Experiment


@dataclass
class Design:
    vary: dict[str, list[Any]]
    repeats: int
    seed: int
    cells: list[Cell]

    @property
    def runs(self) -> list[Planned]:
        """Each repeat has every cell once, so that a drift falls on all alike. More repeats only add runs."""
        chance, runs = random.Random(self.seed), list[Planned]()
        for repeat in range(1, self.repeats + 1):
            for cell in chance.sample(range(len(self.cells)), len(self.cells)):
                runs.append(Planned(name=f"{len(runs) + 1:03}", cell=cell, repeat=repeat))
        return runs

    def describe(self) -> str:
        """How many runs, and how long they take."""
        loads = [self.cells[run.cell].experiment.workload for run in self.runs]
        timed = [load for load in loads if load.tool != "command" or "duration" in load.model_fields_set]
        seconds = sum(load.duration for load in timed)
        count = f"{counted(len(loads), 'run')}: {counted(len(self.cells), 'cell')}"
        time = f"about {format_seconds(seconds + SECONDS_BETWEEN * len(loads))} once the modules are loaded"
        own = f", and what your own command takes in {len(loads) - len(timed):,} of them"
        return (
            f"{count}, {counted(self.repeats, 'time')} each. They measure for {format_seconds(seconds)}. "
            f"Allow {time}{own * (len(timed) < len(loads))}."
        )


def _flatten(vary: dict[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    """TOML reads a dotted key without quotes as tables."""
    for key, values in vary.items():
        if isinstance(values, dict):
            yield from _flatten(values, f"{above}{key}.")
        else:
            yield above + key, values


def _keys_of(key: str, source: str) -> list[str]:
    """A bare name that is no key of the file is a named value."""
    try:
        keys = loading.split_key(key)
    except ValueError:
        raise UserError(f'{source}: not a key; write one like "workload.size"') from None
    if keys[0] in ("study", REPEAT):
        raise UserError(f"{source}: cannot be varied; remove it, or name the value otherwise")
    is_value = len(keys) == 1 and key not in Experiment.model_fields and VALUE_NAME.fullmatch(key)
    return ["values", key] if is_value else keys


def _check_values(values: Any, source: str) -> None:
    if not isinstance(values, list) or not values:
        raise UserError(f"{source}: should be a list of values, as in [64, 1400]")
    if len({spell(value) for value in values}) < len(values):
        raise UserError(f"{source}: has a value twice; give each once, and use 'repeats'")


def _check_used(name: str, experiment: Experiment, source: str) -> None:
    """A mistyped key would be taken for a named value, and the study would vary nothing."""
    tables = [experiment.workload, *experiment.background, *experiment.prepare]
    commands = [
        getattr(table, key, None) for table in tables for key in ("command", "server_command", "undo")
    ]
    if not any(re.search(rf"\$\{{?{name}\b", word) for words in commands for word in words or ()):
        keys = [*Experiment.model_fields, *(f"workload.{key}" for key in type(tables[0]).model_fields)]
        nearest = {key.rpartition(".")[2]: key for key in reversed(keys)}
        close = difflib.get_close_matches(name, nearest, n=1, cutoff=0.75)
        mend = f"did you mean {nearest[close[0]]!r}?" if close else "use it, or list it under [values]"
        raise UserError(f"{source}: is no key of the file, and no command uses ${name}; {mend}")


def load_design(path: Path, settings: Sequence[str] = ()) -> Design | Experiment:
    """The file's study, or else its one experiment. A key that is set beside the file is not varied."""
    data, source = loading.read_tables(path, settings), loading.source_of(path, settings)
    if "study" not in data:
        return loading.experiment_from(data, source, path.parent)
    spec = parse_table(StudySpec, data.pop("study"), f"{source}: study")
    fixed = [loading.parse_setting(setting)[0] for setting in settings]
    vary, places = {}, dict[str, list[str]]()
    for key, values in _flatten(spec.vary):
        where = f"{source}: study.vary: {key!r}"
        _check_values(values, where)
        if (keys := _keys_of(key, where)) in places.values():
            raise UserError(f"{where}: is there twice; remove one")
        if keys not in fixed:
            vary[key], places[key] = values, keys
    count = spec.repeats * math.prod(map(len, vary.values()))
    if count > MAX_RUNS:
        raise UserError(f"{source}: study: that is {count:,} runs; make at most {MAX_RUNS:,}")

    def cell(values: Sequence[Any]) -> Cell:
        chosen, tables = dict(zip(vary, values, strict=True)), copy.deepcopy(data)
        where = f"{source} with {describe_settings(chosen)}" if chosen else source
        for key, value in chosen.items():
            loading.set_key(tables, places[key], copy.deepcopy(value), where)
        return Cell(chosen, loading.experiment_from(tables, where, path.parent))

    cells = [cell(values) for values in itertools.product(*vary.values())]
    for key in (key for key in vary if places[key] == ["values", key] and key not in data.get("values", {})):
        _check_used(key, cells[0].experiment, f"{source}: study.vary: {key!r}")
    return Design(vary, spec.repeats, spec.seed, cells)
