# SPDX-License-Identifier: MIT
"""TCP above IP: socket records name ranges of a stream, and join the journeys whose last byte they hold."""

from dataclasses import dataclass

import numpy as np

from timecapsule.analysis.arrays import NOTHING, Array, firsts, holding, lasts
from timecapsule.analysis.journeys.legs import Contents, Legs


@dataclass(frozen=True)
class SocketStamps:
    """Record positions and their journeys, by journey and then by time."""

    journey: Array
    at: Array

    def spans(self, journeys: int, offset: int) -> tuple[Array, Array]:
        """Where each journey's stamps start, if `at` is stored from `offset` on, and how many they are."""
        count = np.bincount(self.journey, minlength=journeys)
        return offset + np.cumsum(count) - count, count


def socket_stamps(
    legs: Legs,
    contents: Contents,
    sites: Array,
    journeys: Array,
    leg: Array,
    byte: Array,
    before: bool = False,
) -> SocketStamps:
    """For each site in the mask, the first record after each journey's `leg`, or the last `before` it."""
    batch = legs.batch
    site = batch.site[contents.socket_at]
    by_byte = np.argsort(byte)
    found_journey, found_at = [NOTHING], [NOTHING]
    for each in np.flatnonzero(sites) if len(journeys) else ():
        records = np.flatnonzero(site == each)
        here = by_byte[legs.node[leg[by_byte]] == each >> 8]
        row, record = holding(contents.socket_low[records], contents.socket_high[records], byte[here])
        row, at = here[row], contents.socket_at[records[record]]
        ticks = batch.records["tsc"][at]
        fits = ticks <= legs.first_ticks[leg[row]] if before else ticks >= legs.last_ticks[leg[row]]
        order = np.flatnonzero(fits)[np.lexsort((ticks[fits], row[fits]))]
        nearest = order[lasts(row[order]) if before else firsts(row[order])]
        found_journey.append(journeys[row[nearest]])
        found_at.append(at[nearest])
    journey, at = np.concatenate(found_journey), np.concatenate(found_at)
    order = np.lexsort((batch.records["tsc"][at], journey))
    return SocketStamps(journey[order], at[order])
