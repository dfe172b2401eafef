# SPDX-License-Identifier: MIT
"""Sections of prose and tables, and their forms for a terminal, a mailing list and Markdown."""

import io
import re
import sys
import textwrap
from dataclasses import dataclass, field
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

MAIL_WIDTH = 72
_ASCII = str.maketrans({"→": "->", "µ": "u", "±": "+-", "█": "#", "─": "-"})
_RULE_BELOW_HEAD = box.Box("    \n    \n ── \n    \n    \n    \n    \n    \n")


@dataclass
class Table:
    head: list[str]
    rows: list[list[str]]
    numeric: range = range(0)
    optional: tuple[int, ...] = ()
    """Columns to leave out, in this order, where the table is too wide."""


@dataclass
class Bullets:
    items: list[str]
    lead: str = ""


@dataclass
class Code:
    lines: list[str]


Block = str | Table | Bullets | Code


@dataclass
class Section:
    title: str
    blocks: list[Block] = field(default_factory=list)
    detail: bool = False
    """Left out of the terminal, and folded in Markdown and HTML."""


def print_terminal(sections: list[Section]) -> None:
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 120)
    shown = [section for section in sections if not section.detail]
    if console.is_terminal and console.encoding.startswith("utf"):
        _print(console, shown, {})
    else:
        print(_plain(shown, console.width, {} if console.encoding.startswith("utf") else _ASCII), end="")


def mail_text(sections: list[Section]) -> str:
    return _plain(sections, MAIL_WIDTH, _ASCII)


def in_ascii(text: str) -> str:
    """Our own signs, not the letters of a user's names."""
    return text.translate(_ASCII)


def wrapped(text: str, width: int, first: str, rest: str, **options: Any) -> list[str]:
    """A number stays on the line of its unit."""
    text = re.sub(r"(?<=\d) (?=[nµum]?s\b)", "\0", text)
    lines = textwrap.wrap(
        text, width, initial_indent=first, subsequent_indent=rest, break_on_hyphens=False, **options
    )
    return [line.replace("\0", " ") for line in lines]


def _plain(sections: list[Section], width: int, spelling: dict[int, str]) -> str:
    out = io.StringIO()
    _print(Console(file=out, width=width, color_system=None, force_terminal=False), sections, spelling)
    return (
        "\n".join(line.rstrip() for line in out.getvalue().translate(spelling).splitlines()).strip("\n")
        + "\n"
    )


def _print(console: Console, sections: list[Section], spelling: dict[int, str]) -> None:
    def say(text: str, first: str = "", rest: str = "", style: str = "") -> None:
        lines = wrapped(text.translate(spelling), min(console.width, 100), first, rest)
        console.print(Text("\n".join(lines), style))

    for section in sections:
        if section.title:
            say(section.title, style="bold")
            if not console.is_terminal:
                say("=" * min(len(section.title.translate(spelling)), console.width, 100))
        for block in section.blocks:
            if isinstance(block, str):
                say(block)
            elif isinstance(block, Table):
                console.print(_rich_table(block, console.width, spelling))
            elif isinstance(block, Bullets):
                if block.lead:
                    say(block.lead)
                for item in block.items:
                    say(item, "  - ", "    ")
            else:
                for line in block.lines:
                    say(line, "  ", "      ")
            console.print()


def _rich_table(table: Table, width: int, spelling: dict[int, str]) -> RichTable:
    cells = [[cell.translate(spelling) for cell in row] for row in (table.head, *table.rows)]
    widths = {at: max(len(row[at]) for row in cells) for at in range(len(table.head))}
    for at in table.optional:
        if sum(widths.values()) + 2 * (len(widths) - 1) > width:
            del widths[at]
    rich = RichTable(box=_RULE_BELOW_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    for at in widths:
        number = at in table.numeric
        fixed = number or widths[at] <= 12
        rich.add_column(
            Text(cells[0][at]), justify="right" if number else "left", no_wrap=fixed, overflow="fold"
        )
    for row in cells[1:]:
        rich.add_row(*(Text(row[at]) for at in widths))
    return rich


def markdown(sections: list[Section]) -> str:
    parts = []
    for section in sections:
        body = "\n\n".join(_markdown_block(block) for block in section.blocks)
        if section.detail:
            title = section.title.replace("&", "&amp;").replace("<", "&lt;")
            parts.append(f"<details><summary>{title}</summary>\n\n{body}\n\n</details>")
        else:
            parts.append(f"{'###' if parts else '##'} {_escape(section.title)}\n\n{body}")
    return "\n\n".join(parts) + "\n"


def _markdown_block(block: Block) -> str:
    if isinstance(block, str):
        return _escape(block)
    if isinstance(block, Bullets):
        return f"{_escape(block.lead)}\n\n".lstrip() + "\n".join(f"- {_escape(item)}" for item in block.items)
    if isinstance(block, Code):
        text = "\n".join(block.lines)
        fence = "`" * max(3, *(len(run) + 1 for run in ["", *re.findall(r"`+", text)]))
        return f"{fence}\n{text}\n{fence}"
    rule = ["--:" if at in block.numeric else "---" for at in range(len(block.head))]
    rows = [[_escape(cell).replace("\n", "<br>") for cell in row] for row in (block.head, *block.rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (rows[0], rule, *rows[1:]))


def _escape(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|~&$#!]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text)
