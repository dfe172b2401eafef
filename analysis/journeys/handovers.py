# SPDX-License-Identifier: MIT
"""Which handover stamps count: only those that lie between their neighbours. None is moved."""

import numpy as np

from timecapsule.analysis.arrays import Array, firsts, ranges
from timecapsule.analysis.formats.points import TABLE, Trait
from timecapsule.analysis.journeys.sites import ANY_TURN, Sites

LATEST = np.iinfo(np.int64).max
LAST_SIGNAL = max(row.turn or 0 for row in TABLE.values() if Trait.SIGNAL in row.traits)


def _doubtful(sites: Sites, site: Array, time: Array, opens: Array, starts: Array) -> Array:
    """Positions of the handovers in journeys that have a stamp out of order, or a handover at an end."""
    turn = np.where(sites.handover, sites.turn, np.int8(-1)).take(site)
    handover = turn >= 0
    odd = handover & (opens[:-1] | opens[1:])
    odd[1:] |= ((time[1:] < time[:-1]) | handover[1:] & (turn[1:] <= turn[:-1])) & ~opens[1:-1]
    journeys = np.searchsorted(starts, np.flatnonzero(odd), "right") - 1
    journeys = journeys[firsts(journeys)]
    at = ranges(starts[journeys], np.diff(starts, append=len(site))[journeys])
    return at[handover[at]]


def misplaced(sites: Sites, site: Array, time: Array, starts: Array) -> Array:
    """Positions of the handovers to leave out of journeys laid end to end.

    One that opens a journey goes too: with no stamp before it, it may belong to an earlier packet.
    A recording that was always on has kept those only for the first packet of a run, whose they are.
    So does a vCPU's run that closes a journey with no signal before it: the packet may never have got there.
    """
    opens = np.zeros(len(site) + 1, bool)
    opens[starts] = opens[-1] = True
    at = _doubtful(sites, site, time, opens, starts)
    new_run = np.ones(len(at), bool)
    new_run[1:] = (at[1:] != at[:-1] + 1) | opens[at[1:]]
    runs = np.flatnonzero(new_run)
    position, end = at[runs], at[runs] + np.diff(runs, append=len(at))
    floor = np.where(opens[position], -LATEST if sites.always_on else LATEST, time[position - 1])
    ceiling = np.where(opens[end], LATEST, time.take(end, mode="clip"))
    turn = np.full(len(runs), -1, np.int8)
    out = [at[:0]]
    while len(position):
        when, own_turn = time[position], sites.turn.take(site[position])
        fits = (floor <= when) & (when <= ceiling) & ((own_turn > turn) | (own_turn == ANY_TURN))
        fits &= (ceiling != LATEST) | (turn >= 0) | (own_turn <= LAST_SIGNAL)
        out.append(position[~fits])
        more = np.flatnonzero(position + 1 < end)
        floor, turn = np.where(fits, when, floor)[more], np.where(fits, own_turn, turn)[more]
        position, end, ceiling = position[more] + 1, end[more], ceiling[more]
    return np.concatenate(out)
