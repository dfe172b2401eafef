# SPDX-License-Identifier: MIT
"""What a report keeps about the journeys that did not arrive."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from timecapsule.analysis.formats.flows import Flows
from timecapsule.analysis.formats.records import Name
from timecapsule.analysis.journeys.groups import Group
from timecapsule.analysis.journeys.sites import Door, Segment
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.summary.detail import segments_of
from timecapsule.analysis.window import Window

EXAMPLES = 3
_MOST_LINKS = 1000
_BUNCHED = 5


@dataclass(frozen=True)
class Ending:
    """Where journeys that are not complete were last seen."""

    status: str
    node: str
    point: str
    reason: str
    function: str
    """The kernel's, which dropped them."""
    segment: Segment | None
    spare: bool
    """They were copies, as from flooding, of packets that arrived."""
    kind: str

    @property
    def why(self) -> str:
        reason = f"{self.reason} in {self.function}" if self.reason else ""
        return f"{reason} (another copy arrived)".strip() if self.spare else reason


class Link(NamedTuple):
    """Where packets leave a node, for one address."""

    node: str
    point: str
    address: int


@dataclass
class Sizes:
    """The payloads of the single packets that left by a link."""

    passed: Counter[int] = field(default_factory=Counter)
    vanished: Counter[int] = field(default_factory=Counter)
    onward: Segment | None = None
    examples: dict[int, int] = field(default_factory=dict)
    """A journey that vanished, for each size."""


@dataclass
class Losses:
    endings: Counter[Ending] = field(default_factory=Counter)
    examples: dict[Ending, list[int]] = field(default_factory=lambda: defaultdict(list))
    first_ended_ns: dict[Ending, int] = field(default_factory=dict)
    callers: dict[Ending, Counter[tuple[str, ...]]] = field(default_factory=lambda: defaultdict(Counter))
    """Of the function that dropped them, innermost first."""
    bunched: Counter[Ending] = field(default_factory=Counter)
    """Those that ended much closer behind the one before than they began, as after a stall."""
    sizes: dict[Link, Sizes] = field(default_factory=dict)
    _resent: list[pd.DataFrame] = field(default_factory=list)

    @property
    def resent(self) -> pd.DataFrame:
        """TCP segments that did not arrive and were sent again.

        journey, last_node, last_point, drop_reason, length, delay_ns
        """
        return pd.concat(self._resent) if self._resent else pd.DataFrame()

    def add(
        self, window: Window, keep: NDArray[np.bool_], inside: NDArray[np.bool_], flows: Flows, names: Names
    ) -> None:
        """Of the selected journeys, those `inside` were not cut by a flight recorder's edge."""
        for group in window.groups:
            if group.status != "complete" and keep[group.rows].any():
                self._add_endings(window, group, keep, names)
        self._add_sizes(window, inside, flows, names)
        self._add_resent(window.journeys, inside, flows.are("tcp")[window.journeys["flow"]], names)

    def _add_endings(self, window: Window, group: Group, keep: NDArray[np.bool_], names: Names) -> None:
        last, chosen = (None, *segments_of(group, names))[-1], keep[group.rows]
        ended = window.journeys.iloc[group.rows[chosen]]
        words = ended[["drop_reason", "drop_place"]].astype(object).fillna("")
        ended = words.assign(
            **ended[["journey", "spare", "start_ns", "end_ns"]], callers=group.value()[chosen, -1]
        )
        for (*why, spare), found in ended.groupby(["drop_reason", "drop_place", "spare"]):
            node, reason, function = (names.name(str(text)) for text in (group.nodes[-1], *why))
            segment = last if reason else None
            ending = Ending(
                group.status, node, group.points[-1], reason, function, segment, bool(spare), group.kind
            )
            self.endings[ending] += len(found)
            self.examples[ending] = (self.examples[ending] + found["journey"].head(EXAMPLES).tolist())[
                :EXAMPLES
            ]
            self.first_ended_ns.setdefault(ending, int(found["end_ns"].min()))
            self.bunched[ending] += int((found["start_ns"].diff() > _BUNCHED * found["end_ns"].diff()).sum())
            for key, count in Counter(found["callers"].tolist() if reason else ()).items():
                if text := group.source.sites.node(group.sites[-1]).text(Name.CALLERS, key):
                    self.callers[ending][tuple(names.name(text).split(","))] += count

    def _add_sizes(self, window: Window, keep: NDArray[np.bool_], flows: Flows, names: Names) -> None:
        journeys, sites = window.journeys, window.source.sites
        single = keep & ~window.is_gso & ~journeys["spare"].to_numpy()
        length, address = journeys["length"].to_numpy(), flows.dst[journeys["flow"]].astype(np.int64)
        for group in window.groups:
            rows = group.rows[single[group.rows]]
            codes, first, counts = np.unique(address[rows] << 32 | length[rows], True, return_counts=True)
            onward = (*segments_of(group, names), None)
            for column in np.flatnonzero(
                np.isin(sites.exit[group.sites], (Door.NIC, Door.FRONTEND))
            ).tolist():
                segment, node = onward[column], names.name(group.nodes[column])
                if segment and segment.end_node == node:
                    continue
                for code, row, count in zip(
                    codes.tolist(), rows[first].tolist(), counts.tolist(), strict=True
                ):
                    link, size = Link(node, group.points[column], code >> 32), code & 0xFFFFFFFF
                    if link in self.sizes or len(self.sizes) < _MOST_LINKS:
                        sizes = self.sizes.setdefault(link, Sizes())
                        (sizes.passed if segment else sizes.vanished)[size] += count
                        sizes.onward = sizes.onward or segment
                        if not segment:
                            sizes.examples.setdefault(size, int(journeys["journey"].iat[row]))

    def _add_resent(
        self, journeys: pd.DataFrame, keep: NDArray[np.bool_], tcp: NDArray[np.bool_], names: Names
    ) -> None:
        again, complete = journeys["retransmit"].to_numpy(bool), (journeys["status"] == "complete").to_numpy()
        # Without both ends, no journey is complete and none may be marked. Most of a flow's get through.
        unsure = np.flatnonzero(tcp & keep & ~np.isin(journeys["flow"], journeys["flow"][complete]))
        if len(unsure):
            own, again, complete = journeys.iloc[unsure], again.copy(), complete.copy()
            ends = own.groupby(["flow", "last_node"], observed=True)["seq"].transform("size")
            complete[unsure] = (ends == ends.groupby(own["flow"]).transform("max")) & (
                own["status"] != "dropped"
            )
            again[unsure] |= own.duplicated(["flow", "seq"]).to_numpy()
        if not again.any():
            return
        lost = keep & ~again & ~complete & (journeys["kind"] != "reset") & ~journeys["spare"]
        lost = journeys[lost].sort_values("seq", kind="stable")
        arrived = journeys.loc[again & complete, ["flow", "seq", "start_ns"]].sort_values(["seq", "start_ns"])
        arrived = arrived.assign(seq_again=arrived["seq"]).rename(columns={"start_ns": "again_ns"})
        pairs = pd.merge_asof(lost, arrived, on="seq", by="flow", direction="forward")
        pairs = pairs.assign(delay_ns=pairs["again_ns"] - pairs["start_ns"])
        pairs = pairs[(pairs["seq_again"] < pairs["seq"] + pairs["length"].clip(1)) & (pairs["delay_ns"] > 0)]
        nodes = [names.name(node) for node in pairs["last_node"]]
        kept = pairs[["journey", "last_point", "drop_reason", "length", "delay_ns"]]
        self._resent.append(kept.assign(last_node=nodes))
