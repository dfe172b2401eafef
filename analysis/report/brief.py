# SPDX-License-Identifier: MIT
"""One screen of plain text, for the top of an e-mail."""

import itertools
import re

from timecapsule.analysis.report import sections
from timecapsule.analysis.report.document import MAIL_WIDTH, in_ascii, wrapped
from timecapsule.analysis.report.model import Report
from timecapsule.analysis.report.setup import Setup
from timecapsule.analysis.units import format_ns

LINES = 24


def _fit(text: str, most: int, indent: str = "  ") -> list[str]:
    return wrapped(in_ascii(text), MAIL_WIDTH, "", indent, max_lines=most, placeholder=" [...]")


def _set_up(setup: Setup) -> list[str]:
    def distinct(key: str, pattern: str = "(.+)") -> str:
        found = (text for facts in setup.nodes.values() for text in re.findall(pattern, facts.get(key, "")))
        return ", ".join(dict.fromkeys(found))

    versions = {"Linux": distinct("kernel"), "Xen": distinct("Xen", r"xen_version\s*: (\S+)")}
    versions |= {"QEMU": distinct("QEMU", r"(?m)^\d\S*"), "libvirt": distinct("libvirt")}
    before = itertools.takewhile(lambda line: not line.startswith(("# The", "# Last")), setup.commands)
    prepared = (line.lstrip("# ") for line in before if line.startswith("#"))
    items = [
        ("Workload", re.sub(r" --full-(rtt|log \S+)", "", setup.workload), 2),
        ("Versions", "; ".join(f"{name} {text}" for name, text in versions.items() if text), 2),
        ("CPU", distinct("CPU"), 1),
        ("Path", setup.route(), 3),
        ("Prepared", "; ".join(prepared).replace(":;", ":"), 1),
    ]
    return [line for lead, text, most in items if text for line in _fit(f"{lead}: {text}", most)]


def screen(title: str, answer: str, caveats: list[str], figures: list[str], setup: Setup) -> str:
    """Each of the figures gets a line, and the answer what is left."""
    head = _fit(f"{title:.46} ({setup.date})", 1) + _fit(f"Caveats: {' '.join(caveats)}" * bool(caveats), 2)
    rest = ["", *(line for figure in figures for line in _fit(figure, 1)), *_set_up(setup)]
    return "\n".join([*head, "", *_fit(answer, LINES - len(head) - len(rest) - 1, ""), *rest]) + "\n"


def briefly(report: Report) -> str:
    figures = [f"Selected: {report.selection}"] * bool(report.selection)
    main = None if report.always_on else report.summary.main
    for at, stack in {at: main.layers(at) for at in ("p50", "p99")}.items() if main else ():
        layers = sorted(stack.items(), key=lambda item: -item[1])
        figures.append(f"Near {at}: " + ", ".join(f"{x} {format_ns(ns)}" for x, ns in layers[:3] if ns))
    title = f"Time Capsule report: {report.title}"
    caveats = sections.by_node(report.nodes, report.missing + report.warnings)
    return screen(title, sections.answer(report), caveats, figures, report.setup)
