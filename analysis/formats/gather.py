# SPDX-License-Identifier: MIT
"""From the folders and files that were given to the nodes of one run.

A folder may hold other things too: a Mac's `._` files, half a download, last week's capture. Those are passed
over, each with a note. A file that was named is never passed over, unless it is a copy of another.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from timecapsule.analysis.formats.capture import Capture, NotACapture, read_capture
from timecapsule.analysis.formats.nodes import Node
from timecapsule.analysis.formats.study import RUNS, is_study
from timecapsule.errors import UserError

MAX_NODES = 64


@dataclass
class Gathered:
    nodes: list[Node] = field(default_factory=list)
    """Hosts first, each with a name of its own."""
    passed_over: dict[Path, str] = field(default_factory=dict)
    """Files, each with the reason."""


def gather(given: Sequence[Path]) -> Gathered:
    named = {path for path in given if not path.is_dir()}
    paths = [each for path in given for each in ([path] if path in named else _captures_in(path))]
    found = Gathered()
    captures = _read(list(dict.fromkeys(paths)), named, found.passed_over)
    recordings = _recordings(captures, found.passed_over)
    found.nodes = _with_names(_one_run(recordings, named, found.passed_over))
    if found.nodes[1:] and (lone := next((node for node in found.nodes if node.slow_ns), None)):
        raise UserError(
            f"{lone.captures[0].path}: was always on, and so holds other packets than any other node's "
            "capture: give it alone"
        )
    return found


def _captures_in(folder: Path) -> list[Path]:
    paths = sorted([*folder.glob("captures/*.tcap"), *folder.glob("*.tcap")])
    if is_study(folder):
        raise UserError(f"{folder}: is a study; give one of its runs, such as {folder / RUNS / '001'}")
    if not paths:
        raise UserError(f"{folder}: no captures (*.tcap) here or in captures/: give a run, or capture files")
    return paths


def _read(paths: list[Path], named: set[Path], passed_over: dict[Path, str]) -> list[Capture]:
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        readings = [pool.submit(read_capture, path) for path in paths]
    captures = []
    for reading in readings:
        try:
            captures.append(reading.result())
        except NotACapture as stray:
            passed_over[stray.path] = stray.cause
            if stray.path in named or len(passed_over) == len(paths):
                raise
    return captures


def _recordings(captures: list[Capture], passed_over: dict[Path, str]) -> list[Node]:
    """A node for each recording, from the best copy of each of its parts."""
    copies: dict[tuple[str, str], dict[int, list[Capture]]] = defaultdict(lambda: defaultdict(list))
    for capture in captures:
        header = capture.header
        copies[header["node"], header.get("recording", "")][header.get("part", 0)].append(capture)
    if len(copies) > MAX_NODES:
        raise UserError(f"{len(copies)} nodes were given, and at most {MAX_NODES} fit one run: give fewer")

    def best(same: list[Capture]) -> Capture:
        chosen = max(same, key=lambda capture: (capture.completeness, -len(capture.path.name)))
        for other in (each for each in same if each is not chosen):
            shorter = "shorter " * (other.completeness < chosen.completeness)
            passed_over[other.path] = f"a {shorter}copy of {chosen.header['node']}'s capture"
        return chosen

    return [Node(name, [best(same) for same in parts.values()]) for (name, _), parts in copies.items()]


def _together(one: Node, other: Node) -> bool:
    """Whether two recordings may be of one run. Time alone cannot deny it, as a node's date may be wrong."""
    overlap = max(one.start_realtime_ns, other.start_realtime_ns) <= min(
        one.end_realtime_ns, other.end_realtime_ns
    )
    return overlap or bool(np.isin(one.flows, other.flows).any())


def _one_run(recordings: list[Node], named: set[Path], passed_over: dict[Path, str]) -> list[Node]:
    """Where the recordings are of several runs, those of the largest. One with no packets fits any run."""
    runs: list[list[Node]] = []
    for node in recordings:
        linked = [run for run in runs if any(_together(node, other) for other in run)]
        runs = [run for run in runs if run not in linked] + [
            [*(each for run in linked for each in run), node]
        ]
    runs = sorted((run for run in runs if any(len(node.flows) for node in run)), key=len, reverse=True)
    if len(runs) < 2:
        return recordings
    others = [node for run in runs[1:] for node in run]
    files = [capture.path for node in others for capture in node.captures]
    if len(runs[0]) == len(runs[1]) or not named.isdisjoint(files):
        raise UserError(
            f"{runs[0][0].captures[0].path} and {files[0]} are of different runs, as they share no time "
            "and no flow: give the captures of one run"
        )
    passed_over.update(dict.fromkeys(files, "of another run, as it shares no time and no flow with the rest"))
    return [node for node in recordings if node not in others]


def _with_names(recordings: list[Node]) -> list[Node]:
    """Two machines may have the same name, but one machine is in a run only once."""
    nodes: dict[str, Node] = {}
    for node in recordings:
        name = node.header["node"]
        for other in nodes.values():
            if (other.header["node"], other.header.get("boot_id")) == (name, node.header.get("boot_id")):
                raise UserError(
                    f"{other.captures[0].path} and {node.captures[0].path} are separate recordings of "
                    f"{name}: give one of them at a time"
                )
        copy = 1
        while node.name in nodes:
            copy += 1
            node.name = f"{name}-{copy}"
        nodes[node.name] = node
    return sorted(nodes.values(), key=lambda node: (node.role != "host", node.name))
