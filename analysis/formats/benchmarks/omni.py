# SPDX-License-Identifier: MIT
"""The three forms in which netperf's omni tests print chosen values: keys (-k), CSV (-o) and columns (-O)."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

# Our name, then the selector and its heading. -O writes a heading's words one below another.
_SELECTORS = {
    "throughput": ("THROUGHPUT", "Throughput"),
    "unit": ("THROUGHPUT_UNITS", "Throughput Units"),
    "rate": ("TRANSACTION_RATE", "Transaction Rate Tran/s"),
    "elapsed_s": ("ELAPSED_TIME", "Elapsed Time (sec)"),
    "iterations": ("CONFIDENCE_ITERATION", "Confidence Iterations Run"),
    "local_cpu_percent": ("LOCAL_CPU_UTIL", "Local CPU Util %"),
    "remote_cpu_percent": ("REMOTE_CPU_UTIL", "Remote CPU Util %"),
    "rt_latency": ("RT_LATENCY", "Round Trip Latency usec/tran"),
    "mean": ("MEAN_LATENCY", "Mean Latency Microseconds"),
    "sd": ("STDDEV_LATENCY", "Stddev Latency Microseconds"),
    "min": ("MIN_LATENCY", "Minimum Latency Microseconds"),
    "max": ("MAX_LATENCY", "Maximum Latency Microseconds"),
    "p50": ("P50_LATENCY", "50th Percentile Latency Microseconds"),
    "p90": ("P90_LATENCY", "90th Percentile Latency Microseconds"),
    "p99": ("P99_LATENCY", "99th Percentile Latency Microseconds"),
}
NAMES = {theirs: ours for ours, names in _SELECTORS.items() for theirs in names}
_HEADINGS = [heading.split() for _, heading in _SELECTORS.values()]
_FIRST_WORDS = {words[0] for words in _HEADINGS}
_HEADING_LINES = 4
_VALUE = re.compile(r"-?\d+(\.\d+)?")


@dataclass
class Row:
    """One test's values."""

    lines: list[int]  # the numbers of the lines that they stand on
    cells: dict[str, str]  # by selector or heading


def _has_a_value(cells: Sequence[str]) -> bool:
    return any(_VALUE.fullmatch(cell) for cell in cells)


def _keys(lines: Sequence[str]) -> Iterator[Row]:
    row = Row([], {})
    for at, line in enumerate(lines):
        key, equals, value = line.strip().partition("=")
        if equals and key in NAMES:
            if key in row.cells:
                yield row
                row = Row([], {})
            row.lines.append(at)
            row.cells[key] = "".join(value.split()[:1])
    if row.cells:
        yield row


def _csv(lines: Sequence[str]) -> Iterator[Row]:
    heads: list[str] = []
    for at, line in enumerate(lines):
        cells = [cell.strip() for cell in next(csv.reader([line[: csv.field_size_limit()]]))]
        if not NAMES.keys().isdisjoint(cells):
            heads = cells
        elif len(cells) == len(heads) and _has_a_value(cells):
            yield Row([at], dict(zip(heads, cells, strict=True)))


def _headings_by_words(above: Sequence[str], row: Sequence[str]) -> list[str] | None:
    """Pasting loses indents and runs of spaces. Headings that we all know can still be put together."""
    left = [line.split() for line in above] + [[]] * _HEADING_LINES
    headings: list[str] = []
    while left[0]:
        fitting = (words for words in _HEADINGS if all(left[n][:1] == [w] for n, w in enumerate(words)))
        # Only the cell tells "Throughput" from "Throughput Units".
        is_text = not _has_a_value(row[len(headings) :][:1])
        if not (words := next((words for words in fitting if ("Units" in words) == is_text), None)):
            return None
        left = [rest[1:] if n < len(words) else rest for n, rest in enumerate(left)]
        headings.append(" ".join(words))
    return None if any(left) else headings


def _headings_by_place(above: Sequence[str], row: str) -> list[str] | None:
    """As netperf prints it, every column is flush left."""
    starts, cells = ([word.start() for word in re.finditer(r"\S+", line)] for line in (above[0], row))
    if starts != cells[: len(starts)]:
        return None
    spans = zip(starts, [*starts[1:], None], strict=True)
    return [" ".join(" ".join(line[start:end] for line in above).split()) for start, end in spans]


def _columns(lines: Sequence[str]) -> Iterator[Row]:
    above: list[str] = []
    had_a_row = False
    for at, line in enumerate(lines):
        words = line.split()
        if _has_a_value(words):
            if not above:
                continue
            had_a_row = True
            headings = _headings_by_words(above, words) or _headings_by_place(above, line)
            if headings and len(words) >= len(headings) and _has_a_value(words[: len(headings)]):
                yield Row([at], dict(zip(headings, words, strict=False)))
        elif above and not had_a_row and len(above) < _HEADING_LINES:
            above.append(line)
        elif _FIRST_WORDS.intersection(words) and "," not in line:
            above, had_a_row = [line], False


def rows(lines: Sequence[str]) -> list[Row]:
    found: dict[int, Row] = {}
    for row in (*_keys(lines), *_columns(lines), *_csv(lines)):
        if not NAMES.keys().isdisjoint(row.cells):
            found.setdefault(row.lines[0], row)
    return list(found.values())
