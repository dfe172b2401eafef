# SPDX-License-Identifier: MIT
"""The words and tables of a study's report."""

from timecapsule.analysis.formats.study import describe_settings, spell
from timecapsule.analysis.report import brief, setup
from timecapsule.analysis.report.document import Block, Bullets, Code, Section, Table
from timecapsule.analysis.report.sections import by_node
from timecapsule.analysis.study import bootstrap
from timecapsule.analysis.study.model import AT, CONFIDENCE, TOLERANCE, Cell, Effect, Study
from timecapsule.analysis.study.repeats import Estimate
from timecapsule.analysis.study.shifts import shift_table
from timecapsule.analysis.units import counted, format_ns, format_share

_MOST_SAID = 3
_MOST_UNFOLDED = 8
_MOST_SEGMENTS = 9


def _verdict(effect: Effect) -> str:
    words = f"{effect.verdict} than" if effect.shifts.moved else "not clearly different from"
    return f"{describe_settings({effect.setting: effect.after})} is {words} {spell(effect.before)}."


def answer(study: Study) -> str:
    """The settings that move most, each at its largest move."""
    cells = [cell for cell in study.grid if cell.runs]
    medians = sorted({format_ns(ns): ns for ns in (cell.estimate("p50").value for cell in cells)}.values())
    span = " to ".join(map(format_ns, dict.fromkeys((medians[0], medians[-1]))))
    kinds = " or ".join(dict.fromkeys(str(cell.runs[0].main) for cell in cells))
    sentences = [
        f"Over {counted(len(study.measured), 'run')} of {counted(len(cells), 'cell')}, "
        f"the median ({kinds}) was {span}."
    ]
    largest: dict[str, Effect] = {}
    for effect in sorted(
        (one for one in study.moves if one.shifts.moved), key=lambda one: -abs(one.shifts.moved[0].change_ns)
    ):
        largest.setdefault(effect.setting, effect)
    for effect in list(largest.values())[:_MOST_SAID]:
        sentences.append(f"{_verdict(effect)} {effect.shifts.largest()}")
    judged = dict.fromkeys(one.setting for one in study.moves if one.shifts.all)
    if idle := [key for key in judged if key not in largest]:
        sentences.append(f"No move by {' or '.join(idle)} stands out from the variation between runs.")
    if unknown := [key for key, values in study.vary.items() if key not in judged and len(values) > 1]:
        sentences.append(f"There are too few runs or journeys to judge {' or '.join(unknown)}.")
    return " ".join(sentences)


def _figure(estimate: Estimate) -> list[str]:
    return [format_ns(estimate.value), "" if estimate.margin is None else f"±{format_ns(estimate.margin)}"]


def _figures(cell: Cell, layer: str | None = None) -> list[str]:
    return [text for at in AT for text in (_figure(cell.estimate(at, layer)) if cell.runs else ["-", ""])]


def _cells(study: Study) -> Section:
    mixed = len({run.main for run in study.measured.values()}) > 1
    head = [*study.vary, *["of"] * mixed, "runs", "p50", "", "p99", ""]
    table = Table(head, [], range(len(head) - 5, len(head)))
    for cell in study.grid:
        kind = [str(cell.runs[0].main) if cell.runs else ""] * mixed
        table.rows.append([*map(spell, cell.settings.values()), *kind, str(len(cell.runs)), *_figures(cell)])
    note = f"Each figure is the mean over a cell's runs, with its {CONFIDENCE:.0%} interval."
    if any(len(cell.runs) == 1 for cell in study.grid):
        note += " One run gives no interval, as it cannot show how runs vary."
    return Section("Latency by setting", [table, note])


def _layers(study: Study) -> Section:
    table = Table(["", "layer", "near p50", "", "near p99", ""], [], range(2, 6))
    for cell in (cell for cell in study.grid if cell.runs):
        labels = [describe_settings({key: value}) for key, value in cell.settings.items()]
        if len(labels) > len(study.layers):
            labels = [cell.label]
        labels += [""] * len(study.layers)
        table.rows += [[name, x, *_figures(cell, x)] for name, x in zip(labels, study.layers, strict=False)]
    return Section("Latency by layer", [table], detail=len(study.grid) > _MOST_UNFOLDED)


def _effects(study: Study) -> list[Section]:
    blocks: list[Block] = []
    mains = {run.main for run in study.measured.values()}
    for effect in (one for one in study.moves if one.shifts.all):
        shifts = effect.shifts
        segments = shifts.moved_segments
        whole = [s for s in shifts.totals if s.direction in mains or (s in shifts.moved and not segments)]
        more = len(segments) - _MOST_SEGMENTS
        notes = shifts.unpaired + [f"The JSON report has {more} more that moved."] * (more > 0)
        blocks += [_verdict(effect), shift_table(whole + segments[:_MOST_SEGMENTS])]
        blocks += [Bullets(notes)] if notes else []
    method = (
        "Each value is set against the first, with the other settings held equal. The interval is for the "
        f"change, at {bootstrap.CONFIDENCE:.0%} confidence. A change counts when all of its interval is "
        f"beyond {format_share(TOLERANCE)} of the whole journey's time. More repeats settle what is unclear."
    )
    folded = len(study.moves) > _MOST_UNFOLDED
    return [Section("What each setting moves", [*blocks, method], folded)] if blocks else []


def opening(study: Study) -> list[Section]:
    first = Section(f"Time Capsule study: {study.title}", [answer(study)])
    first.blocks += [f"Selected: {study.selection}."] * bool(study.selection)
    for lead, lines in (("What is missing:", study.missing), ("Read with care:", study.warnings)):
        first.blocks += [Bullets(by_node(study.setup.nodes, lines), lead)] if lines else []
    return [first, _cells(study)]


def closing(study: Study) -> list[Section]:
    parts = [*_effects(study), _layers(study), setup.section(study.setup)]
    if commands := study.setup.commands:
        first = f"# That makes all runs. What follows is run {next(iter(study.measured))}."
        parts.append(Section("To reproduce", [Code([commands[0], first, *commands[1:]])], detail=True))
    return parts


def everything(study: Study) -> list[Section]:
    return opening(study) + closing(study)


def briefly(study: Study) -> str:
    cells = [cell for cell in study.grid if cell.runs]
    rows = [
        "p50 {} {}, p99 {} {}: ".format(*_figures(cell)).replace(" ,", ",").replace(" :", ":")
        + ", ".join(map(spell, cell.settings.values()))
        for cell in cells
    ]
    rows = rows if len(rows) <= 5 else [*rows[:4], f"and {len(rows) - 4} more cells"]
    head = [f"By {', '.join(study.vary)}, with {CONFIDENCE:.0%} intervals:"] * bool(study.vary)
    title = f"Time Capsule study: {study.title}"
    return brief.screen(
        title,
        answer(study),
        by_node(study.setup.nodes, study.missing + study.warnings),
        head + rows,
        study.setup,
    )
