# SPDX-License-Identifier: MIT
"""The experiment file: its keys, their defaults, and one-line messages for what is wrong with one."""

import difflib
import ipaddress
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)

from timecapsule.analysis.units import parse_duration
from timecapsule.errors import UserError

MAX_NODES = 64
MAX_SECONDS = 30 * 86400
MODES = {
    "sockperf": ("ping-pong", "under-load", "throughput"),
    "netperf": ("TCP_RR", "UDP_RR", "TCP_STREAM", "UDP_STREAM"),
}
DEFAULT_RATE = 100
# A file that is older than these keys may have a node of such a name.
LATER_KEYS = ("port_check", "self_test", "stacks", "late", "hardware_stamps", "values", "study")
VALUE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
NODE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,30}")


def _seconds(value: object) -> object:
    try:
        return parse_duration(value) / 1e9 if isinstance(value, str) else value
    except UserError:
        raise ValueError(f'{value!r} is not a duration; write one like "10s", "500ms" or "2h"') from None


def _text(value: str) -> str:
    if "\0" in value:
        raise ValueError("holds a NUL character, which no command can take; remove it")
    return value


def _as_text(value: object) -> object:
    return str(value).lower() if isinstance(value, int | float) else value


def _value_name(name: str) -> str:
    if not VALUE_NAME.fullmatch(name):
        raise ValueError("cannot name a shell variable; use letters, digits and '_'")
    return name


def _destination(value: str) -> str:
    if not re.fullmatch(r"[^-\s]\S*", value):
        raise ValueError(f"{value!r} is no SSH destination; write USER@HOST, and put options in ssh_config")
    return value


Seconds = Annotated[float, BeforeValidator(_seconds), Field(ge=0, le=MAX_SECONDS, strict=True)]
Text = Annotated[str, AfterValidator(_text)]
Destination = Annotated[Text, AfterValidator(_destination)]
Address = Annotated[str, AfterValidator(lambda value: str(ipaddress.ip_address(value)))]
Command = Annotated[list[Text], BeforeValidator(lambda v: ["sh", "-c", v] if isinstance(v, str) else v)]
Port = Annotated[int, Field(ge=1, le=65534, strict=True)]
Positive = Annotated[int, Field(ge=1, strict=True)]


def _refuse_misplaced(key: str) -> None:
    if key in Experiment.model_fields:
        raise ValueError(f"{key!r} belongs at the top of the file; move it above the first [table]")


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _name_mistyped_key(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                _refuse_misplaced(key)
                nearest = difflib.get_close_matches(key.lower(), cls.model_fields, n=1)
                mend = f"did you mean {nearest[0]!r}?" if nearest else f"use {', '.join(cls.model_fields)}"
                raise ValueError(f"unknown key {key!r}; {mend}")
        return data


Parsed = TypeVar("Parsed", bound=Table)


class NodeSpec(Table):
    ssh: Destination | None = None
    host: Text | None = None
    domain: Text | None = None
    user: Destination | None = None
    address: Address | None = None
    trace: bool = True
    record_args: list[Text] = []

    @model_validator(mode="before")
    @classmethod
    def _from_destination(cls, data: Any) -> Any:
        return {"ssh": data} if isinstance(data, str) else data

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if self.ssh is None and not (self.host and self.domain):
            raise ValueError("give 'ssh', or both 'host' and 'domain'")
        return self


class Workload(Table):
    tool: Literal["sockperf", "netperf", "ping", "command", "none"] = "sockperf"
    mode: Text | None = None
    protocol: Literal["udp", "tcp"] | None = None
    client: Text | None = None
    server: Text | None = None
    address: Address | None = None
    port: Port | None = None
    duration: Seconds = Field(10.0, gt=0)
    size: Positive | None = None
    rate: Positive | None = None
    reply_every: Positive | None = None
    args: list[Text] = []
    command: Command | None = None
    server_command: Command | None = None

    @model_validator(mode="after")
    def _fit_tool(self) -> Self:
        if self.command and "tool" not in self.model_fields_set:
            self.tool = "command"
        if (self.tool == "command") != bool(self.command) or (self.server_command and not self.command):
            raise ValueError("tool = \"command\" and the key 'command' go together; give both or neither")
        modes = MODES.get(self.tool, ())
        if self.mode is not None and self.mode not in modes:
            mend = f"use {', '.join(modes)}" if modes else "remove the key"
            raise ValueError(f"{self.tool} has no mode {self.mode!r}; {mend}")
        if self.tool == "sockperf":
            self.protocol = self.protocol or "udp"
            if self.mode is None and self.protocol == "udp":  # ping-pong would end at the first lost datagram
                self.mode, self.reply_every = "under-load", self.reply_every or 1
                self.rate = self.rate or DEFAULT_RATE
            self.mode = self.mode or "ping-pong"
        elif self.tool == "netperf":
            self.mode = self.mode or f"{(self.protocol or 'tcp').upper()}_RR"
            if self.protocol and not self.mode.lower().startswith(self.protocol):
                raise ValueError(f"{self.mode} is not {self.protocol}; remove 'protocol'")
            if self.rate:
                raise ValueError("netperf has no 'rate'; remove it, or use sockperf")
            self.protocol = "tcp" if self.mode.startswith("TCP") else "udp"
        if self.reply_every and self.mode != "under-load":
            raise ValueError("'reply_every' is for sockperf's mode \"under-load\"; remove it")
        return self


class Background(Workload):
    start: Seconds = 0.0
    stop: Seconds | None = None
    undo: Command | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.stop is None and "duration" in self.model_fields_set:
            self.stop = self.start + self.duration
        if self.stop is not None and self.stop <= self.start:
            raise ValueError("'stop' must be later than 'start'; both count from the workload's start")
        return self


class Prepare(Table):
    node: Text
    command: Command
    undo: Command | None = None


class StudySpec(Table):
    repeats: Positive = 3
    seed: Annotated[int, Field(strict=True)] = 0
    vary: dict[str, JsonValue] = {}


class Experiment(Table):
    nodes: dict[str, NodeSpec] = Field(min_length=1, max_length=MAX_NODES)
    workload: Workload = Field(default_factory=lambda: Workload.model_validate({}))
    background: list[Background] = []
    prepare: list[Prepare] = []
    values: dict[Annotated[str, AfterValidator(_value_name)], Annotated[Text, BeforeValidator(_as_text)]] = {}
    study: StudySpec | None = Field(None, exclude=True)
    filter: Text | None = None
    points: Literal["default", "boundary", "fine"] = "default"
    probes: list[Text] = []
    stacks: bool = True
    late: Annotated[Seconds, Field(ge=50e-6, le=1)] | None = None
    hardware_stamps: bool = False
    sample: Positive = 1
    carry: Literal["auto", "full", "last", "none"] = "auto"
    path_probe: bool = True
    port_check: bool = True
    self_test: bool = True
    clock_probes: bool | None = None
    probe_port: Port = 11110
    xentrace: bool = True
    trigger: Annotated[Seconds, Field(gt=0)] | None = None
    keep: Seconds = Field(10.0, gt=0)
    ssh_config: Path | None = None
    node_timeout: Seconds = Field(60.0, ge=3)
    work_dir: str = Field("/var/tmp", pattern=r"^/[\w./-]*$")
    modules: Path | None = None
    recorder: Path | None = None
    sign_key: Path | None = None
    sign_cert: Path | None = None

    @field_validator("nodes", mode="before")
    @classmethod
    def _only_nodes(cls, nodes: Any) -> Any:
        for name in nodes if isinstance(nodes, dict) else ():
            if name not in LATER_KEYS:
                _refuse_misplaced(name)
        return nodes

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in self.nodes:
            if not NODE_NAME.fullmatch(name):
                raise ValueError(
                    f"nodes: {name!r} cannot name a capture file; use up to 31 letters, digits, '_', '.' "
                    "and '-', and put the machine's own name in 'ssh' or 'domain'"
                )
        for where, wanted in self._node_references():
            if wanted is not None and wanted not in self.nodes:
                (nearest,) = difflib.get_close_matches(wanted, self.nodes, n=1, cutoff=0)
                raise ValueError(f"{where}: no node {wanted!r} in [nodes]; did you mean {nearest!r}?")
        for name, node in self.nodes.items():
            if node.host and (node.host == name or self.nodes[node.host].ssh is None):
                raise ValueError(f"nodes.{name}.host: name another node, one that has 'ssh'")
        if not any(node.trace for node in self.nodes.values()):
            raise ValueError("every node has trace = false; trace at least one")
        if (self.sign_key is None) != (self.sign_cert is None):
            raise ValueError("'sign_key' and 'sign_cert' go together; give both")
        return self

    @property
    def exports(self) -> str:
        """Shell text that gives the named values to the command that follows it."""
        return "".join(f"export {name}={shlex.quote(text)}\n" for name, text in self.values.items())

    def _node_references(self) -> list[tuple[str, str | None]]:
        loads = [("workload", self.workload), *(("background", load) for load in self.background)]
        return [
            *((f"nodes.{name}.host", node.host) for name, node in self.nodes.items()),
            *((f"{at}.{end}", getattr(load, end)) for at, load in loads for end in ("client", "server")),
            *(("prepare.node", step.node) for step in self.prepare),
        ]


def parse_table(model: type[Parsed], data: Any, source: str) -> Parsed:
    try:
        return model.model_validate(data)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        parts = (part for part in error["loc"] if part != "[key]")
        where = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in parts)
        cause = error["msg"].removeprefix("Value error, ").replace("Input should", "should")
        if error["type"] == "missing":
            cause = "is missing; add it"
        elif error["type"] == "model_type":
            cause = "should be a table, written [name] or { key = value }"
        elif error["type"] == "list_type" and isinstance(error["input"], dict):
            cause = f"may come several times, so write it [[{error['loc'][-1]}]]"
        elif error["type"] != "value_error" and isinstance(error["input"], str | int | float):
            cause += f", not {error['input']!r}"
        raise UserError(": ".join(part for part in (source, where[1:], cause) if part)) from None


def parse_experiment(data: dict[str, Any], source: str = "experiment") -> Experiment:
    return parse_table(Experiment, data, source)
