# SPDX-License-Identifier: MIT
"""The few array idioms that the joins and frames are made of."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

Array = np.ndarray
Columns = dict[str, Any]
"""The arrays of a frame, numpy's or pandas'. A frame takes far longer to make or to add to."""
NOTHING = np.empty(0, np.int64)
FEW = 8
"""Up to so many values, comparing with each beats hashing or sorting."""


def mix(*columns: Array) -> Array:
    """A 64-bit hash of each row, to stand for the row in a look-up."""
    state = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        state += column.view(np.uint64) if column.dtype == np.int64 else column.astype(np.uint64)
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


def largest(values: Array, count: int) -> Array:
    """The positions of the `count` largest values, in rising order of position.

    Of equal values, the earliest win. `np.argpartition` picks among them by the CPU's vector width, and
    so does `np.argsort` unless it is stable. A capture must give the same report on every machine.
    """
    if not 0 < count < len(values):
        return np.arange(min(count, len(values)))
    least = np.partition(values, -count)[-count]
    chosen = values > least
    chosen[np.flatnonzero(values == least)[: count - chosen.sum()]] = True
    return np.flatnonzero(chosen)


def scatter(values: Array) -> pd.Index:
    """An index of the values with their bits stirred, one to one: pandas hashes regular ids badly."""
    return pd.Index(mix(values), copy=False)


def find(table: Array, values: Array) -> Array:
    """The first position of each value in the table, or -1."""
    if len(table) <= FEW:
        found = np.full(len(values), -1)
        for position in reversed(range(len(table))):
            np.putmask(found, values == table[position], position)
        return found
    index = scatter(table)
    if index.is_unique:
        return index.get_indexer(scatter(values))
    kept = np.flatnonzero(~index.duplicated())
    return np.append(kept, -1)[index[kept].get_indexer(scatter(values))]


def find_rising(table: Array, values: Array) -> Array:
    """`find` in a table of rising numbers. It needs no search for those in a last run with no gaps."""
    if not len(table):
        return np.full(len(values), -1)
    found = np.clip(values - table[-1] + (len(table) - 1), 0, len(table) - 1)
    others = np.flatnonzero(table.take(found) != values)
    at = np.minimum(table.searchsorted(values[others]), len(table) - 1)
    found[others] = np.where(table[at] == values[others], at, -1)
    return found


def repeated(ordered: Array) -> Array:
    """The values of a sorted array that equal the one before."""
    return ordered[1:][ordered[1:] == ordered[:-1]]


def is_sorted_by(key: Array, then: Array) -> bool:
    """Whether `sort_by` would move nothing."""
    return not ((key[1:] < key[:-1]).any() or ((then[1:] < then[:-1]) & (key[1:] == key[:-1])).any())


def _narrow(key: Array) -> Array:
    """Small numbers in the same order as the keys: numpy sorts up to 16 bits in linear time."""
    if len(key) and key.dtype.kind in "biu":
        least = key.min()
        if (spread := int(key.max()) - int(least)) < 1 << 16:
            return (key if key.dtype == bool else key - least).astype(np.min_scalar_type(spread))
    codes, distinct = pd.factorize(key, sort=True)
    return codes.astype(np.min_scalar_type(len(distinct)))


def sort_by(key: Array, then: Array) -> Array:
    """`np.lexsort((then, key))`, fast where there are few keys and `then` is made of sorted runs."""
    order = np.argsort(then, kind="stable")
    return order.take(np.argsort(_narrow(key).take(order), kind="stable"))


def split_by(labels: Array) -> list[Array]:
    """The ascending positions of each distinct label, in order of first appearance."""
    parts: list[Array] = []
    left = np.ones(len(labels), bool)
    while left.any() and len(parts) < FEW:
        same = labels == labels[left.argmax()]
        parts.append(np.flatnonzero(same))
        left ^= same
    if len(rest := np.flatnonzero(left)):
        codes, distinct = pd.factorize(labels[rest])
        order = np.argsort(codes.astype(np.min_scalar_type(len(distinct))), kind="stable")
        parts += np.split(rest[order], np.cumsum(np.bincount(codes))[:-1])
    return parts


def holding(starts: Array, ends: Array, points: Array) -> tuple[Array, Array]:
    """All pairs (point, range) with `start <= point < end`, as positions. The points are sorted."""
    first = np.searchsorted(points, starts)
    counts = np.searchsorted(points, ends) - first
    return ranges(first, counts), np.repeat(np.arange(len(starts)), counts)


@lru_cache(256)
def categories(names: tuple[str, ...]) -> pd.CategoricalDtype:
    return pd.CategoricalDtype(pd.Index(names, dtype=str))


def labels(codes: Array, names: Sequence[str]) -> pd.Categorical:
    """A categorical from codes (-1 for none) into names that may repeat or go unused."""
    used = np.zeros(len(names) + 1, bool)
    used[codes] = True
    used = used[:-1]
    distinct: dict[str, int] = {}
    recoded = [distinct.setdefault(names[at], len(distinct)) for at in np.flatnonzero(used).tolist()]
    table = np.full(len(names) + 1, -1, np.min_scalar_type(-len(distinct) - 1))
    table[:-1][used] = recoded
    return pd.Categorical.from_codes(table.take(codes), dtype=categories(tuple(distinct)), validate=False)


@lru_cache(256)
def _strings(names: tuple[str, ...]) -> ExtensionArray:
    return pd.Series(names).array


def texts(codes: Array, names: Sequence[str]) -> ExtensionArray:
    """A column of pandas' own strings. Code -1 is the last name."""
    return _strings(tuple(names)).take(codes)


def columns_of(frame: pd.DataFrame, names: Iterable[str] | None = None) -> Columns:
    """Each as the array that the frame holds."""
    return {name: frame[name].values for name in (frame.columns.tolist() if names is None else names)}


def joined(parts: Sequence[Columns]) -> Columns:
    """The rows of all the parts, which have the same columns."""

    def column(arrays: list[Any]) -> Any:
        if all(isinstance(each, np.ndarray) for each in arrays):
            return np.concatenate(arrays)
        return pd.concat([pd.Series(each, copy=False) for each in arrays], ignore_index=True).values

    return {name: column([part[name] for part in parts]) for name in parts[0]}


class Children:
    """For each parent, the items that name it."""

    def __init__(self, parent: Array, parents: int) -> None:
        items = np.flatnonzero(parent >= 0)
        named = parent[items]
        self.count = np.bincount(named, minlength=parents)
        self._only: Array | None = None
        """Each parent's child or -1, if none has several."""
        if np.count_nonzero(self.count) == len(items):
            self._only = np.full(parents, -1, np.int32)
            self._only[named] = items
        else:
            self._items = items[np.argsort(named, kind="stable")]
            self._start = np.cumsum(self.count) - self.count

    def of(self, parents: Array) -> tuple[Array, Array]:
        """Pairs of (position in `parents`, child)."""
        if self._only is not None:
            child = self._only[parents]
            rows = np.flatnonzero(child >= 0)
            return rows, child[rows].astype(np.int64)
        counts = self.count[parents]
        return np.repeat(np.arange(len(parents)), counts), self._items[ranges(self._start[parents], counts)]
