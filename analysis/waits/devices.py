# SPDX-License-Identifier: MIT
"""Waits that are no thread's: for a NIC's interrupt, and for a neighbour's address.

Only a hardware stamp says when a packet came into a NIC's ring. It is taken to have lain there for as much of
its segment as the interrupt was held back.
"""

import ipaddress

import numpy as np
import pandas as pd

from timecapsule.analysis.formats.points import Point
from timecapsule.analysis.waits.threads import Threads
from timecapsule.analysis.waits.tracks import UNKNOWN, Track

DISCOVERY, INTERRUPT = "neighbour discovery", "the NIC's interrupt"
"""What stands in these waits where others have a thread."""
_PROMPT_NS = 200_000
"""The poll that a timer asks for follows within this time, or within an eighth of the timeout."""


def deferred(threads: Threads, asked: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The pieces for which the `culprit`, a setting, held the interrupt of `device` back; and the rest."""
    events, time, _ = threads.events(Point.NIC_DEFERRED)
    node, device, end = threads.node, asked["device"].to_numpy(), asked["end"].to_numpy()
    last = Track(events["b"], time, at=time, timeout=events["id"]).at(device, end)
    by_timer = (last["at"] != UNKNOWN) & (end - last["at"] <= np.maximum(last["timeout"] // 8, _PROMPT_NS))
    coalescing = {each["ifindex"]: each.get("rx_usecs", 0) for each in node.header.get("devices", [])}
    devices, codes = np.unique(device, return_inverse=True)
    usecs = np.array([coalescing.get(each, 0) for each in devices.tolist()], np.int64)[codes]
    by_nic, began = 1000 * usecs * asked["across"].to_numpy(), asked["start"].to_numpy()
    start = np.maximum(np.where(by_timer, last["at"] - last["timeout"], end - by_nic), began)
    held = (end == asked["closes"].to_numpy()) & (start < end)
    if not held.any():
        return asked[:0], asked if (end > began).all() else asked[end > began]
    settings = np.where(by_timer[held], "gro_flush_timeout", "rx-usecs")
    culprits = [
        f"{node.devices.get(index, 'a NIC')}'s {setting}"
        for index, setting in zip(device[held].tolist(), settings.tolist(), strict=True)
    ]
    rest = asked.assign(end=np.where(held, start, end))
    return asked.assign(start=start)[held].assign(culprit=culprits), rest[rest["end"] > rest["start"]]


def sought(threads: Threads, asked: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The pieces of segments that open with a wait for the `culprit`, an address; and the rest."""
    events, time, _ = threads.events(Point.NEIGHBOUR_SOUGHT)
    opens = asked["opens"].to_numpy()
    # The event has the stamp's own TSC, but each was rounded on its way to ns.
    found = Track(np.zeros(len(time)), time, row=np.arange(len(time)), at=time).at(0 * opens, opens + 2)
    held = (found["row"] != UNKNOWN) & (opens - found["at"] <= 2)
    culprits = [
        str(
            ipaddress.ip_address(
                np.array([event["id"], event["c"]]).tobytes()[: 4 if event["a"] == 4 else 16]
            )
        )
        for event in events[found["row"][held]]
    ]
    return asked[held].assign(culprit=culprits), asked[~held]
