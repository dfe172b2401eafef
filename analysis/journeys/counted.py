# SPDX-License-Identifier: MIT
"""What a recording that was always on knows of all its packets, most of which it did not write."""

from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from timecapsule.analysis.formats.histograms import Counts
from timecapsule.analysis.formats.nodes import Node
from timecapsule.analysis.journeys.sites import Sites

COLUMNS = ["node", "vm", "start", "end", "layer", "count", "sum_ns", "p50_ns", "p99_ns", "p999_ns", "max_ns"]


class Place(NamedTuple):
    vm: str
    """Empty for packets that are no VM's."""
    start: str
    end: str
    layer: str


def histograms_of(node: Node) -> dict[Place, Counts]:
    """A VM's devices are taken together."""
    sites, found = Sites([node]), dict[Place, Counts]()
    for capture in node.captures:
        for key, counts in capture.histograms.items():
            segment = sites.segment(key.start, key.end)
            vm = node.vm_behind(key.ifindex) if key.ifindex else ""
            place = Place(vm, segment.start, segment.end, segment.layer)
            found[place] = found.get(place, Counts()) + counts
    return dict(sorted(found.items()))


def histogram_table(nodes: Iterable[Node]) -> pd.DataFrame:
    rows = [
        (node.name, *place, each.count, each.sum_ns, *map(each.at_most, (0.5, 0.99, 0.999)), each.max_ns)
        for node in nodes
        for place, each in histograms_of(node).items()
    ]
    return pd.DataFrame(rows, columns=COLUMNS)
