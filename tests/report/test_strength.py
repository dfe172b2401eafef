# SPDX-License-Identifier: MIT
"""The thresholds of steps 6 and 7 in docs/findings.md, from either side."""

import pytest

from timecapsule.analysis.findings.strength import Strength


@pytest.mark.parametrize(
    ("times_usual", "share", "spikes", "journeys", "shown"),
    [
        (1, 0.15, 3, 3, True),
        (0.9, 0.9, 3, 3, False),
        (9, 0.14, 3, 3, False),
        (10, 0.05, 3, 3, True),
        (10, 0.9, 2, 19, False),
        (10, 0.9, 1, 20, True),
        (20, 0.3, 1, 1, True),
        (19, 0.9, 1, 1, False),
        (99, 0.29, 1, 1, False),
    ],
)
def test_what_is_shown(times_usual, share, spikes, journeys, shown):
    assert Strength(times_usual, share, spikes, journeys, False).worth_showing("vcpu-wait") == shown


def test_only_a_standing_queue_may_cost_less_than_the_usual_time():
    short = Strength(0.5, 1, 1, 100, throughout=True)
    assert (short.worth_showing("queueing"), short.worth_showing("wire")) == (True, False)


@pytest.mark.parametrize("weak", [(4.9, 0.3, 3), (5, 0.29, 3), (5, 0.3, 2)])
def test_a_segment_alone_must_show_a_pattern(weak):
    assert Strength(5, 0.3, 3, 3, False).bears_out("wire", None)
    assert not Strength(*weak, 3, False).bears_out("wire", None)
    assert Strength(*weak, 3, False).bears_out("slow-reader", "a task")


@pytest.mark.parametrize(
    ("times_usual", "share", "spikes", "culprit", "shown"),
    [
        (0.5, 0.3, 20, "a task", True),
        (0.4, 0.9, 99, "a task", False),
        (0.9, 0.29, 99, "a task", False),
        (0.9, 0.9, 19, "a task", False),
        (0.9, 0.9, 99, None, False),
    ],
)
def test_short_waits_count_if_they_are_often_behind_one_task(times_usual, share, spikes, culprit, shown):
    assert Strength(times_usual, share, spikes, spikes, False).worth_showing("vcpu-wait", culprit) == shown
