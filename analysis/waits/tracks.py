# SPDX-License-Identifier: MIT
"""Values that change over time for many threads or CPUs, and cutting stretches of time where they do."""

from functools import cached_property

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import Array, is_sorted_by, lasts, ranges, sort_by

UNKNOWN = -1
ASLEEP, RUNNABLE, RUNNING, THROTTLED = range(4)
STATES = ("asleep", "runnable", "running", "throttled")
MAX_PIECES = 1_000_000
"""One cut makes at most this many pieces; past that, the shortest stretches are left whole and unknown."""


class Track:
    """Each key has the given values from the given time until its next change."""

    def __init__(self, key: Array, time: Array, **values: Array) -> None:
        self.key, self.time = key.astype(np.int64, copy=False), time
        if not is_sorted_by(key, time):
            order = sort_by(key, time)
            self.key, self.time = self.key.take(order), time[order]
            values = {name: column[order] for name, column in values.items()}
        self.values = {name: x if x.dtype.kind == "i" else x.astype(np.int64) for name, x in values.items()}
        """Signed, and as narrow as they were given: they may be the very arrays. Look-ups widen them."""

    @cached_property
    def _index(self) -> Array:
        """Complex numbers sort by their real part first, which makes this an index on two keys."""
        index = np.empty(len(self), complex)
        index.real, index.imag = self.key, self.time
        return index

    def __len__(self) -> int:
        return len(self.key)

    def _values(self, rows: Array, key: Array) -> dict[str, Array]:
        if not len(self):
            return {name: np.full(len(rows), UNKNOWN) for name in self.values}
        known = (rows >= 0) & (self.key[rows] == key)
        unknown = np.int64(UNKNOWN)
        return {name: np.where(known, column[rows], unknown) for name, column in self.values.items()}

    def at(self, key: Array, time: Array) -> dict[str, Array]:
        return self._values(np.searchsorted(self._index, key + 1j * time, "right") - 1, key)

    def cut(self, pieces: pd.DataFrame, key: Array) -> pd.DataFrame:
        """Split rows with `start` and `end` at each change, and add the values. Key -1 splits nothing."""
        start, end = pieces["start"].to_numpy(), pieces["end"].to_numpy()
        first = np.searchsorted(self._index, key + 1j * start, "right") - 1
        counts = np.maximum(np.searchsorted(self._index, key + 1j * end) - first, 1)
        if (counts - 1).sum() > MAX_PIECES:
            longest = np.argsort(start - end, kind="stable")
            whole = longest[np.cumsum(counts[longest] - 1) > MAX_PIECES]
            counts[whole], first[whole] = 1, -1
        source, rows = np.repeat(np.arange(len(key)), counts), ranges(first, counts)
        changes = self.time if len(self) else np.zeros(1, np.int64)
        starts = np.where(rows == first[source], start[source], changes[rows])
        ends = np.where(lasts(source), end[source], np.roll(starts, -1))
        kept = ends > starts
        source, changed = source[kept], {"start": starts[kept], "end": ends[kept]}
        columns = {name: column.to_numpy()[source] for name, column in pieces.items()}
        return pd.DataFrame(columns | changed | self._values(rows[kept], key[source]), copy=False)
