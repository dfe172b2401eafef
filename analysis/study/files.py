# SPDX-License-Identifier: MIT
"""The files of a study's report."""

from functools import partial

import pandas as pd

from timecapsule.analysis.export.tables import no_formula
from timecapsule.analysis.report.files import render_page, with_plots
from timecapsule.analysis.report.plots import Plot
from timecapsule.analysis.report.plots import render as draw
from timecapsule.analysis.study import plots, sections
from timecapsule.analysis.study.model import CONFIDENCE, Study

TABLES = ("cells", "runs", "segments", "effects")


def _csv(frame: pd.DataFrame) -> bytes:
    safe = frame.astype(object).map(lambda cell: no_formula(cell) if isinstance(cell, str) else cell)
    return safe.rename(columns=no_formula).to_csv(index=False, lineterminator="\n").encode()


def _plots(study: Study) -> list[Plot]:
    interval = f"{CONFIDENCE:.0%} interval"
    caption = (
        f"Each cell's layers. Below a bar, each dot is one run, and the line is the {interval} of their mean."
    )
    caption += f" These are the first {plots.MOST_CELLS} cells." * (len(study.grid) > plots.MOST_CELLS)
    drawn = [draw("cells", caption, partial(plots.cells, study))]
    if keys := [key for key, values in study.vary.items() if len(values) > 1][: plots.MOST_SETTINGS]:
        caption = f"Each layer against each setting, with its {interval}"
        caption += ", averaged over the other settings." if len(keys) > 1 else "."
        drawn.append(draw("settings", caption, partial(plots.against_settings, study, keys)))
    return drawn


def render(study: Study) -> dict[str, bytes]:
    opening, closing, drawn = sections.opening(study), sections.closing(study), _plots(study)
    page = render_page("page.html.j2", drawn, opening=opening, closing=closing)
    tables = {f"{name}.csv": _csv(getattr(study, name)) for name in TABLES}
    return with_plots("report", page, opening + closing, study.as_json(), drawn) | tables
