# SPDX-License-Identifier: MIT
"""Tell what kind of file this is, and describe it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from timecapsule.analysis.formats import capture, xentrace
from timecapsule.analysis.formats.benchmarks import read_benchmark
from timecapsule.analysis.formats.flows import Flows
from timecapsule.analysis.formats.nodes import Node
from timecapsule.analysis.units import printable
from timecapsule.errors import UserError

_MOST_ITEMS = 20


def describe(path: Path) -> dict[str, Any]:
    if path.is_dir():
        raise UserError(f"{path}: is a folder; give one file, or use `timecapsule report` on a run")
    head = b""
    # A pipe can be read only once, and only text comes that way.
    if path.is_file():
        with path.open("rb") as file:
            head = file.read(len(capture.MAGIC))
    if head == capture.MAGIC or path.suffix == ".tcap":
        return _describe_capture(capture.read_capture(path))
    if xentrace.looks_like(head):
        return xentrace.summarize(xentrace.read(path))
    return read_benchmark(path).as_json()


def _describe_capture(read: capture.Capture) -> dict[str, Any]:
    node = Node(read.header["node"], [read])
    return {
        "tool": "timecapsule",
        **{key: value for key, value in read.header.items() if key != "points"},
        "duration_s": round(node.last_tick / node.tsc_hz, 6),
        "records": read.records,
        "lost_records": node.lost_records,
        "finished": read.finished,
        "unreadable_bytes": read.unreadable_bytes,
        "hits": {p["name"]: node.hits.get(p["name"]) for p in node.points if p.get("state") == "on"},
        "missing_points": node.missing_points,
        "counters": node.counters,
        "network": node.network,
        "flows": Flows([node]).frame["label"].tolist(),
        "warnings": node.warnings(),
    }


def outline(facts: dict[str, Any], indent: str = "") -> Iterator[str]:
    """The same facts for reading, without those that are absent."""
    for key, value in facts.items():
        name = printable(f"{indent}{key}:")
        if isinstance(value, dict):
            if lines := list(outline(value, indent + "  ")):
                yield from (name, *lines)
        elif isinstance(value, list) and any(isinstance(item, dict) or " " in str(item) for item in value):
            yield name
            yield from (f"{indent}  - {_inline(item)}" for item in value[:_MOST_ITEMS])
            if len(value) > _MOST_ITEMS:
                yield f"{indent}  ... and {len(value) - _MOST_ITEMS:,} more, in --json"
        elif text := _inline(value):
            yield f"{name} {text}"


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{printable(key)}={text}" for key, item in value.items() if (text := _inline(item)))
    if isinstance(value, list):
        return ", ".join(map(_inline, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else printable(str(value))
