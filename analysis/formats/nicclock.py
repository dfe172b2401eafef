# SPDX-License-Identifier: MIT
"""A NIC's clock against its host's TSC, from the recorder's readings of both.

Between two readings the clock is taken to run evenly. ptp4l may step it or change its rate there, and then
that stretch's rate differs from its neighbours'. The lesser difference, over the stretch's length, bounds
what one such change can do. A stretch that is far worse than the others is not used. This can be wrong where
two changes within one stretch undo each other.
"""

import numpy as np

from timecapsule.analysis.arrays import Array

_WORST = 4
"""Times the median, for the error of a reading and the bound of a stretch."""
_LONGEST_S = 2


class NicClock:
    def __init__(self, ticks: Array, ns: Array, errors: Array, tsc_hz: float) -> None:
        """Each reading's `errors` is in ticks."""
        order = np.unique(ticks, return_index=True)[1]
        order = order[errors[order] <= _WORST * np.median(errors)] if len(order) else order
        self._ticks, self._ns, errors = ticks[order], ns[order], errors[order]
        lengths, passed = np.diff(self._ticks), np.diff(self._ns)
        self._rates = lengths / np.where(passed > 0, passed, np.nan)
        speeds = passed / lengths
        bends = np.abs(np.diff(speeds, prepend=np.inf, append=np.inf)) if len(lengths) else np.zeros(1)
        bounds = (
            np.maximum(errors[:-1], errors[1:]) + np.minimum(bends[:-1], bends[1:]) * lengths * tsc_hz / 1e9
        )
        self._usable = np.isfinite(bounds) & (passed > 0) & (lengths <= _LONGEST_S * tsc_hz)
        if self._usable.any():
            self._usable &= bounds <= _WORST * np.median(bounds[self._usable])
        self._piece = np.cumsum(~self._usable)
        self.error_ticks = int(np.ceil(bounds[self._usable].max())) + 1 if self._usable.any() else None
        """The bound of every stamp that is placed. None if none can be."""

    def _stretch(self, ticks: Array) -> Array:
        return np.clip(np.searchsorted(self._ticks, ticks, "right") - 1, 0, len(self._usable) - 1)

    def _by(self, stretch: Array, ns: Array) -> Array:
        since = np.nan_to_num((ns - self._ns[stretch]) * self._rates[stretch]).clip(-(2.0**62), 2.0**62)
        return self._ticks[stretch] + np.rint(since).astype(np.int64)

    def place(self, ns: Array, reported: Array) -> tuple[Array, Array]:
        """The ticks of stamps that the driver handed over at `reported`, and which of them are known.

        A clock that was set back shows the same time twice, so a stamp is sought from where it was reported.
        """
        if self.error_ticks is None:
            return reported, np.zeros(len(ns), bool)
        near = self._stretch(reported)
        own = self._stretch(self._by(near, ns))
        ticks = self._by(own, ns)
        known = self._usable[near] & self._usable[own] & (self._piece[near] == self._piece[own])
        known &= (self._ticks[0] <= ticks) & (
            ticks <= np.minimum(self._ticks[-1], reported + self.error_ticks)
        )
        return ticks, known
