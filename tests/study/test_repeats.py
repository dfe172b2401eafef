# SPDX-License-Identifier: MIT
"""Intervals over repeats, against scipy's and against how often they hold the truth."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from timecapsule.analysis.study import repeats
from timecapsule.analysis.summary.distribution import Distribution

FIGURES = st.lists(st.integers(0, 10**10), min_size=2, max_size=8, unique=True)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(FIGURES, FIGURES)
def test_two_cells_are_welchs_and_one_run_borrows_the_others_variance(before, after):
    for runs, equal in ((after, False), (after[:1], True)):
        value, margin = repeats.change([(before, runs)], 0.99)
        spread = [np.mean(runs), np.std(runs, ddof=1) if runs[1:] else 0, len(runs)]
        test = stats.ttest_ind_from_stats(
            *spread, np.mean(before) + value - margin, np.std(before, ddof=1), len(before), equal
        )
        assert test.pvalue == pytest.approx(0.01, rel=1e-4)


def test_what_cannot_be_known():
    assert repeats.change([([1], [4]), ([2], [3])], 0.99) == (2, None)
    assert repeats.mean([[5, 5]], 0.95) == (5, 0)


@pytest.mark.parametrize("counts", [(3, 3, 3, 3), (2, 5, 1, 3)])
def test_the_interval_holds_the_true_change_as_often_as_it_says(counts):
    """Another setting moves both sides by far more than the change, and must not widen the interval."""
    chance, held, margins = np.random.default_rng(0), 0, []
    for _ in range(1000):
        a, b, c, d = (
            chance.normal(at, 1, n).tolist() for at, n in zip((0, 7, 500, 507), counts, strict=True)
        )
        value, margin = repeats.change([(a, b), (c, d)], 0.95)
        held += abs(value - 7) <= margin
        margins.append(margin)
    assert 930 <= held <= 985 and np.median(margins) < 2.5


@settings(max_examples=40, derandomize=True, deadline=None)
@given(FIGURES, FIGURES)
def test_distributions_pool_exactly(one, other):
    made = [Distribution() for _ in range(3)]
    for distribution, values in zip(made, (one, other, one + other), strict=True):
        distribution.add(np.array(values))
    made[0].include(made[1])
    assert made[0].as_json() == made[2].as_json()
