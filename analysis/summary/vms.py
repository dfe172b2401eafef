# SPDX-License-Identifier: MIT
"""What each VM's packets cost on its host."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from timecapsule.analysis.journeys.groups import Group
from timecapsule.analysis.journeys.vms import passages
from timecapsule.analysis.summary.distribution import Distribution


@dataclass
class VmFigures:
    """By way: `in` to the VM, or `out` of it."""

    on_host: dict[str, Distribution] = field(default_factory=lambda: defaultdict(Distribution))
    dropped: Counter[str] = field(default_factory=Counter)


def add_vms(vms: dict[tuple[str, str], VmFigures], groups: list[Group], keep: NDArray[np.bool_]) -> None:
    """`vms` is by host and VM."""
    times = defaultdict(list)
    for group in groups:
        for passage in passages(group):
            rows = passage.rows[keep[group.rows[passage.rows]]]
            figures = vms.setdefault((passage.host, passage.vm), VmFigures())
            if group.status == "dropped" and passage.last == len(group.sites) - 1:
                figures.dropped[passage.way] += len(rows)
            elif len(rows):
                came, went = group.time_ns[:, passage.first], group.time_ns[:, passage.last]
                times[passage[:3]].append(went[rows] - came[rows])
    for (host, vm, way), parts in times.items():
        vms[host, vm].on_host[way].add(np.concatenate(parts))
