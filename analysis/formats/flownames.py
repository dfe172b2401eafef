# SPDX-License-Identifier: MIT
"""The flows that a capture names. There may be millions, so they stay in arrays."""

import struct
from collections.abc import Iterable

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import Array, mix
from timecapsule.analysis.formats.records import RECORD, take

FLOW = struct.Struct("<BBHH2x16s16s")
NAMED = np.dtype([("hash", "<u4"), ("words", "<i8", 5)])
"""The words are the bytes of FLOW."""
_PIECES = 3
_FEW = 1 << 16


def distinct(parts: Iterable[Array]) -> Array:
    """Each pair of a hash and a name once."""
    named = np.concatenate([np.empty(0, NAMED), *parts])
    return named[~pd.Index(mix(named["hash"], *named["words"].T)).duplicated()]


class FlowNames:
    def __init__(self) -> None:
        self._named: list[Array] = []
        self._hashes = [np.empty(0, np.uint32)]
        self._size, self._limit = 0, _FEW
        self._cut: dict[int, Array] = {}
        """By CPU, the pieces of a name that the end of a block has cut."""

    def add(self, cpu: int, pieces: Array, hashes: Array) -> None:
        """A block's name records of flows, and the flows of its begin records."""
        self._hashes.append(pd.unique(hashes))
        if len(pieces):
            pieces = np.concatenate([self._cut.get(cpu, np.empty(0, RECORD)), pieces])
            self._cut[cpu] = pieces[len(pieces) - (int(pieces["a"][-1]) + 1) % _PIECES :].copy()
            self._named.append(_put_together(take(pieces, np.argsort(pieces["b"], kind="stable"))))
        self._size += len(self._hashes[-1]) + len(pieces) // _PIECES
        if self._size > self._limit:
            self._named, self._hashes = [self.named], [self.hashes]
            self._size = len(self._named[0]) + len(self._hashes[0])
            self._limit = 2 * self._size + _FEW

    @property
    def named(self) -> Array:
        return distinct(self._named)

    @property
    def hashes(self) -> Array:
        """Of the unnamed flows too."""
        return pd.unique(np.concatenate([*self._hashes, *(part["hash"] for part in self._named)]))


def _put_together(pieces: Array) -> Array:
    at = np.flatnonzero(pieces["a"][: -(_PIECES - 1)] == 0)
    for piece in range(1, _PIECES):
        at = at[(pieces["a"][at + piece] == piece) & (pieces["b"][at + piece] == pieces["b"][at])]
    named = np.empty(len(at), NAMED)
    named["hash"] = pieces["b"][at]
    for word in range(5):
        named["words"][:, word] = pieces["c" if word % 2 else "id"][at + word // 2]
    return named
