# SPDX-License-Identifier: MIT
"""What the commands that read a run share: opening it with progress shown, and printing the result."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Literal, TypeVar

from rich.console import Console
from rich.progress import track

from timecapsule.analysis.report import document
from timecapsule.analysis.trace import Trace, load
from timecapsule.analysis.window import Window

Form = Literal["terminal", "json", "text", "markdown"]
Item = TypeVar("Item")
_WORTH_A_BAR = 3


def open_trace(sources: list[Path], method: str = "auto") -> Trace:
    console = Console(stderr=True)

    def with_bar(windows: Iterator[Window], count: int) -> Iterable[Window]:
        quiet = count < _WORTH_A_BAR or not console.is_terminal
        return track(windows, "Following journeys", count, console=console, transient=True, disable=quiet)

    with console.status("Checking the captures") if console.is_terminal else nullcontext():
        trace = load(sources, method)
    trace.show_progress = with_bar
    return trace


def with_progress(runs: Sequence[Item]) -> Iterable[Item]:
    console = Console(stderr=True)
    return track(runs, "Reading the runs", console=console, transient=True, disable=not console.is_terminal)


def printed_form(as_json: bool, text: bool, markdown: bool = False) -> Form:
    return "json" if as_json else "text" if text else "markdown" if markdown else "terminal"


def show(form: Form, facts: object, parts: list[document.Section]) -> None:
    if form == "json":
        print(json.dumps(facts, indent=2))
    elif form == "terminal":
        document.print_terminal(parts)
    else:
        print(document.mail_text(parts) if form == "text" else document.markdown(parts), end="")
