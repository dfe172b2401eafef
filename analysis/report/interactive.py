# SPDX-License-Identifier: MIT
"""The page in which a reader zooms into the plot over time, and clicks a spike to see its waterfall.

It holds the summary's sample, whose size is bounded and which has every spike, as packed columns. The script
draws only the slowest in each column of the plot, so that a zoom costs the same in any run.
"""

import base64
import zlib
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from plotly.offline import get_plotlyjs

from timecapsule.analysis.arrays import largest
from timecapsule.analysis.report import files, plots, sections
from timecapsule.analysis.report.model import Report
from timecapsule.analysis.requests.parts import PARTS, SERVER
from timecapsule.analysis.requests.table import STEPS
from timecapsule.analysis.summary.detail import main_stack, wait_notes
from timecapsule.analysis.summary.direction import REQUEST, ROUND_TRIP, Direction
from timecapsule.analysis.summary.request import JOURNEYS_OF

NAME = "interactive.html"
EXPLAINED = 1000
"""In each direction, so many of the slowest get their evidence, and the slowest of as many stretches."""
_SHOWN_BITS = np.uint32(0xFFFFFF00)
"""Of a duration as a float: five digits, where three are shown. The others would only fill the page."""


def _packed(values: ArrayLike, exact: bool = False) -> dict[str, Any]:
    array = np.ascontiguousarray(values, "<f8" if exact else "<f4")
    data = array if exact else array.view("<u4") & _SHOWN_BITS
    return {"exact": exact, "deflated": base64.b64encode(zlib.compress(data.tobytes(), 1)).decode()}


def _spikes(direction: Direction) -> NDArray[np.bool_]:
    sample = direction.sample
    chosen, start = np.zeros(len(sample), bool), sample["start_ns"].to_numpy()
    chosen[largest(sample["total_ns"].to_numpy(), EXPLAINED)] = True
    stretch = ((start - start.min()) / (np.ptp(start) + 1) * EXPLAINED).astype(int)
    chosen[sample["total_ns"].groupby(stretch).idxmax().to_numpy()] = True
    return chosen


def _steps(direction: Direction) -> tuple[list[dict[str, Any]], NDArray[np.float64]]:
    """The rows of its waterfalls, and a column of durations for each: segments, or else parts."""
    if direction.segments:
        return [{"name": x.name, "layer": x.layer} for x in direction.segments], direction.durations
    parts = [part for part in PARTS if f"{part}_part" in direction.sample]
    durations = direction.sample[[f"{part}_part" for part in parts]].to_numpy(float)
    steps = [
        {"name": part, "layer": SERVER if part == SERVER else "part", "through": JOURNEYS_OF[part]}
        for part in parts
    ]
    return steps, np.where(durations == 0, np.nan, durations)


def _evidence(direction: Direction, rows: NDArray[np.intp]) -> dict[int, dict[int, list[str]]]:
    """By journey and step: the stack, and then the notes."""
    steps, durations = _steps(direction)
    numbers = direction.sample["journey"].to_numpy()[rows].tolist()
    found: dict[int, dict[int, list[str]]] = {number: {} for number in numbers}
    column, row_of = (
        {step["name"]: at for at, step in enumerate(steps)},
        dict(zip(numbers, rows, strict=True)),
    )
    waits, pieces = direction.waits, defaultdict(list)
    for wait in waits[waits["journey"].isin(numbers)].to_dict("records") if len(waits) else ():
        pieces[wait["journey"], column.get(wait["segment"] if direction.segments else SERVER)].append(wait)
    for (number, at), own in pieces.items():
        if at is not None and (ns := durations[row_of[number], at]) > 0 and (notes := wait_notes(own, ns)):
            found[number][at] = [" < ".join(main_stack(own, ns)), *notes]
    return found


def _remarks(sample: pd.DataFrame) -> dict[int, str]:
    """On whole journeys and requests."""
    remarks = {}
    if "held_back" in sample:
        held = sample[sample["held_back"].notna()]
        remarks = {n: f"TCP held it back: {why}." for n, why in held[["journey", "held_back"]].to_numpy()}
    if "answered" in sample:
        for row in sample[(sample["node"] != "") | ~sample["answered"]].to_dict("records"):
            lead = "A packet that it waited for" if row["answered"] else "It was never answered, and"
            place = f"{row['node']} {row['point']}" + f" ({row['reason']})" * bool(row["reason"])
            remarks[row["journey"]] = f"{lead} got no further than {place}."
    return remarks


def _direction(direction: Direction, explained: NDArray[np.bool_], plotted: bool) -> dict[str, Any]:
    order = np.argsort(direction.sample["start_ns"].to_numpy(), kind="stable")
    sample, (steps, durations) = direction.sample.iloc[order], _steps(direction)
    return {
        "name": direction.name,
        "kind": {REQUEST: "Request", ROUND_TRIP: "Round trip"}.get(direction.name, "Journey"),
        "plotted": plotted,
        "count": direction.total.count,
        "steps": steps,
        "runs": [segment.counts_a_run for segment in direction.segments],
        "columns": {name: _packed(sample[name], exact=True) for name in ("journey", "start_ns", "total_ns")}
        | {step: _packed(sample[name], exact=True) for step in STEPS if (name := f"{step}_journey") in sample}
        | {"durations": _packed(durations[order].T), "ahead": _packed(direction.ahead[order].T)},
        "layers": [[x, _packed(sample[x])] for x in plots.COLOURS if direction.layer_sums.get(x)],
        "evidence": _evidence(direction, np.flatnonzero(explained)),
        "remarks": _remarks(direction.sample),
    }


def render(report: Report) -> dict[str, bytes]:
    shown = sections.shown_directions(report)
    shown.sort(key=lambda direction: direction is not report.summary.main)
    # A request's journeys may be in directions that get no plot, such as a handshake's.
    directions = shown + [each for each in report.summary.directions if all(each is not x for x in shown)]
    spikes = [_spikes(direction) for direction in directions]
    needed = [
        number
        for direction, chosen in zip(directions, spikes, strict=True)
        for step in STEPS
        if (name := f"{step}_journey") in direction.sample
        for number in direction.sample[name][chosen].tolist()
    ]
    data = []
    for at, (direction, chosen) in enumerate(zip(directions, spikes, strict=True)):
        if direction.segments:
            chosen = (chosen & (at < len(shown))) | direction.sample["journey"].isin(needed).to_numpy()
        data.append(_direction(direction, chosen, plotted=at < len(shown)))
    page = files.render_page(
        "interactive.html.j2", [], opening=sections.opening(report), directions=data, library=get_plotlyjs()
    )
    return {NAME: page.encode()}
