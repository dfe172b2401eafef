# SPDX-License-Identifier: MIT
"""A capture's header and statuses: the keys that the analysis reads. docs/capture-format.md has them all."""

from typing import Annotated, Literal, NotRequired

from pydantic import AfterValidator, ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import TypedDict

Count = Annotated[int, Field(ge=0, lt=1 << 64)]
Id = Annotated[int, Field(ge=0, lt=1 << 32)]
Ticks = Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)]
Word = Annotated[str, Field(min_length=1, max_length=255)]
PointNumber = Annotated[int, Field(gt=0, lt=256)]
BUCKETS = 49


@with_config(ConfigDict(strict=True))
class _Document(TypedDict):
    """Other keys may be there too."""


class XenClock(_Document, total=False):
    emulated: bool


class Clock(_Document):
    tsc_khz: Annotated[float, Field(ge=100e3, le=20e6)]
    tsc: Ticks
    realtime_ns: NotRequired[Annotated[int, Field(ge=0, lt=1 << 62)]]
    xen: NotRequired[XenClock]


class PointRow(_Document):
    number: PointNumber
    name: Word
    kind: Word
    layer: Word
    across: NotRequired[str]
    state: NotRequired[str]


class Device(_Document):
    ifindex: Id
    name: str
    number: NotRequired[Id]
    netns: NotRequired[Id]
    kind: NotRequired[str]
    rx_usecs: NotRequired[Id]


class StampingNic(_Document):
    ifindex: Id
    device: str
    driver: str
    transmit: str
    receive: str


class Vcpu(_Document):
    id: Id
    tid: NotRequired[Id]
    tsc_offset: NotRequired[Ticks]
    tsc_ratio: NotRequired[Count]
    tsc_frac_bits: NotRequired[Annotated[int, Field(ge=0, lt=64)]]


class Vm(_Document, total=False):
    pid: Id
    name: str
    netns: Id
    taps: list[str]
    vcpus: list[Vcpu]


class HistogramRow(_Document):
    start: PointNumber
    end: PointNumber
    ifindex: Id
    sum_ns: Annotated[int, Field(ge=0)]
    max_ns: Count
    first: Id
    counts: list[Count]


def _within_the_buckets(row: HistogramRow) -> HistogramRow:
    if row["first"] + len(row["counts"]) > BUCKETS:
        raise ValueError(f"a histogram has at most {BUCKETS} buckets")
    return row


class Tables(_Document, total=False):
    """What the header has, and a status may add to."""

    devices: list[Device]
    vms: list[Vm]
    drop_reasons: dict[str, str]
    refused_hooks: dict[str, str]


class _Options(Tables, total=False):
    version: str
    recording: str
    part: Id
    hypervisor: str
    kernel: str
    boot_id: str
    cpus: Id
    filter: str
    sample: Annotated[Id, Field(ge=1)]
    profile: str
    carry: str
    flight_recorder: bool
    trigger_ns: Count
    late_ns: Count
    slow_ns: Count
    keys: Id
    sched_cpus: str
    hardware_stamps: Annotated[list[StampingNic], Field(max_length=16)]


class Header(_Options):
    node: Word
    role: Literal["host", "guest"]
    clock: Clock
    points: list[PointRow]


class Status(Tables, total=False):
    final: bool
    ftrace_off: bool
    records: dict[str, Count]
    counters: dict[str, Count]
    hits: dict[str, Count]
    network: dict[str, Count]
    histograms: list[Annotated[HistogramRow, AfterValidator(_within_the_buckets)]]
    evidence_cut: Count


HEADER_SCHEMA, STATUS_SCHEMA = TypeAdapter(Header), TypeAdapter(Status)
