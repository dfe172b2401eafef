# SPDX-License-Identifier: MIT
"""The interactive page of a generated run of a million journeys, beside that of ten thousand, in Chromium."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from bench.analysis import JOURNEYS, TIMECAPSULE, generate

# Each is timed until the browser has drawn a frame after it.
_TIMED = """async (step) => {
  const [first, last] = view.whole, began = performance.now();
  await (step === "zoom" ? zoom([first + (last - first) * Math.random() / 2, last]) : chooseSlowest());
  await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  return performance.now() - began;
}"""


def _page(folder: Path, journeys: int) -> dict[str, float]:
    from playwright.sync_api import sync_playwright

    generate(str(run := folder / str(journeys)), str(journeys))
    subprocess.run(
        [sys.executable, *TIMECAPSULE, "report", run, "--interactive"], capture_output=True, check=True
    )
    path = run / "report/interactive.html"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        began = time.perf_counter()
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-ready]")
        figures = {"mib": path.stat().st_size / 2**20, "open_ms": 1e3 * (time.perf_counter() - began)}
        for step in ("zoom", "click"):
            figures[f"{step}_ms"] = statistics.median(page.evaluate(_TIMED, step) for _ in range(9))
    return {name: round(value, 1) for name, value in figures.items()}


def measure() -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="timecapsule-bench-") as folder:
        short, long = (_page(Path(folder), journeys) for journeys in (JOURNEYS // 100, JOURNEYS))
    return {"short": short, "long": long, "long_to_short": {k: round(long[k] / short[k], 1) for k in long}}
