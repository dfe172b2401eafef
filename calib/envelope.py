# SPDX-License-Identifier: MIT
"""What the fastest packets of one direction say about the offset at each knot.

A packet arrives after it left, so its apparent delay is an upper limit on the error of the offset at
that moment. Between two packets the limit is the line through them, plus what a crystal can wander.
The least such line at a knot is the convex hull of the packets there, which is also the answer of the
usual linear programme. Only each bin's fastest packet can matter, so all knots are done at once.
"""

from dataclasses import dataclass

import numpy as np

from timecapsule.calib.model import Floats, Ints

MAX_WANDER = 1e-15
"""The bounds hold while two clocks' relative rate changes by at most 1 ppm a second (in 1/ns)."""
MAX_RATE_ERROR = 1e-3
"""Where too few packets show the rate, the bounds allow it to be this far from the estimate."""

_WINDOW = np.arange(4)
_REACH = np.array([0, 1, 2, 3, 5, 8, 16, 48])


@dataclass(frozen=True)
class Samples:
    """Packets in time order: when each crossed, and its apparent delay."""

    time: Floats
    delay: Floats

    def __len__(self) -> int:
        return len(self.time)


def least_per_bin(bins: Ints, values: Floats) -> Ints:
    """The index of the least value in each occupied bin, in the order of the bins."""
    if not len(bins):
        return np.empty(0, np.int64)
    bins = bins - bins.min()
    least = np.full(bins.max() + 1, np.inf)
    np.minimum.at(least, bins, values)
    winners = np.flatnonzero(values == least[bins])
    return winners[np.unique(bins[winners], return_index=True)[1]]


def fastest(time: Floats, delay: Floats, origin: float, width: float) -> Samples:
    keep = least_per_bin(np.floor((time - origin) / width).astype(np.int64), delay)
    return Samples(time[keep], delay[keep])


def _beside(samples: Samples, knots: Floats, side: int, steps: Ints) -> tuple[Floats, Floats]:
    """Distances and delays, [knot, step], of the samples on one side; NaN where they run out."""
    first = np.searchsorted(samples.time, knots)[:, None]
    index = first + steps if side > 0 else first - 1 - steps
    index = np.where((index >= 0) & (index < len(samples)), index, len(samples))
    time = np.append(samples.time, np.nan)[index]
    return np.abs(time - knots[:, None]), np.append(samples.delay, np.nan)[index]


def _least(candidates: Floats) -> Floats:
    return np.fmin.reduce(candidates.reshape(len(candidates), -1), axis=1, initial=np.inf)


def _between(samples: Samples, knots: Floats, steps: Ints, wander: float) -> Floats:
    before, left = (part[:, :, None] for part in _beside(samples, knots, -1, steps))
    after, right = (part[:, None, :] for part in _beside(samples, knots, +1, steps))
    return _least(left + (right - left) * before / (before + after) + wander * before * after / 2)


def hull(samples: Samples, knots: Floats) -> Floats:
    """The least delay in the window around each knot; infinite without packets on both sides."""
    return _between(samples, knots, _WINDOW, 0.0)


def ceiling(samples: Samples, knots: Floats) -> Floats:
    """The most that a wandering offset can be at each knot, if it is under the packets on both sides."""
    return _between(samples, knots, _REACH, MAX_WANDER)


def upper_limit(ours: Samples, theirs: Samples, knots: Floats) -> Floats:
    """The most that a smooth curve can be at each knot, if it is under `ours` and over `-theirs`."""
    limit = ceiling(ours, knots)
    for side in (-1, +1):
        # Past the last packet, the steepest curve runs from under a far one to over a near one.
        near, over = (part[:, :, None] for part in _beside(ours, knots, side, _REACH))
        far, under = (part[:, None, :] for part in _beside(theirs, knots, side, _REACH))
        limit = np.fmin(limit, _least(over + MAX_RATE_ERROR * near))
        lever = np.where(far > near, far - near, np.nan)
        limit = np.fmin(limit, _least(over + (over + under) * near / lever + MAX_WANDER * near * far / 2))
    return limit
