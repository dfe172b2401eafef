# SPDX-License-Identifier: MIT
"""The array idioms take short cuts for some inputs, and must give the plain answer on all of them."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from timecapsule.analysis.arrays import Children, find, find_rising, is_sorted_by, largest, sort_by, split_by
from timecapsule.analysis.summary.distribution import Distribution

NUMBERS = st.sampled_from([3, 300, 70_000, 1 << 40]).flatmap(
    lambda most: st.lists(st.integers(-most, most), max_size=40)
)
untimed = settings(deadline=None, database=None)


def array(numbers):
    return np.array(numbers, np.int64)


@untimed
@given(NUMBERS, NUMBERS)
def test_find(table, others):
    expected = [table.index(each) if each in table else -1 for each in table + others]
    assert find(array(table), array(table + others)).tolist() == expected


@untimed
@given(NUMBERS, st.integers(0, 10), NUMBERS)
def test_find_rising(earlier, gapless, others):
    table = sorted({*earlier, *(max(earlier, default=0) + step for step in range(gapless))})
    values = table + others + [each + 1 for each in table]
    expected = [table.index(each) if each in table else -1 for each in values]
    assert find_rising(array(table), array(values)).tolist() == expected


@untimed
@given(NUMBERS, st.integers(0, 45))
def test_largest(values, count):
    ranked = sorted(range(len(values)), key=lambda at: -values[at])
    assert largest(array(values), count).tolist() == sorted(ranked[:count])


@untimed
@given(NUMBERS, NUMBERS)
def test_sort_by(key, then):
    key, then = array(key[: len(then)]), array(then[: len(key)])
    order = np.lexsort((then, key))
    assert sort_by(key, then).tolist() == order.tolist()
    assert is_sorted_by(key[order], then[order])
    assert is_sorted_by(key, then) == (order == np.arange(len(order))).all()


@untimed
@given(NUMBERS)
def test_split_by(labels):
    expected = [[at for at, each in enumerate(labels) if each == label] for label in dict.fromkeys(labels)]
    assert [part.tolist() for part in split_by(array(labels))] == expected


@untimed
@given(st.lists(st.integers(-1, 9), max_size=8), st.lists(st.integers(0, 9)))
def test_children(parent, asked):
    expected = [(at, item) for at, one in enumerate(asked) for item, its in enumerate(parent) if its == one]
    assert list(zip(*Children(array(parent), 10).of(array(asked)), strict=True)) == expected


@untimed
@given(NUMBERS.filter(len), NUMBERS)
def test_a_distribution_holds_every_value(first, second):
    distribution, ordered = Distribution(), sorted(first + second)
    distribution.add(array(first))
    distribution.add(array(second))
    assert distribution.quantiles(np.arange(1, len(ordered) + 1) / len(ordered)).tolist() == ordered
