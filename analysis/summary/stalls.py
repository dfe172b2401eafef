# SPDX-License-Identifier: MIT
"""The waits that fired a flight recorder."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from timecapsule.analysis.journeys.sites import Segment
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.summary.detail import segments_of
from timecapsule.analysis.trace import Trace
from timecapsule.analysis.window import Window


@dataclass(order=True)
class Stall:
    longest_ns: int = 0
    example: int = 0
    journeys: int = 0


@dataclass
class Stalls:
    triggers: dict[str, int | None]
    """For each node that fired, the wait at which it does. Older captures may not say."""
    found: dict[Segment, Stall] = field(default_factory=dict)
    began_ns: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, trace: Trace, names: Names) -> "Stalls":
        listed = round((trace.described.experiment.trigger or 0) * 1e9)
        fired = (node for node in trace.nodes.values() if node.counters.get("triggers"))
        return cls({names.name(node.name): node.header.get("trigger_ns") or listed or None for node in fired})

    def add(self, window: Window, keep: NDArray[np.bool_], names: Names) -> None:
        for group in window.groups if self.triggers else ():
            durations = group.durations() * keep[group.rows, None]
            for at, (segment, ns) in enumerate(zip(segments_of(group, names), durations.T, strict=True)):
                # A trigger compares two stamps of its own node.
                if segment.start_node == segment.end_node in self.triggers:
                    trigger = self.triggers[segment.end_node]
                    long = ns >= (trigger or max(ns.max(), 1))
                    if count := int(long.sum()):
                        self.began_ns += group.time_ns[long, at].tolist() if trigger else []
                        before = self.found.get(segment, Stall())
                        longest = max(before, Stall(int(ns.max()), int(group.journey[ns.argmax()])))
                        self.found[segment] = Stall(
                            longest.longest_ns, longest.example, before.journeys + count
                        )

    def finish(self) -> None:
        """Where the trigger's length is not known, the node's longest wait stands for it."""
        for node in (node for node, trigger in self.triggers.items() if trigger is None):
            own = sorted((each for each in self.found if each.end_node == node), key=self.found.__getitem__)
            self.triggers[node] = self.found[own[-1]].longest_ns if own else None
            for segment in own[:-1]:
                del self.found[segment]

    def before(self, spans: NDArray[np.float64]) -> NDArray[np.float64]:
        """The spans up to the first stall in each. From then on the nodes are busy saving their windows."""
        ends = [min([end, *(ns for ns in self.began_ns if ns >= start)]) for start, end in spans]
        return np.column_stack([spans[:, 0], ends])
