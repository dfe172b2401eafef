# SPDX-License-Identifier: MIT
"""Where each journey begins and ends: on a node, or in a VM of a traced host that is not traced itself."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import Array
from timecapsule.analysis.formats.nodes import Node
from timecapsule.analysis.formats.records import LOW_HALF
from timecapsule.analysis.journeys.assembly import Assembly
from timecapsule.analysis.journeys.sites import Door


class Machines:
    """Numbers for the nodes, and after them for the untraced VMs that a run's journeys meet.

    The next window is joined in one thread while another reads this one. So `names` and `devices` are
    replaced when they grow, and never changed.
    """

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes, self.names = nodes, [node.name for node in nodes]
        self.devices: dict[int, tuple[int, int]] = {}
        """For each such VM, its host and one of its devices."""

    def behind(self, host: int, ifindex: int) -> int:
        """The untraced VM that a tap or vif leads to, or else the host."""
        node = self.nodes[host]
        name = node.vm_behind(ifindex)
        # A guest that was recorded by hand may go by another name than its host has for it.
        known = {*node.vm_names.values(), *(vm.get("name") for vm in node.vms)}
        strangers = [each for each in self.nodes if each.host == node.name and each.name not in known]
        if strangers or name in self.names[: len(self.nodes)]:
            return host
        if name not in self.names:
            self.devices = self.devices | {len(self.names): (host, ifindex)}
            self.names = [*self.names, name]
        return self.names.index(name)


def last_packet_stamps(assembly: Assembly, rows: Array) -> Array:
    """The position of each journey's last stamp that is no handover."""
    last = assembly.start[rows] + assembly.count[rows] - 1
    moving = np.arange(len(rows))
    while len(moving := moving[assembly.sites.handover[assembly.site[last[moving]]]]):
        moving = moving[last[moving] > assembly.start[rows[moving]]]
        last[moving] -= 1
    return last


def machines_at(assembly: Assembly, machines: Machines, stamps: Array, doors: Array) -> Array:
    """The machine of each of these stamps. `doors` is the table of entries or of exits."""
    site = assembly.site[stamps]
    found, at_tap = (site >> 8).astype(np.int64), np.flatnonzero(doors[site] == Door.BACKEND)
    ifindex = assembly.batch.records["c"][assembly.at[stamps[at_tap]]] & LOW_HALF
    codes, devices = pd.factorize(found[at_tap] << 32 | ifindex)
    behind = [machines.behind(each >> 32, each & LOW_HALF) for each in devices.tolist()]
    found[at_tap] = np.array(behind, np.int64)[codes]
    return found
