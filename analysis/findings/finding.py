# SPDX-License-Identifier: MIT
"""What a finding says, and what it may know beyond the journeys."""

from dataclasses import dataclass, field
from typing import ClassVar

from timecapsule.analysis.findings.causes import (
    CAUSES,
    IN_RING,
    LINK,
    QDISC,
    SHAPED,
    UNEXPLAINED,
    VM_THROTTLED,
)
from timecapsule.analysis.formats.points import Point, Trait, has
from timecapsule.analysis.journeys.sites import UNTRACED, Segment
from timecapsule.analysis.requests.parts import SERVER
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.trace import Trace
from timecapsule.analysis.waits.devices import DISCOVERY, INTERRUPT

EXAMPLES = 3
FIRED = "It fired the flight recorder."


@dataclass(frozen=True)
class Profile:
    """A part of a finding's excess. Any of the words may be empty."""

    node: str
    thread: str
    state: str
    stack: list[str]
    ns: int


@dataclass
class Finding:
    cause: str
    segment: str
    layer: str
    node: str
    culprit: str | None
    excess_ns: int
    """The median, among the journeys that it delayed."""
    share: float | None
    """Of the excess time of all journeys; None for packets that never arrived."""
    journeys: int
    examples: list[int]
    evidence: list[str] = field(default_factory=list)
    throughout: bool = False
    period_ns: int | None = None
    period_packets: int | None = None
    ceiling_ns: int | None = None
    ahead_packets: int | None = None
    stack: list[str] = field(default_factory=list)
    requests: list[int] = field(default_factory=list)
    """Examples, where the finding is about whole requests. `journeys` then counts requests."""
    accounted: float | None = None
    """The share of its excess that has a thread, a state, and a stack where the kernel ran or slept."""
    profile: list[Profile] = field(default_factory=list)
    of_a_vm: bool = False
    """The thread that waited is a vCPU or a backend."""

    @property
    def time_ns(self) -> int:
        return self.excess_ns * self.journeys

    @property
    def what(self) -> str:
        what, _, *named = self._words
        return (what + "".join(named) * bool(self.culprit)).format(node=self.node, culprit=self.culprit)

    @property
    def _words(self) -> tuple[str, ...]:
        if self.cause == "cpu-throttled" and self.of_a_vm:
            return VM_THROTTLED
        if self.cause == "wire" and self.segment.endswith(Point.NIC_HARDWARE_RECEIVE):
            return LINK
        if self.cause == "interrupt-deferred" and not self.culprit:
            return IN_RING
        return SHAPED if (self.cause, self.culprit) == ("queueing", QDISC) else CAUSES[self.cause]

    @property
    def advice(self) -> str:
        return (CAUSES["slow-server"] if (self.cause, self.layer) == (UNEXPLAINED, SERVER) else self._words)[
            1
        ]


@dataclass(frozen=True)
class Cluster:
    """The nodes, under the names that the report gives them."""

    hosts: dict[str, str]
    """Of each guest, traced or not."""
    network: dict[str, dict[str, int]]
    """How each traced node's own counters rose."""
    blind: set[str]
    """Xen's dom0s without xentrace data."""
    late_ns: dict[str, int] = field(default_factory=dict)
    """From what length up each node took stacks."""
    slow_ns: int = 0
    """For a recording that was always on, the length from which its user takes a journey to be slow."""
    NO_THREADS: ClassVar = (DISCOVERY, INTERRUPT)

    @classmethod
    def of(cls, trace: Trace, names: Names) -> "Cluster":
        nodes, name = {names.name(name): node for name, node in trace.nodes.items()}, names.name
        return cls(
            hosts={guest: name(node.host_name) for guest, node in nodes.items() if node.role == "guest"},
            network={key: {name(k): rise for k, rise in node.network.items()} for key, node in nodes.items()},
            blind={name(each) for each in trace.dom0s_without_xentrace},
            late_ns={key: node.late_ns for key, node in nodes.items()},
            slow_ns=max(node.slow_ns for node in nodes.values()),
        )

    def at_fault(self, cause: str, segment: Segment, node: str) -> str:
        """`node` is the one whose record shows the cause."""
        inside_a_guest = segment.layer != UNTRACED and node in self.hosts
        if cause in ("host-memory", UNTRACED) and inside_a_guest:
            return self.hosts[node]
        return self.unseen_in(segment) if cause == UNTRACED else node

    def hides_a_vcpu_wait(self, segment: Segment) -> bool:
        """Whether Xen has to run a domain in this segment, on a host with no record of its scheduler."""
        return segment.layer in ("wire", "hypervisor") and segment.node in self.blind

    def unseen_in(self, segment: Segment) -> str:
        """What a segment passes of which there is no record."""
        if self.hides_a_vcpu_wait(segment):
            return f"Xen's scheduler on {segment.node}"
        ends = [segment.start_node] * has(segment.start, Trait.EXIT | Trait.FRONTEND)
        ends += [segment.end_node] * has(segment.end, Trait.WAKES_GUEST)
        hosts = dict.fromkeys(self.hosts[end] for end in ends if end in self.hosts)
        if segment.start_node == segment.end_node:
            return f"everything beyond {segment.end_node}"
        return " and ".join(hosts) or f"whatever lies between {segment.start_node} and {segment.end_node}"
