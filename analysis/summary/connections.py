# SPDX-License-Identifier: MIT
"""What a report keeps about TCP's connections: their state over time, and their listeners."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from timecapsule.analysis.formats.flows import Flows
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.summary.distribution import Distribution
from timecapsule.analysis.waits import sockets
from timecapsule.analysis.window import Window

BUSIEST = 4
_STATES_A_WINDOW = 500
_FEWEST_STATES = 10


@dataclass
class Listener:
    waits: Distribution = field(default_factory=Distribution)
    """Of connections in its queue, until they were accepted."""
    refused: int = 0
    backlog: int | None = None


@dataclass
class Connections:
    counts: Counter[str] = field(default_factory=Counter)
    """syns, syn_retransmits, resets, zero_windows"""
    listeners: dict[tuple[str, int], Listener] = field(default_factory=lambda: defaultdict(Listener))
    """By node and port."""
    states: dict[str, pd.DataFrame] = field(default_factory=dict)
    """Of the busiest flows' senders, by label."""
    _kept: dict[int, list[pd.DataFrame]] = field(default_factory=lambda: defaultdict(list))

    def __bool__(self) -> bool:
        return bool(+self.counts or self.listeners or self.states)

    def add(self, window: Window, keep: NDArray[np.bool_], flows: Flows, names: Names) -> None:
        journeys = window.journeys
        if not (tcp := flows.are("tcp")[journeys["flow"]] & keep).any():
            return
        kind, again = journeys["kind"][tcp], journeys["retransmit"][tcp]
        self.counts["syns"] += int(((kind == "syn") & ~again).sum())
        self.counts["syn_retransmits"] += int((kind.isin(["syn", "syn-ack"]) & again).sum())
        self.counts["resets"] += int((kind == "reset").sum())

        chosen = np.zeros(len(flows) + 1, bool)
        chosen[journeys["flow"][tcp]] = True
        accepts, refusals = (found(window.source, flows) for found in (sockets.accepts, sockets.overflows))
        accepts = accepts[chosen[accepts["flow"]]].assign(port=lambda frame: flows.dport[frame["flow"]])
        for (node, port), own in accepts.groupby(["node", "port"], observed=True):
            self.listeners[names.name(str(node)), int(str(port))].waits.add(own["waited_ns"].to_numpy())
        for (node, port), own in refusals[chosen[refusals["flow"]]].groupby(["node", "port"], observed=True):
            listener = self.listeners[names.name(str(node)), int(str(port))]
            listener.refused, listener.backlog = listener.refused + len(own), int(own["backlog"].iloc[-1])

        states = window.tcp_states[chosen[window.tcp_states["flow"]]]
        shut = states["window"] == 0
        self.counts["zero_windows"] += int(
            (shut & ~shut.groupby(states["flow"]).shift(fill_value=False)).sum()
        )
        sent = journeys["length"][tcp].groupby(journeys["flow"][tcp]).sum()
        for flow in sent.nlargest(2 * BUSIEST).index:
            if len(own := states[states["flow"] == flow]) >= _FEWEST_STATES or flow in self._kept:
                self._kept[flow].append(own.iloc[:: 1 + len(own) // _STATES_A_WINDOW])

    def finish(self, journeys_by_flow: NDArray[np.int64], flows: Flows, names: Names) -> None:
        busiest = sorted(self._kept, key=lambda flow: -journeys_by_flow[flow])[:BUSIEST]
        self.states = {names.name(flows.label(flow)): pd.concat(self._kept[flow]) for flow in busiest}
