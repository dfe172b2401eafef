# SPDX-License-Identifier: MIT
"""Confidence intervals for a percentile of latencies that come in order.

Neighbouring packets are alike, so resampling single packets would give intervals far too narrow. The series
is cut into a few long blocks, and whole blocks are resampled. Anything slower than a block, such as a
machine that is warmer on another day, is not in the interval.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

CONFIDENCE = 0.99
BLOCKS = 12
_ROUNDS = 2000
_LEVELS = np.unique(np.concatenate([np.linspace(0, 1, 201), 1 - np.geomspace(0.1, 1e-5, 150)]))


@cache
def _draws(seed: int) -> NDArray[np.int64]:
    """For each round, how often each block is taken."""
    return np.random.default_rng(seed).multinomial(BLOCKS, [1 / BLOCKS] * BLOCKS, _ROUNDS)


def resampled(values: NDArray[Any], fractions: list[float], seed: int) -> NDArray[np.float64]:
    """Those quantiles, a column each, of many series made of this one's blocks."""
    levels = np.unique(np.sort(values)[np.maximum(np.ceil(_LEVELS * len(values)).astype(int) - 1, 0)])
    blocks, draws = np.array_split(values, BLOCKS), _draws(seed)
    at_most = np.column_stack([np.searchsorted(np.sort(block), levels, "right") for block in blocks])
    ranks = np.outer(draws @ at_most[-1], fractions)
    low, high = np.zeros(ranks.shape, int), np.full(ranks.shape, len(levels) - 1)
    while (low < high).any():
        middle = (low + high) // 2
        reached = np.einsum("rb,rfb->rf", draws, at_most.take(middle, axis=0)) >= ranks
        low, high = np.where(reached, low, middle + 1), np.where(reached, middle, high)
    return levels[low]


def difference(before: NDArray[Any], after: NDArray[Any], fractions: list[float]) -> NDArray[np.float64]:
    """The low and high end, a row for each fraction, of the quantile after less the one before."""
    # So few blocks understate the spread. This is Hesterberg's expanded percentile interval.
    tail = special.ndtr(np.sqrt(BLOCKS / (BLOCKS - 1)) * special.stdtrit(BLOCKS - 1, (1 - CONFIDENCE) / 2))
    moved = resampled(after, fractions, seed=1) - resampled(before, fractions, seed=2)
    return np.quantile(moved, [tail, 1 - tail], axis=0).T
