# SPDX-License-Identifier: MIT
"""Durations and names, as people type and read them."""

import re
from decimal import Decimal

from timecapsule.errors import UserError

_NS = {"ns": 1, "us": 10**3, "µs": 10**3, "μs": 10**3, "ms": 10**6, "s": 10**9, "min": 60 * 10**9}
_NS |= {"m": _NS["min"], "h": 60 * _NS["min"]}


def parse_duration(text: str, option: str = "duration") -> int:
    """Nanoseconds. The unit is required, since no default would suit both 80us and 30s."""
    match = re.fullmatch(r"\s*(\d{1,12}\.?\d*|\.\d+)\s*(\w+)?\s*", text.lower())
    if match and not Decimal(match[1]) and not match[2]:
        return 0
    if not match or match[2] not in _NS:
        raise UserError(
            f"{option}: {text!r} is not a duration; write a number and a unit, as in 80us or 1.5s"
        )
    return min(int(Decimal(match[1]) * _NS[match[2]]), 2**62)


def unit_for(ns: float) -> tuple[str, int]:
    """The unit in which `ns` has one to three digits before the point, and its size."""
    return next(((u, _NS[u]) for u in ("s", "ms", "µs") if abs(ns) >= 0.9995 * _NS[u]), ("ns", 1))


def format_ns(ns: float, signed: bool = False) -> str:
    """Three significant digits and a unit."""
    unit, size = unit_for(ns)
    value = ns / size
    decimals = 0 if unit == "ns" or abs(value) >= 99.95 else 1 if abs(value) >= 9.995 else 2
    return f"{value:{'+' if signed else ''}.{decimals}f} {unit}"


def format_seconds(seconds: float) -> str:
    """Roughly, for how long something takes."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def format_share(fraction: float) -> str:
    percent = 100 * fraction
    if 0 < percent < 0.1:
        return "<0.1%"
    return (
        f"{percent:.1f}%" if 0 < percent < 9.95 else f"{min(percent, 99 if percent < 100 else percent):.0f}%"
    )


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


def printable(text: str) -> str:
    """Spell out control characters: a task may name itself with a terminal's escape codes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
