# SPDX-License-Identifier: MIT
"""Segments from the histograms of a recorder that is always on, which come in its statuses."""

import json
from pathlib import Path
from typing import IO

from timecapsule.analysis.formats.capture import ALIGNMENT, HEADER, STATUS, Capture
from timecapsule.analysis.formats.header import Status
from timecapsule.analysis.formats.histograms import Counts, add_rows
from timecapsule.analysis.formats.nodes import Node
from timecapsule.analysis.journeys.counted import histograms_of
from timecapsule.cli.top.stream import blocks_of


class LiveHistograms:
    def __init__(self, stream: IO[bytes], copy: IO[bytes] | None = None) -> None:
        """`copy` gets the whole stream, which is a capture."""
        self.lost_records = self.slow_legs = 0
        self._stream, self._copy = stream, copy
        self._capture: Capture | None = None
        self._described: Status = {}
        """The last status that had the devices and VMs."""

    def _keep(self, data: bytes) -> None:
        if self._copy:
            self._copy.write(data)
            self._copy.flush()

    def next(self) -> dict[tuple[str, str, str], Counts] | None:
        """Waits for the recorder's next histograms: by segment, layer and VM. None once it has ended."""
        if not self._capture:
            self._keep(self._stream.read(ALIGNMENT))
        for block in blocks_of(self._stream):
            self._keep(block.data)
            if block.kind == HEADER:
                self._capture = Capture(Path(), json.loads(block.payload), last_tsc=block.tsc)
            elif block.kind == STATUS and self._capture:
                return self._segments(self._capture, json.loads(block.payload))
        return None

    def _segments(self, capture: Capture, status: Status) -> dict[tuple[str, str, str], Counts]:
        if "devices" in status:
            self._described = status
        capture.statuses, capture.histograms = [self._described, status], {}
        add_rows(capture.histograms, status["histograms"])
        node = Node(capture.header["node"], [capture])
        self.lost_records, self.slow_legs = node.lost_records, node.counters["slow_legs"]
        return {
            (f"{place.start} → {place.end}", place.layer, place.vm): counts
            for place, counts in histograms_of(node).items()
        }
