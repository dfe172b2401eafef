# SPDX-License-Identifier: MIT
"""The parts of a run's manifest that reports use, checked, since people edit it."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from timecapsule.errors import UserError


class Workload(BaseModel):
    tool: str | None = None
    client: str | None = None
    port: int | None = None
    command: str | None = None
    output: str | None = None
    full_log: str | None = None


class Node(BaseModel):
    domain: str | None = None
    environment: dict[str, Any] | None = None


class Experiment(BaseModel):
    nodes: dict[str, str | dict[str, Any]] = {}


class Manifest(BaseModel):
    command: str | None = None
    status: str | None = None
    errors: list[str] = []
    notes: list[str] = []
    workload: Workload = Workload()
    nodes: dict[str, Node] = {}
    experiment: Experiment = Experiment()


def manifest_of(manifest: dict[str, Any], folder: Path | None) -> Manifest:
    try:
        return Manifest.model_validate({key: value for key, value in manifest.items() if value is not None})
    except ValidationError as invalid:
        error = invalid.errors()[0]
        where = ".".join(map(str, error["loc"]))
        raise UserError(
            f"{folder}/manifest.json: {where}: {error['msg']}; mend it, or give the capture files"
        ) from None
