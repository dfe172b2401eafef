# SPDX-License-Identifier: MIT
"""Segments from a capture that is still being written.

The last seconds of the stream are read as a capture of their own, by the same code as any other, and
the segments that ended since the last look are taken from it. A wait longer than that history is missed.
"""

import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

import timecapsule
from timecapsule.analysis.formats.capture import ALIGNMENT, HEADER, STATUS
from timecapsule.analysis.journeys.groups import Group
from timecapsule.analysis.journeys.vms import passages
from timecapsule.analysis.requests.parts import SERVER
from timecapsule.analysis.trace import Trace
from timecapsule.cli.top.stream import Block, blocks_of

HISTORY_SECONDS = 10
HISTORY_BYTES = 16 << 20
# By then every CPU's ring has been drained, and a packet has its later stamps.
SETTLE_SECONDS = 0.75

Durations = dict[tuple[str, str, str], NDArray[np.int64]]
"""Nanoseconds, by segment, layer and VM. The last is empty for packets that are no VM's."""
INSIDE = "into the VM → out of it"


class LiveCapture:
    def __init__(self, stream: IO[bytes]) -> None:
        self.lost_records = 0
        self.ended = threading.Event()
        self._opening = self._status = b""
        self._history: list[Block] = []
        self._fresh: list[Block] = []
        self._fresh_bytes = 0
        self._arrived = 0.0
        self._counted_ns = -1
        self._room = threading.Condition()
        threading.Thread(target=self._read, args=(stream,), daemon=True).start()

    def _read(self, stream: IO[bytes]) -> None:
        opening = stream.read(ALIGNMENT)
        for block in blocks_of(stream):
            with self._room:
                # If we fall behind, the rings overflow, which the kernel counts.
                self._room.wait_for(lambda: self._fresh_bytes < HISTORY_BYTES)
                if block.kind == HEADER:
                    self._opening = opening + block.data
                elif block.kind == STATUS:
                    self._status = block.data
                else:
                    self._fresh.append(block)
                    self._fresh_bytes += len(block.data)
                    self._arrived = time.monotonic()
        self.ended.set()

    def take(self) -> Durations:
        """The segments that ended since the last call. Each is given once."""
        ended = self.ended.is_set()
        with self._room:
            self._history += self._fresh
            self._fresh, self._fresh_bytes = [], 0
            unsettled = 0 if ended else max(0, SETTLE_SECONDS - (time.monotonic() - self._arrived))
            self._room.notify()
        if not self._history:
            return {}
        with tempfile.TemporaryDirectory(prefix="timecapsule-") as folder:
            path = Path(folder, "live.tcap")
            path.write_bytes(
                b"".join([self._opening, *(block.data for block in self._history), self._status])
            )
            return self._new_segments(timecapsule.load(path), unsettled)

    def _new_segments(self, trace: Trace, unsettled: float) -> Durations:
        (node,) = trace.nodes.values()
        self.lost_records = node.lost_records

        def ns(block: Block) -> float:
            return (block.tsc - node.header["clock"]["tsc"]) * 1e9 / node.tsc_hz

        newest = max(map(ns, self._history))
        # One more, since stamps are rounded to the nanosecond.
        until = max(self._counted_ns, int(newest - unsettled * 1e9) + 1)
        parts = defaultdict(list)

        def add(group: Group, durations: NDArray[np.int64], cells: NDArray[np.bool_], vm: str) -> None:
            for column in np.flatnonzero(cells.any(axis=0)).tolist():
                segment = group.segments[column]
                parts[segment.points, segment.layer, vm].append(durations[cells[:, column], column])

        for group in trace.groups:
            ends, durations = group.time_ns[:, 1:], group.durations()
            new = (ends > self._counted_ns) & (ends <= until)
            for passage in passages(group):
                own = np.zeros_like(new)
                own[passage.rows, passage.first : passage.last] = True
                add(group, durations, new & own, passage.vm)
                new &= ~own
            add(group, durations, new, "")
        for table in (window.request_table for window in trace.windows()):
            rows = table.rows[table.rows["answered"] & (table.rows["server"] >= len(trace.nodes))]
            for vm, own_rows in rows[rows["written_ns"].between(self._counted_ns, until, "right")].groupby(
                "server"
            ):
                parts[INSIDE, SERVER, table.names[int(str(vm))]].append(own_rows["server_ns"].to_numpy())
        self._counted_ns = until
        size = sum(len(block.data) for block in self._history)
        while (oldest := ns(self._history[0])) < until - SETTLE_SECONDS * 1e9 and (
            size > HISTORY_BYTES or oldest < newest - HISTORY_SECONDS * 1e9
        ):
            size -= len(self._history.pop(0).data)
        return {key: np.concatenate(values) for key, values in parts.items()}
