# SPDX-License-Identifier: MIT
"""A node: the parts of one recording, taken together."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from timecapsule.analysis.formats.backends import Backends, number_of
from timecapsule.analysis.formats.capture import Block, Capture, read_block
from timecapsule.analysis.formats.header import Device, Status, Tables, Vm
from timecapsule.analysis.formats.nicclock import NicClock
from timecapsule.analysis.formats.points import Point, Trait, has
from timecapsule.analysis.formats.records import LOW_HALF, RECORD, Name, Type
from timecapsule.analysis.units import counted, format_ns
from timecapsule.calib.model import signed
from timecapsule.errors import UserError

MAX_DAYS = 3650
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
        self.header = self.captures[0].header
        self.role: str = self.header["role"]
        self.kernel: str = self.header.get("kernel", "")
        self.late_ns: int = self.header.get("late_ns", 0)
        self.slow_ns: int = self.header.get("slow_ns", 0)
        """0 unless the recording was always on."""
        self.tsc_hz = self.header["clock"]["tsc_khz"] * 1e3
        self.host: str | None = None
        """The node that this guest runs on, once packets between the two have been joined."""
        self.listed_host = ""
        """The same by the run's manifest, which also knows of a host that was not traced."""
        self.vm_names: dict[str, str] = {}
        """What the run calls this host's VMs, by the hypervisor's names for them."""
        self.points = self.header["points"]
        self.missing_points = [point["name"] for point in self.points if point.get("state") == "missing"]
        self.statuses = [status for capture in self.captures for status in capture.statuses]
        last: Status = self.statuses[-1] if self.statuses else {}
        self.counters: dict[str, int] = last.get("counters", {})
        self.hits: dict[str, int] = last.get("hits", {})
        self.network: dict[str, int] = last.get("network", {})
        """By how much the network stack's own counters rose."""
        self.lost_records: int = last.get("records", {}).get("lost", 0)
        self.truncated = not self.captures[-1].finished or any(c.unreadable_bytes for c in self.captures)
        self.devices = {each["ifindex"]: each["name"] for each in self._devices}
        self.blocks = [block for capture in self.captures for block in capture.blocks]
        self._stacks: dict[int, tuple[str, ...]] = {}
        self._lay_out_ticks()
        if (
            np.abs(self.block_ticks / self.tsc_hz).max(initial=self.last_tick / self.tsc_hz)
            > MAX_DAYS * 86_400
        ):
            raise UserError(
                f"{self.captures[0].path}: its TSC spans more than {MAX_DAYS} days, so it is damaged: "
                "record it again"
            )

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
        if self.nic_clocks:
            self._place_nic_stamps(into)

    @cached_property
    def nic_clocks(self) -> dict[int, NicClock]:
        """By ifindex."""
        clocks = {}
        for nic in self.header.get("hardware_stamps", []):
            events = self.kept("clock_events")
            own = events[(events["point"] == self.number(Point.NIC_CLOCK)) & (events["b"] == nic["ifindex"])]
            clocks[nic["ifindex"]] = NicClock(own["tsc"], own["id"], own["c"], self.tsc_hz)
        return clocks

    @cached_property
    def nic_error_ticks(self) -> int:
        """The bound of its hardware stamps."""
        return max((clock.error_ticks or 0 for clock in self.nic_clocks.values()), default=0)

    def _place_nic_stamps(self, records: np.ndarray) -> None:
        """Make them stamps like any other. One that cannot be placed loses its type, and so is skipped."""
        numbers = [point["number"] for point in self.points if has(point["name"], Trait.BY_NIC)]
        at = np.flatnonzero((records["type"] == Type.STAMP.value) & np.isin(records["point"], numbers))
        records["type"][at], devices = 0, records["b"][at]
        for ifindex, clock in self.nic_clocks.items():
            own = at[devices == ifindex]
            ticks, known = clock.place(records["c"][own], records["tsc"][own])
            for field, value in (("type", Type.STAMP.value), ("tsc", ticks[known]), ("b", 0), ("c", ifindex)):
                records[field][own[known]] = value

    def base_at(self, ticks: int) -> int:
        return self.bases[int(np.searchsorted(self.setbacks, ticks, side="right"))]

    @property
    def last_tick(self) -> int:
        # Always on, there may be no records for days.
        quiet_until = signed(self.captures[-1].last_tsc - self.bases[-1]) if self.slow_ns else 0
        return int(self.block_ticks.max(initial=max(quiet_until, 0)))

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

    @cached_property
    def _tables(self) -> list[Tables]:
        return [*(capture.header for capture in self.captures), *self.statuses]

    @cached_property
    def _devices(self) -> list[Device]:
        return [device for each in self._tables for device in each.get("devices", [])]

    @cached_property
    def refused_hooks(self) -> dict[str, str]:
        """The functions and tracepoints that were not hooked, each with the reason."""
        return {hook: why for each in self._tables for hook, why in each.get("refused_hooks", {}).items()}

    @cached_property
    def _drop_reasons(self) -> dict[str, str]:
        return {code: name for each in self._tables for code, name in each.get("drop_reasons", {}).items()}

    def text(self, kind: Name, what: int) -> str | None:
        if kind == Name.REASON and (reason := self._drop_reasons.get(str(what))):
            return reason
        name = self.names[kind].get(what)
        return None if name is None else name.partition(b"\0")[0].decode(errors="replace")

    def stack(self, stack: int) -> tuple[str, ...]:
        """The functions of an event's `id`, innermost first, without their modules and GCC's suffixes."""
        if stack not in self._stacks:
            callers = np.frombuffer(self.names[Name.STACK].get(stack & LOW_HALF, b""), "<u2").tolist()
            texts = (self.text(Name.FRAME, frame) for frame in (stack >> 32, *callers) if frame)
            self._stacks[stack] = tuple(re.split(r"[. ]", text or "")[0] or "unknown" for text in texts)
        return self._stacks[stack]

    def kept(self, kind: str) -> np.ndarray:
        """The records that the captures kept as `begins` or `clock_events`, in ticks of the first base."""
        parts = [part for capture in self.captures for part in getattr(capture, kind)]
        records = np.concatenate([np.empty(0, np.int64), *(part.view("<i8") for part in parts)]).view(RECORD)
        records["tsc"] -= np.int64(self.bases[0])
        return records

    @cached_property
    def vms(self) -> list[Vm]:
        """Every description of a VM on this host, from headers and statuses."""
        return [vm for each in self._tables for vm in each.get("vms", [])]

    @property
    def is_dom0(self) -> bool:
        return self.role == "host" and self.header.get("hypervisor") == "xen"

    @cached_property
    def xentrace(self) -> Path | None:
        """The file beside its capture that has the capture's name, or else the node's."""
        own = self.captures[0].path
        named = (path for path in own.parent.glob("*.xentrace") if path.stem == self.header["node"])
        return next((path for path in (own.with_suffix(".xentrace"), *named) if path.is_file()), None)

    @property
    def end_realtime_ns(self) -> int:
        return self.start_realtime_ns + int(self.last_tick * 1e9 / self.tsc_hz)

    @cached_property
    def flows(self) -> np.ndarray:
        """Their hashes."""
        return np.concatenate([capture.flows.hashes for capture in self.captures])

    @property
    def host_name(self) -> str:
        """What to call a guest's host, whether it was traced or not."""
        return self.host or self.listed_host or f"{self.name}'s host"

    @cached_property
    def _backends(self) -> Backends:
        return Backends(self._devices, self.vms)

    def domain_behind(self, device: int) -> int | None:
        return self._backends.domain(device)

    def vcpu_threads(self, device: int) -> list[int]:
        vcpus = (vcpu for vm in self._backends.vms(device) for vcpu in vm.get("vcpus", []))
        return sorted({vcpu["tid"] for vcpu in vcpus if "tid" in vcpu})

    def vm_behind(self, device: int) -> str:
        name = self._backends.name(device)
        return self.vm_names.get(name) or name

    @cached_property
    def guests(self) -> list[str]:
        """The names of this host's VMs."""
        names = [self.vm_names.get(vm["name"], vm["name"]) for vm in self.vms if vm.get("name")]
        vifs = (number_of(each) for each in self._devices if each.get("kind") == "vif")
        return list(dict.fromkeys([*names, *map(self.vm_behind, vifs)]))

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The first and the last tick of each part."""
        ticks = dict(zip(self.blocks, self.block_ticks.tolist(), strict=True))
        parts = (part for part in self.captures if part.blocks)
        return [
            (
                ticks[part.blocks[0]]
                + min(signed(tsc - part.blocks[0].tsc) for tsc in part.earliest.values()),
                ticks[part.blocks[-1]] - part.silence,
            )
            for part in parts
        ]

    def _always_on_gaps(self) -> Iterator[str]:
        yield (
            f"only packets slower than {format_ns(self.slow_ns)} were written, and a few others to compare "
            "them with. So figures of journeys are not the traffic's; those of its histograms are."
        )
        if skipped := self.counters.get("slow_legs", 0) - self.counters.get("slow_written", 0):
            yield f"{counted(skipped, 'slow packet')} came too fast to be written, and are only counted."
        if (unended := self.counters.get("legs", 0) - self.counters.get("settled", 0)) > 0:
            yield f"at least {counted(unended, 'packet')} vanished or had yet to end, and are left out."
        if self.statuses and (count := self.statuses[-1].get("evidence_cut")):
            yield (
                f"{counted(count, 'long wait')} had evidence that was overwritten or too much to write; "
                "use a larger `ring_kib`, or a longer time for --always-on."
            )
        if count := self.counters.get("segments_uncounted"):
            yield f"{counted(count, 'segment')} found no histogram, or ran backwards (segments_uncounted)."
        if count := self.counters.get("stamps_unheld"):
            yield f"{counted(count, 'stamp')} could not be held, which merges segments (stamps_unheld)."

    def _gaps(self) -> Iterator[str]:
        """What the node knows that it has left out."""
        if self.slow_ns:
            yield from self._always_on_gaps()
        for counter, why in UNTRACED.items():
            if count := self.counters.get(counter):
                yield (
                    f"up to {counted(count, 'packet')} could not be followed, so the tail may be incomplete: "
                    f"{why} ({counter})."
                )
        if count := self.counters.get("context_full"):
            yield (
                f"{counted(count, 'stamp')} of threads or TCP sockets found no slot in their table; "
                "load the core with a larger `threads` or `streams` (context_full)."
            )
        if self.statuses and self.statuses[-1].get("records", {}).get("evicted"):
            yield "its windows filled their memory, and are shorter than asked for; use a larger --buffer."
        if any(status.get("ftrace_off") for status in self.statuses):
            yield (
                "function tracing was off during the recording, so points are missing and their time is in "
                "the segments around them; set kernel.ftrace_enabled=1."
            )
        for hook, reason in self.refused_hooks.items():
            yield f"the hook on {hook} was left out, since {reason}."
        if cpus := self.header.get("sched_cpus"):
            yield (
                f"the scheduler was recorded only on CPUs {cpus}, so what is said of a thread that ran "
                "elsewhere may be wrong."
            )

    def warnings(self) -> list[str]:
        found = []
        if damaged := sum(capture.unreadable_bytes for capture in self.captures):
            found.append(f"{self.name}: {damaged:,} bytes are damaged or cut short and were left out.")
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
