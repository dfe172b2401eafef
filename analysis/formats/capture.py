# SPDX-License-Identifier: MIT
"""One capture file: checked and indexed in one pass, so that its records can be read a block at a time."""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, TypeVar, cast

import numpy as np
import xxhash
from pydantic import TypeAdapter

from timecapsule.analysis.arrays import mix
from timecapsule.analysis.formats import documents
from timecapsule.analysis.formats.flownames import FlowNames
from timecapsule.analysis.formats.header import HEADER_SCHEMA, STATUS_SCHEMA, Header, Status
from timecapsule.analysis.formats.histograms import Counts, Key, add_rows
from timecapsule.analysis.formats.points import Trait, has
from timecapsule.analysis.formats.records import LOW_HALF, RECORD, Name, Type, take
from timecapsule.calib.model import signed
from timecapsule.errors import UserError

MAGIC = b"TCAPSULE"
FORMAT, ALWAYS_ON_FORMAT = 1, 2
BLOCK_MAGIC = b"TCBK"
BLOCK_HEAD = struct.Struct("<4sHHIIqQ")
HEADER, RECORDS, STATUS = 1, 2, 3
ALIGNMENT = 32
MAX_BLOCK = 16 << 20
TIMED = (Type.STAMP, Type.BEGIN, Type.SOCKET, Type.EVENT)
MAX_AGE_S = 3600
_LONG = 1 << 60
SAMPLED_BYTES = 32 << 20
"""Begins are sampled as if the file had this size: enough to line up nodes before the joins."""

Document = TypeVar("Document", Header, Status)


class NotACapture(UserError):
    """A file of another kind, or one that ends before its header does."""

    def __init__(self, path: Path, cause: str, mend: str) -> None:
        super().__init__(f"{path}: {cause}: {mend}")
        self.path, self.cause = path, cause


def checksum(head: bytes, payload: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(payload, seed=xxhash.xxh3_64_intdigest(head[:24]))


@dataclass(frozen=True)
class Block:
    path: Path
    offset: int
    size: int
    """Of its payload, in bytes."""
    count: int
    """Of the records that `decode` makes of that."""
    cpu: int
    tsc: int


@dataclass
class Capture:
    path: Path
    header: Header
    statuses: list[Status] = field(default_factory=list)
    histograms: dict[Key, Counts] = field(default_factory=dict)
    """The sum of the statuses' own, which are not kept: there may be days of them."""
    blocks: list[Block] = field(default_factory=list)
    names: dict[tuple[int, int], dict[int, bytes]] = field(default_factory=dict)
    """The pieces of each name, by its kind and what it names. Those of flows are apart."""
    flows: FlowNames = field(default_factory=FlowNames)
    begins: list[np.ndarray] = field(default_factory=list)
    clock_events: list[np.ndarray] = field(default_factory=list)
    unreadable_bytes: int = 0
    last_tsc: int = 0
    """When its last block was made."""
    earliest: dict[int, int] = field(default_factory=dict)
    """By CPU, the TSC at which its first block starts. A flight recorder writes its header after that."""
    silence: int = 0
    """Of a flight recorder, the ticks from its last record to when its last block was written."""

    @property
    def records(self) -> int:
        return sum(block.count for block in self.blocks)

    @property
    def completeness(self) -> tuple[int, bool]:
        """Of two copies, the one with more has lost less."""
        return self.records, self.finished

    @property
    def finished(self) -> bool:
        return bool(self.statuses and self.statuses[-1].get("final"))


def decode(payload: memoryview) -> np.ndarray:
    """A block's records. This is the one place where bytes become records. They may share its memory."""
    return np.frombuffer(payload, RECORD, len(payload) // RECORD.itemsize)


def _whole_blocks(file: BinaryIO, size: int) -> Iterator[tuple[int, int, int, int, memoryview]]:
    """Offset, type, CPU, TSC and payload of each block whose checksum holds."""
    buffer, offset = memoryview(np.empty(MAX_BLOCK, np.uint8).data), ALIGNMENT
    while offset + BLOCK_HEAD.size <= size:
        file.seek(offset)
        head = file.read(BLOCK_HEAD.size).ljust(BLOCK_HEAD.size)
        magic, kind, cpu, length, _, tsc, expected = BLOCK_HEAD.unpack(head)
        offset += BLOCK_HEAD.size
        if magic == BLOCK_MAGIC and length <= min(MAX_BLOCK, size - offset):
            payload = buffer[: file.readinto(buffer[:length])]  # type: ignore[attr-defined]
            if checksum(head, payload) == expected:
                yield offset, kind, cpu, tsc, payload
                offset += _padded(length)
                continue
        file.seek(offset)
        ahead = file.read(1 << 16)
        found = ahead.find(BLOCK_MAGIC)
        offset += _padded(len(ahead) if found < 0 else found)


def _padded(length: int) -> int:
    return length + -length % ALIGNMENT


def _document(path: Path, what: str, schema: TypeAdapter[Document], payload: memoryview) -> Document:
    try:
        document = documents.parse(str(payload, "utf-8", "replace"))
        documents.check(schema, document)
    except ValueError as error:
        raise UserError(f"{path}: its {what} is not valid ({error}): record it again") from None
    # The checked copy would have its keys in another order.
    return cast(Document, document)


def _index(capture: Capture, cpu: int, records: np.ndarray, sample_below: int) -> None:
    """Keep the few records that the whole run needs."""
    kinds = records.view("<u2")[8::16].copy()
    types = kinds.astype(np.uint8)
    names = take(records, np.flatnonzero(types == Type.NAME.value))
    of_flows = names["point"] == Name.FLOW.value
    for name in names[~of_flows].tolist():
        _, low, _, kind, piece, what, high = name
        capture.names.setdefault((kind, what), {})[piece] = struct.pack("<qq", low, high)
    begins = take(records, np.flatnonzero(types == Type.BEGIN.value))
    capture.flows.add(cpu, take(names, np.flatnonzero(of_flows)), begins["b"].copy())
    sampled = mix(begins["c"] & LOW_HALF) >> 16 & LOW_HALF < sample_below
    capture.begins.append(take(begins, np.flatnonzero(sampled)))
    for point in capture.header["points"]:
        if has(point["name"], Trait.CLOCK):
            found = np.flatnonzero(kinds == Type.EVENT.value | point["number"] << 8)
            if len(found):
                capture.clock_events.append(take(records, found))


def _scan(path: Path, file: BinaryIO, size: int) -> Capture:
    opening = file.read(ALIGNMENT)
    if len(opening) < ALIGNMENT or not opening.startswith(MAGIC):
        cause = "not a capture" if opening else "empty"
        raise NotACapture(path, cause, "give a .tcap file that `timecapsule record` wrote, or a run")
    version = int.from_bytes(opening[8:12], "little")
    if version not in (FORMAT, ALWAYS_ON_FORMAT):
        raise UserError(
            f"{path}: capture format {version}, and this release reads 1 and 2: upgrade timecapsule"
        )
    blocks = _whole_blocks(file, size)
    first = next(blocks, None)
    if first is None or first[1] != HEADER:
        raise NotACapture(path, "its header is cut short or damaged", "copy the file again, or record again")
    capture = Capture(path, _document(path, "header", HEADER_SCHEMA, first[4]))
    read, capture.last_tsc = first[0] + _padded(len(first[4])), first[3]
    for offset, kind, cpu, tsc, payload in blocks:
        read += BLOCK_HEAD.size + _padded(len(payload))
        capture.last_tsc = tsc
        if kind == STATUS:
            capture.statuses.append(_document(path, "status", STATUS_SCHEMA, payload))
            add_rows(capture.histograms, capture.statuses[-1].pop("histograms", []))
        elif kind == RECORDS and len(payload) >= RECORD.itemsize:
            records = decode(payload)
            capture.blocks.append(Block(path, offset, len(payload), len(records), cpu, tsc))
            if cpu not in capture.earliest:
                age = np.int64(tsc) - records["tsc"][np.isin(records["type"], TIMED)]
                recent = age[age < MAX_AGE_S * capture.header["clock"]["tsc_khz"] * 1e3]
                capture.earliest[cpu] = tsc - int(recent.max(initial=0))
            if capture.header.get("flight_recorder"):
                age = np.int64(tsc) - records["tsc"][np.isin(records["type"], TIMED)]
                since = (
                    signed(tsc - capture.blocks[-2].tsc) + capture.silence if capture.blocks[1:] else _LONG
                )
                capture.silence = int(age.min(initial=since))
            _index(capture, cpu, records, (SAMPLED_BYTES << 32) // size)
    capture.unreadable_bytes = max(size - read, 0)
    return capture


def read_capture(path: Path) -> Capture:
    """Index a capture. Blocks that are damaged or cut short are left out, and their bytes counted."""
    try:
        if os.path.lexists(path) and not path.is_file():
            raise NotACapture(path, "not a regular file", "save the capture to a file and give that")
        with path.open("rb") as file:
            return _scan(path, file, path.stat().st_size)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}: give a capture that you can read, or a run") from error


def read_block(block: Block, into: np.ndarray) -> None:
    """Fill `into`, which has room for just the block's records."""
    # Where the records are the payload itself, it is read into their place, and numpy copies nothing.
    payload = (into.view(np.uint8) if block.size == into.nbytes else np.empty(block.size, np.uint8)).data
    try:
        with block.path.open("rb", buffering=0) as file:
            file.seek(block.offset)
            whole = file.readinto(payload) == block.size
    except OSError:
        whole = False
    if not whole or len(records := decode(payload)) != block.count:
        raise UserError(f"{block.path}: changed or went away while it was being read: try again")
    into.view("<i8")[:] = records.view("<i8")
