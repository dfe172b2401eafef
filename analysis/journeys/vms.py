# SPDX-License-Identifier: MIT
"""Which VM each stretch of a journey on a host is for."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import Array
from timecapsule.analysis.formats.records import LOW_HALF
from timecapsule.analysis.journeys.groups import Group
from timecapsule.analysis.journeys.sites import Door

TO_VM, FROM_VM = "in", "out"


class Passage(NamedTuple):
    """Some of a group's journeys, on their way through a host to or from one VM."""

    host: str
    vm: str
    way: str
    rows: Array
    first: int
    last: int
    """Columns of the group."""


def passages(group: Group) -> Iterator[Passage]:
    """A packet from one VM to another is the sender's until it joins the receiver's queue."""
    sites, records = group.source.sites, group.source.batch.records
    for index, run in groupby(range(len(group.sites)), lambda column: group.sites[column] >> 8):
        columns, host = list(run), sites.nodes[index]
        came, goes = (
            next((at for at in columns if doors[group.sites[at]] == Door.BACKEND), None)
            for doors in (sites.entry, sites.exit)
        )
        spans = [
            (FROM_VM, came, columns[0], columns[-1] if goes is None else goes),
            (TO_VM, goes, columns[0] if came is None else goes, columns[-1]),
        ]
        for way, door, first, last in spans:
            if door is not None and first is not None:
                codes, devices = pd.factorize(records["c"][group.at[:, door]] & LOW_HALF)
                for code, device in enumerate(devices.tolist()):
                    yield Passage(
                        host.name, host.vm_behind(device), way, np.flatnonzero(codes == code), first, last
                    )
