# SPDX-License-Identifier: MIT
"""A run's manifest: the keys that the analysis reads. docs/experiments.md has them all."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, TypeAdapter, model_validator

from timecapsule.analysis.formats import documents
from timecapsule.analysis.output import replacing
from timecapsule.errors import UserError

NAME = "manifest.json"
FORMAT = 1
MAX_BYTES = 64 << 20

Port = Annotated[int, Field(ge=0, lt=1 << 16)]
DomainId = Annotated[int, Field(ge=-1, lt=1 << 31)]


class _Part(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class Workload(_Part):
    tool: str = ""
    client: str = ""
    server: str = ""
    port: Port | None = None
    command: str = ""
    output: str = ""
    full_log: str = ""


class Domain(_Part):
    id: DomainId | None = None
    name: str = ""


class DescribedNode(_Part):
    host: str = ""
    domain: str = ""
    folder: str = ""
    domain_id: DomainId | None = None
    domains: list[Domain] = []
    environment: dict[str, Any] = {}


class NodeSpec(_Part):
    trace: bool = True
    ssh: str = ""
    domain: str = ""


class Step(_Part):
    node: str = ""
    command: list[str] = []
    undo: list[str] = []


class Crossed(_Part):
    """A device on the workload's path."""

    node: str = ""
    device: str = ""
    kind: str = ""


class Experiment(_Part):
    nodes: dict[str, str | NodeSpec] = {}
    prepare: list[Step] = []
    values: dict[str, str] = {}
    trigger: Annotated[float, Field(ge=0, le=3600)] | None = None


class Manifest(_Part):
    command: str = ""
    status: str = ""
    errors: list[str] = []
    notes: list[str] = []
    clock_probe_port: Port | None = None
    started: str = ""
    workload: Workload = Workload()
    background: list[Workload] = []
    path: list[Crossed] = []
    nodes: dict[str, DescribedNode] = {}
    experiment: Experiment = Experiment()

    def node(self, name: str) -> DescribedNode:
        return self.nodes.get(name, DescribedNode())


_SCHEMA = TypeAdapter(Manifest)


def read_document(
    path: Path, schema: TypeAdapter[documents.Checked], otherwise: str
) -> tuple[dict[str, Any], documents.Checked]:
    try:
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            raise ValueError(f"not a regular file of at most {MAX_BYTES >> 20} MiB")
        saved = documents.parse(path.read_bytes())
        return saved, documents.check(schema, saved)
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: {error}; mend it, or {otherwise}") from None


def read_manifest(folder: Path | None) -> tuple[dict[str, Any], Manifest]:
    """As it was saved, and checked. Both are empty where there is no manifest."""
    if folder is None or not (path := folder / NAME).exists():
        return {}, Manifest()
    return read_document(path, _SCHEMA, "give the capture files")


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    with replacing(folder / NAME) as scratch:
        scratch.write_text(json.dumps({"format": FORMAT, **manifest}, indent=2) + "\n")
