# SPDX-License-Identifier: MIT
"""Intervals over repeated runs.

The packets of one run share its luck: where its threads landed, what else the machine did. So the unit is the
run. Each gives one figure, and the interval is Student's over those, with Welch's degrees of freedom, since
a slow setting often varies more than a fast one.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy import special

Repeats = Sequence[float]
"""One figure from each run of a cell."""


class Estimate(NamedTuple):
    value: float
    margin: float | None
    """Half the interval. None where no cell was run twice."""


def _combine(terms: list[tuple[float, Repeats]], confidence: float) -> Estimate:
    """A weighted sum of cells' means."""
    value = sum(weight * statistics.fmean(runs) for weight, runs in terms)
    known = [
        (weight**2 / len(runs), _variance(runs), len(runs) - 1) for weight, runs in terms if len(runs) > 1
    ]
    if not known:
        return Estimate(value, None)
    # A cell with one run is taken to vary as the others do.
    alone = sum(weight**2 for weight, runs in terms if len(runs) == 1) / sum(free for *_, free in known)
    parts = [((share + alone * free) * variance, free) for share, variance, free in known]
    if not (total := sum(part for part, _ in parts)):
        return Estimate(value, 0.0)
    freedom = 1 / sum((part / total) ** 2 / free for part, free in parts)
    return Estimate(value, float(special.stdtrit(freedom, (1 + confidence) / 2)) * math.sqrt(total))


def _variance(runs: Repeats) -> float:
    centre = statistics.fmean(runs)
    return sum((figure - centre) ** 2 for figure in runs) / (len(runs) - 1)


def mean(cells: Sequence[Repeats], confidence: float) -> Estimate:
    """Each cell counts alike, however many of its runs finished."""
    return _combine([(1 / len(cells), runs) for runs in cells], confidence)


def change(pairs: Sequence[tuple[Repeats, Repeats]], confidence: float) -> Estimate:
    """The mean, over pairs of cells, of the second less the first."""
    terms = [(sign / len(pairs), runs) for pair in pairs for sign, runs in zip((-1, 1), pair, strict=True)]
    return _combine(terms, confidence)
