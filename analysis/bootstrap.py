# SPDX-License-Identifier: MIT
"""Confidence intervals for a percentile of latencies that come in order.

Neighbouring packets are alike, so resampling single packets would give intervals far too narrow. The series
is cut into a few long blocks, and whole blocks are resampled. Anything slower than a block, such as a
machine that is warmer on another day, is not in the interval.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

CONFIDENCE = 0.99
BLOCKS = 12
_ROUNDS = 4000
_LEVELS = np.unique(np.concatenate([np.linspace(0, 1, 201), 1 - np.geomspace(0.1, 1e-5, 150)]))


def resampled(values: NDArray[Any], fractions: list[float], seed: int) -> NDArray[np.float64]:
    """Those quantiles, a column each, of many series made of this one's blocks."""
    levels = np.unique(np.quantile(values, _LEVELS, method="inverted_cdf"))
    at_most = np.array(
        [np.searchsorted(np.sort(b), levels, "right") for b in np.array_split(values, BLOCKS)], float
    )
    below = np.random.default_rng(seed).multinomial(BLOCKS, [1 / BLOCKS] * BLOCKS, _ROUNDS) @ at_most
    return np.column_stack([levels[(below < fraction * below[:, -1:]).sum(axis=1)] for fraction in fractions])


def difference(before: NDArray[Any], after: NDArray[Any], fractions: list[float]) -> NDArray[np.float64]:
    """The low and high end, a row for each fraction, of the quantile after less the one before."""
    # So few blocks understate the spread. This is Hesterberg's expanded percentile interval.
    tail = special.ndtr(np.sqrt(BLOCKS / (BLOCKS - 1)) * special.stdtrit(BLOCKS - 1, (1 - CONFIDENCE) / 2))
    moved = resampled(after, fractions, seed=1) - resampled(before, fractions, seed=2)
    return np.quantile(moved, [tail, 1 - tail], axis=0).T
