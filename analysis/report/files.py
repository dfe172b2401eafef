# SPDX-License-Identifier: MIT
"""A report's files: the page, the summaries, the plots, and the archive of them all."""

import base64
import itertools
import json
import operator
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from timecapsule.analysis.output import replacing
from timecapsule.analysis.report import document, flames, plots, sections
from timecapsule.analysis.report.model import Report
from timecapsule.analysis.report.requests import request_section
from timecapsule.analysis.summary.direction import Direction
from timecapsule.analysis.units import format_ns


def render(report: Report) -> dict[str, bytes]:
    """Each file's name and content."""
    everything, drawn = sections.everything(report), _plots(report)
    page = render_page(
        "report.html.j2",
        drawn,
        report=report,
        opening=sections.opening(report),
        tables=sections.tables(report),
        slowest=[
            request_section(one) for one in report.summary.requests.slowest if report.summary.by_requests
        ],
        closing=sections.closing(report),
        paths=[_path(direction) for direction in sections.shown_directions(report) if direction.path],
    )
    return with_plots("report", page, everything, report.as_json(), drawn)


def with_plots(
    stem: str, page: str, parts: list[document.Section], facts: dict[str, Any], drawn: list[plots.Plot]
) -> dict[str, bytes]:
    texts = {
        "html": page,
        "md": document.markdown(parts),
        "txt": document.mail_text(parts),
        "json": json.dumps(facts, indent=2) + "\n",
    }
    files = {f"{stem}.{suffix}": text.encode() for suffix, text in texts.items()}
    for plot in drawn:
        files |= {f"{plot.name}.png": plot.png, f"{plot.name}.svg": plot.svg}
    return files


def render_page(template: str, drawn: list[plots.Plot], **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "ns": format_ns,
        "kind": lambda block: type(block).__name__,
        "base64": lambda data: base64.b64encode(data).decode(),
    }
    environment.tests["contains"] = operator.contains
    return environment.get_template(template).render(plots=drawn, colours=plots.COLOURS, **values)


def save(files: dict[str, bytes], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        with replacing(folder / name) as temporary:
            temporary.write_bytes(content)
    # An earlier report may have had more directions, stacks, TCP or settings.
    stems = ("cdf-[1-9]", "flames", "tcp", "settings")
    for old in (path for stem in stems for path in folder.glob(f"{stem}.[ps][nv]g")):
        if "report.html" in files and old.name not in files:
            old.unlink()


def _plots(report: Report) -> list[plots.Plot]:
    directions = sections.shown_directions(report)
    if not directions:
        return []
    drawn = [
        plots.render(
            "latency",
            "Latency over time, stacked by layer. A dashed line is a moment when the median changed.",
            partial(plots.over_time, directions, report.changes),
        ),
        plots.render(
            "breakdown",
            "The layers of all journeys, and of those near each percentile.",
            partial(plots.breakdown, directions),
        ),
    ]
    if stacks := flames.paths(report.findings[: sections.MOST_FINDINGS]):
        caption = (
            "The excess time of each finding, by thread and kernel stack, with callers above. Orange ran, "
            "blue slept, and yellow ran while the thread waited for the CPU."
        )
        drawn.append(plots.render("flames", caption, partial(flames.flames, stacks)))
    for number, direction in enumerate((d for d in directions if d.segments), 1):
        panels = plots.segment_curves(direction, sections.common_segments(direction))
        caption = f"The CDF of each segment of {direction.name}, with the tail stretched."
        drawn.append(plots.render(f"cdf-{number}", caption, partial(plots.cdfs, direction.name, panels)))
    if states := report.summary.connections.states:
        caption = "TCP's state over time, as the senders of the busiest flows saw it."
        drawn.append(plots.render("tcp", caption, partial(plots.tcp_over_time, states)))
    return drawn


def _path(direction: Direction) -> dict[str, Any]:
    """The commonest path as stops, gathered by node, with the time of the segment that leads to each."""
    first = direction.path[0]
    stops: list[dict[str, Any]] = [{"node": first.start_node, "point": first.start, "layer": None}]
    for segment in direction.path:
        p50, p99 = direction.segments[segment].quantiles([0.5, 0.99]).tolist()
        stops.append(
            {"node": segment.end_node, "point": segment.end, "layer": segment.layer, "p50": p50, "p99": p99}
        )
    return {
        "name": direction.name,
        "layers": {segment.layer for segment in direction.path},
        "longest": max(stop["p99"] for stop in stops[1:]),
        "nodes": [(node, list(group)) for node, group in itertools.groupby(stops, lambda stop: stop["node"])],
    }
