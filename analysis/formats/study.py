# SPDX-License-Identifier: MIT
"""A study's folder: study.json says which runs it was to make, and each run's manifest how that went."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, TypeAdapter, model_validator

from timecapsule.analysis.formats.manifest import read_document
from timecapsule.analysis.output import replacing
from timecapsule.analysis.units import printable

NAME = "study.json"
RUNS = "runs"
EARLIER = "earlier"
"""The folder of runs that did not finish, and were made again."""
MAX_RUNS = 1000
REPEAT = "repeat"


class Planned(BaseModel):
    name: Annotated[str, Field(pattern=r"^\d{1,4}$")]
    cell: Annotated[int, Field(ge=0)]
    repeat: int


class StudyFile(BaseModel):
    format: Literal[1] = 1
    version: str = ""
    command: str = ""
    started: str = ""
    seed: int = 0
    vary: dict[str, list[Any]]
    cells: list[dict[str, Any]]
    """The settings of each."""
    runs: list[Planned] = Field(max_length=MAX_RUNS)
    """In the order in which they are made."""
    experiments: str = ""
    """A digest of all that the cells do, so that a study never goes on as another."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if any(run.cell >= len(self.cells) for run in self.runs):
            raise ValueError("a run has a cell that is not there")
        if any(set(cell) != set(self.vary) for cell in self.cells):
            raise ValueError("a cell has other keys than 'vary'")
        return self


_SCHEMA = TypeAdapter(StudyFile)


def is_study(folder: Path) -> bool:
    return (folder / NAME).is_file()


def read_study(folder: Path) -> StudyFile:
    return read_document(folder / NAME, _SCHEMA, f"give one of the runs in {RUNS}/")[1]


def write_study(folder: Path, study: StudyFile) -> None:
    with replacing(folder / NAME) as scratch:
        scratch.write_text(json.dumps(study.model_dump(), indent=2) + "\n")


def spell(value: Any) -> str:
    """A setting's value as it is shown, and typed in an option."""
    return printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def describe_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{printable(key)}={spell(value)}" for key, value in settings.items())
