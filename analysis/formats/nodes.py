# SPDX-License-Identifier: MIT
"""A node: the parts of one recording, taken together."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from timecapsule.analysis.formats.capture import Block, Capture, read_block
from timecapsule.analysis.formats.records import RECORD, Name
from timecapsule.analysis.units import counted
from timecapsule.calib.model import signed
from timecapsule.errors import UserError

MAX_NODES = 64
BACKWARD_JUMP_S = 0.01
"""Blocks are written in order, so a TSC that falls by more than CPUs can disagree has been set back."""

UNTRACED = {
    "table_full": "the in-flight table was full; load the core with a larger `flights`",
    "displaced": "a full table lost their way to their next skb; load the core with a larger `flights`",
    "throttled": "their guest was over its share of a crowded ring; use --sample or a larger `ring_kib`",
    "crowded": "the ring was crowded; use --sample or a larger `ring_kib`",
}
"""Counters of packets that were not followed to their end, with the cause and the mend."""


class Node:
    """What one kernel recorded. Its ticks count from its start and never go backwards."""

    def __init__(self, name: str, captures: Sequence[Capture]) -> None:
        self.name = name
        self.captures = sorted(captures, key=lambda capture: capture.header.get("part", 0))
        self.header: dict[str, Any] = self.captures[0].header
        self.role: str = self.header["role"]
        self.kernel: str = self.header.get("kernel", "")
        self.tsc_hz = self.header["clock"]["tsc_khz"] * 1e3
        self.host: str | None = None
        """The node that this guest runs on, once packets between the two have been joined."""
        self.points: list[dict[str, Any]] = self.header["points"]
        self.missing_points = [point["name"] for point in self.points if point.get("state") == "missing"]
        self.statuses = [status for capture in self.captures for status in capture.statuses]
        last = self.statuses[-1] if self.statuses else {}
        self.counters: dict[str, int] = last.get("counters", {})
        self.hits: dict[str, int] = last.get("hits", {})
        self.lost_records: int = last.get("records", {}).get("lost", 0)
        self.truncated = not self.captures[-1].finished or any(c.unreadable_bytes for c in self.captures)
        self.devices = {each["ifindex"]: each["name"] for each in self.header.get("devices", [])}
        self.blocks = [block for capture in self.captures for block in capture.blocks]
        self._lay_out_ticks()

    def __repr__(self) -> str:
        return f"<Node {self.name}: {self.role}, Linux {self.kernel}>"

    def _lay_out_ticks(self) -> None:
        clock, starts = self.header["clock"], self.captures[0].earliest
        lead = min([0, *(signed(tsc - clock["tsc"]) for tsc in starts.values())])
        self.start_realtime_ns = clock.get("realtime_ns", 0) + int(lead * 1e9 / self.tsc_hz)
        self.bases = [signed(clock["tsc"] + lead)]
        """The TSC value that stands for tick 0: one more after each time the TSC was set back."""
        self.setbacks: list[int] = []
        """The tick at which each later base takes over."""
        self._base_of: dict[Block, int] = {}
        self.block_ticks = np.zeros(len(self.blocks), np.int64)
        previous = None
        for number, block in enumerate(self.blocks):
            ticks = signed(block.tsc - self.bases[-1])
            if previous is not None and ticks < previous - BACKWARD_JUMP_S * self.tsc_hz:
                # Leave room on both sides for records that were still in the rings.
                room = int(60 * self.tsc_hz)
                self.setbacks.append(previous + room)
                ticks = previous + 2 * room
                self.bases.append(signed(block.tsc - ticks))
            self._base_of[block] = len(self.bases) - 1
            self.block_ticks[number] = previous = ticks

    def read(self, block: Block, into: np.ndarray) -> None:
        """Read a block's records, with ticks in place of the TSC."""
        read_block(block, into)
        base = self._base_of[block]
        if base:
            older = into["tsc"] - np.int64(block.tsc) > BACKWARD_JUMP_S * self.tsc_hz
            into["tsc"] -= np.where(older, self.bases[base - 1], self.bases[base])
        else:
            into["tsc"] -= np.int64(self.bases[0])

    def base_at(self, ticks: int) -> int:
        return self.bases[int(np.searchsorted(self.setbacks, ticks, side="right"))]

    @property
    def last_tick(self) -> int:
        return int(self.block_ticks.max(initial=0))

    def number(self, point: str) -> int:
        """A point's number in this node's records, or 0."""
        return next((each["number"] for each in self.points if each["name"] == point), 0)

    @cached_property
    def names(self) -> dict[int, dict[int, bytes]]:
        """By kind, then by what is named."""
        names: dict[int, dict[int, bytes]] = defaultdict(dict)
        for capture in self.captures:
            for (kind, what), pieces in capture.names.items():
                names[kind][what] = b"".join(pieces[piece] for piece in sorted(pieces))
        return names

    def _gathered(self, key: str) -> dict[str, str]:
        """A table that headers and statuses each may add to."""
        documents = [capture.header for capture in self.captures] + self.statuses
        tables = (table for document in documents if isinstance(table := document.get(key), dict))
        return {str(name): str(value) for table in tables for name, value in table.items()}

    @cached_property
    def refused_hooks(self) -> dict[str, str]:
        """The functions and tracepoints that were not hooked, each with the reason."""
        return self._gathered("refused_hooks")

    def text(self, kind: Name, what: int) -> str | None:
        if kind == Name.REASON and (reason := self._gathered("drop_reasons").get(str(what))):
            return reason
        name = self.names[kind].get(what)
        return None if name is None else name.partition(b"\0")[0].decode(errors="replace")

    def kept(self, kind: str) -> np.ndarray:
        """The records that the captures kept as `begins` or `clock_events`, in ticks of the first base."""
        parts = [part for capture in self.captures for part in getattr(capture, kind)]
        records = np.concatenate([np.empty(0, np.int64), *(part.view("<i8") for part in parts)]).view(RECORD)
        records["tsc"] -= np.int64(self.bases[0])
        return records

    @cached_property
    def vms(self) -> list[dict[str, Any]]:
        """Every description of a VM on this host, from headers and statuses."""
        documents = [capture.header for capture in self.captures] + self.statuses
        return [vm for document in documents for vm in document.get("vms") or []]

    def _gaps(self) -> Iterator[str]:
        """What the node knows that it has left out."""
        for counter, why in UNTRACED.items():
            if count := self.counters.get(counter):
                yield (
                    f"up to {counted(count, 'packet')} could not be followed, so the tail may be incomplete: "
                    f"{why} ({counter})."
                )
        if count := self.counters.get("context_full"):
            yield (
                f"{counted(count, 'stamp')} of threads or TCP sockets found no place in their table; "
                "load the core with a larger `threads` or `streams` (context_full)."
            )
        if self.statuses and self.statuses[-1].get("records", {}).get("evicted"):
            yield "its windows filled their memory, and are shorter than asked for; use a larger --buffer."
        for hook, reason in self.refused_hooks.items():
            yield f"the hook on {hook} was left out, since {reason}."
        if cpus := self.header.get("sched_cpus"):
            yield (
                f"the scheduler was recorded only on CPUs {cpus}, so what is said of a thread that ran "
                "elsewhere may be wrong."
            )

    def warnings(self) -> list[str]:
        found = [
            f"{capture.path}: {capture.unreadable_bytes:,} bytes are damaged or cut short and were left out."
            for capture in self.captures
            if capture.unreadable_bytes
        ]
        if not self.captures[-1].finished and not self.header.get("flight_recorder"):
            found.append(
                f"{self.name}: the recorder did not finish, so its last records and counts are missing."
            )
        parts = [capture.header.get("part", 0) for capture in self.captures]
        if parts[-1] - parts[0] >= len(parts):
            found.append(f"{self.name}: parts between {parts[0]} and {parts[-1]} of its capture are missing.")
        found += [f"{self.name}: {gap}" for gap in self._gaps()]
        clock = self.header["clock"]
        if self.role == "host" and "xen" not in clock:
            doubts = [
                key for key in ("constant_tsc", "nonstop_tsc", "tsc_trusted") if clock.get(key) is False
            ]
        else:
            doubts = []  # Hypervisors hide these flags; what counts is the machine underneath.
        if doubts:
            found.append(
                f"{self.name}: its TSC may stop, change rate or differ between CPUs "
                f"({', '.join(doubts)} not set), which the clock error does not cover."
            )
        if clock.get("xen", {}).get("emulated"):
            found.append(
                f"{self.name}: Xen emulates its TSC, so each stamp was a trap, which made tracing dear; "
                'set tsc_mode="native" for the guest.'
            )
        return found


def gather_nodes(captures: Sequence[Capture]) -> list[Node]:
    """Hosts first, each with a name of its own."""
    recordings: dict[tuple[str, str], dict[int, Capture]] = defaultdict(dict)
    for capture in captures:
        header = capture.header
        recordings[header["node"], header.get("recording", "")].setdefault(header.get("part", 0), capture)
    if len(recordings) > MAX_NODES:
        raise UserError(
            f"{len(recordings)} nodes were given, and at most {MAX_NODES} fit one run: give fewer"
        )
    nodes: dict[str, Node] = {}
    for (name, _), parts in recordings.items():
        node = Node(name, list(parts.values()))
        for other in nodes.values():
            if (other.header["node"], other.header.get("boot_id")) == (name, node.header.get("boot_id")):
                raise UserError(
                    f"{other.captures[0].path} and {node.captures[0].path} are separate recordings of "
                    f"{name}: give one of them at a time"
                )
        copy = 1
        while node.name in nodes:
            copy += 1
            node.name = f"{name}-{copy}"
        nodes[node.name] = node
    return sorted(nodes.values(), key=lambda node: (node.role != "host", node.name))
