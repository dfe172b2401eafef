# SPDX-License-Identifier: MIT
"""Picks the journeys or requests that `show` prints: those that are numbered, or else the slowest."""

from collections.abc import Sequence

from timecapsule.analysis.report.document import Bullets, Section
from timecapsule.analysis.report.requests import request_section
from timecapsule.analysis.report.sections import journey_section
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.summary.detail import Journey, keep_slowest, slowest
from timecapsule.analysis.summary.request import Request, keep_slowest_requests, slowest_requests
from timecapsule.analysis.summary.selection import Selection
from timecapsule.analysis.trace import Trace
from timecapsule.analysis.units import format_ns
from timecapsule.errors import UserError

Shown = tuple[Sequence[Journey | Request], list[Section]]
_NOTABLE = 0.1
"""A segment with this share of a request's time is named beside it."""


def _check(trace: Trace, selection: Selection, what: str, wanted: list[int], found: list[int]) -> None:
    if absent := set(wanted) - set(found):
        where = trace.folder or ", ".join(trace.nodes)
        raise UserError(f"{where}: has no {what} {min(absent)} in the selection; take one from its report")
    if not found:
        raise selection.nothing_found(trace, what)


def _journeys(
    trace: Trace, selection: Selection, numbers: list[int], count: int, names: Names
) -> list[Journey]:
    found: list[Journey] = []
    for window in trace.windows():
        keep = selection.mask(trace, window.journeys)
        if numbers:
            keep &= window.journeys["journey"].isin(numbers).to_numpy()
        found = keep_slowest(found + slowest(trace, window, keep.nonzero()[0], count, names), count)
    return found


def journeys(trace: Trace, selection: Selection, numbers: list[int], count: int, names: Names) -> Shown:
    found = _journeys(trace, selection, numbers, len(numbers) or count, names)
    _check(trace, selection, "journey", numbers, [one.journey for one in found])
    return found, [journey_section(one) for one in found]


def requests(trace: Trace, selection: Selection, numbers: list[int], count: int, names: Names) -> Shown:
    found: list[Request] = []
    count = len(numbers) or count
    for window in trace.windows():
        keep = selection.request_mask(trace, window)
        if numbers:
            keep &= window.request_table.rows["request"].isin(numbers).to_numpy()
        found = keep_slowest_requests(found + slowest_requests(trace, window, keep, count, names), count)
    _check(trace, selection, "request", numbers, [one.request for one in found])

    # A request's journeys may have ended in earlier windows than it did.
    needed = [number for one in found for part in one.parts for number in part.journeys]
    known = {one.journey: one for one in _journeys(trace, Selection(), needed, len(needed), names)}
    sections = [request_section(one) for one in found]
    for one, section in zip(found, sections, strict=True):
        stamps = [
            (number, stamp)
            for part in one.parts
            for number in part.journeys
            for stamp in known[number].stamps
        ]
        long = [
            f"Journey {number}: {format_ns(stamp.duration_ns)} before {stamp.node} {stamp.point}"
            + (f": {'; '.join(stamp.notes)}." if stamp.notes else ".")
            + (f" In the kernel: {' < '.join(stamp.stack)}." if stamp.stack else "")
            for number, stamp in stamps
            if stamp.duration_ns >= _NOTABLE * one.total_ns > 0
        ]
        section.blocks += [Bullets(long)] if long else []
    return found, sections
