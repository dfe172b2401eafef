# SPDX-License-Identifier: MIT
"""The few array idioms that the joins and frames are made of."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

Array = np.ndarray
NOTHING = np.empty(0, np.int64)


def mix(*columns: Array) -> Array:
    """A 64-bit hash of each row, to stand for the row in a look-up."""
    state = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        state += column.astype(np.uint64)
        state *= np.uint64(0x9E3779B97F4A7C15)
        state ^= state >> np.uint64(29)
    return state.view(np.int64)


def ranges(starts: Array, counts: Array) -> Array:
    """`arange(start, start + count)` for each pair, end to end."""
    ends = np.cumsum(counts)
    flat = np.repeat(starts - (ends - counts), counts)
    flat += np.arange(len(flat))
    return flat


def firsts(values: Array) -> Array:
    """True where a run of equal values starts."""
    mask = np.ones(len(values), bool)
    np.not_equal(values[1:], values[:-1], out=mask[1:])
    return mask


def lasts(values: Array) -> Array:
    """True where a run of equal values ends."""
    return np.roll(firsts(values), -1)


def scatter(values: Array) -> pd.Index:
    """An index of the values with their bits stirred, one to one: pandas hashes regular ids badly."""
    return pd.Index(mix(values), copy=False)


def find(table: Array, values: Array) -> Array:
    """The first position of each value in the table, or -1."""
    index = scatter(table)
    if index.is_unique:
        return index.get_indexer(scatter(values))
    kept = np.flatnonzero(~index.duplicated())
    return np.append(kept, -1)[index[kept].get_indexer(scatter(values))]


def sort_by(key: Array, then: Array) -> Array:
    """`np.lexsort((then, key))`, fast where there are few keys and `then` is made of sorted runs."""
    order = np.argsort(then, kind="stable")
    codes, distinct = pd.factorize(key, sort=True)
    return order[np.argsort(codes.astype(np.min_scalar_type(len(distinct)))[order], kind="stable")]


def split_by(labels: Array) -> list[Array]:
    """The ascending positions of each distinct label, in order of first appearance."""
    codes, distinct = pd.factorize(labels)
    order = np.argsort(codes.astype(np.min_scalar_type(len(distinct))), kind="stable")
    return np.split(order, np.cumsum(np.bincount(codes))[:-1]) if len(labels) else []


def holding(starts: Array, ends: Array, points: Array) -> tuple[Array, Array]:
    """All pairs (point, range) with `start <= point < end`, as positions. The points are sorted."""
    first = np.searchsorted(points, starts)
    counts = np.searchsorted(points, ends) - first
    return ranges(first, counts), np.repeat(np.arange(len(starts)), counts)


def labels(codes: Array, names: Sequence[str]) -> pd.Categorical:
    """A categorical from codes (-1 for none) into names that may repeat or go unused."""
    used = np.zeros(len(names) + 1, bool)
    used[codes] = True
    used = used[:-1]
    recoded, distinct = pd.factorize(np.array(names, object)[used])
    table = np.full(len(names) + 1, -1, np.int32)
    table[:-1][used] = recoded
    return pd.Categorical.from_codes(table[codes], pd.Index(distinct, dtype=str), validate=False)


class Children:
    """For each parent, the items that name it."""

    def __init__(self, parent: Array, parents: int) -> None:
        items = np.flatnonzero(parent >= 0)
        self._items = items[np.argsort(parent[items], kind="stable")]
        self.count = np.bincount(parent[items], minlength=parents)
        self._start = np.cumsum(self.count) - self.count

    def of(self, parents: Array) -> tuple[Array, Array]:
        """Pairs of (position in `parents`, child)."""
        counts = self.count[parents]
        return np.repeat(np.arange(len(parents)), counts), self._items[ranges(self._start[parents], counts)]
