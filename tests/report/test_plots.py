# SPDX-License-Identifier: MIT
"""The plots show the data, keep users' text as text, and come out the same for every user."""

import io
import itertools
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

import timecapsule
from timecapsule.analysis.findings.patterns import Change
from timecapsule.analysis.formats.synthetic import write_run
from timecapsule.analysis.report import model, plots
from timecapsule.analysis.summary.distribution import Distribution
from timecapsule.analysis.summary.selection import Selection

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SVG = "{http://www.w3.org/2000/svg}"
LONG = "compute-0017.rack-17.eu-west.production.example.internal"


def directions_of(run):
    return model.build(timecapsule.load(run), Selection()).summary.directions


@pytest.fixture(scope="module")
def there(spiky):
    return directions_of(spiky)[0]


def drawn(draw, *arguments):
    return plots.render("plot", "", partial(draw, *arguments))


def figure_of(draw, *arguments):
    """The figure as it was laid out for the PNG."""
    figures = []
    plots.render("plot", "", lambda: figures.append(draw(*arguments)) or figures[0])
    with matplotlib.rc_context({"text.parse_math": False}):
        figures[0].draw_without_rendering()
    return figures[0]


def texts(plot):
    return [element.text for element in ElementTree.fromstring(plot.svg).iter(f"{SVG}text")]


def painted(plot, colour):
    """Which of the PNG's pixels below the legend have that colour."""
    return np.isclose(imread(io.BytesIO(plot.png))[40:, :, :3], to_rgb(colour), atol=0.002).all(axis=2)


def each_kind(direction, name):
    """The three kinds of plot, with the name wherever a user's text can go."""
    named = replace(direction, name=name)
    curves = [plots.Curve(name, direction.total)] * 3
    return [
        (plots.over_time, [named, named], []),
        (plots.breakdown, [named, named]),
        (plots.cdfs, name, {name: curves, "second": curves, "third": curves}),
    ]


def test_both_forms_show_each_layer_at_its_size(there):
    plot = drawn(plots.breakdown, [there])
    sums = {
        layer: sum(there.layers(stack)[layer] for stack in ("mean", "p50", "p99", "p99.9"))
        for layer in ("guest", "hypervisor", "backend", "host", "wire")
    }
    areas = {layer: painted(plot, plots.COLOURS[layer]).sum() for layer in sums}
    for layer, ns in sums.items():
        assert areas[layer] / sum(areas.values()) == pytest.approx(ns / sum(sums.values()), abs=0.01)
        assert f"fill: {plots.COLOURS[layer]}" in plot.svg.decode()
    assert {there.name, "near p99", "wire (with both NICs)"} <= set(texts(plot))


def test_single_stalls_show_among_many_journeys_in_a_small_file(tmp_path):
    stalled = [0, 7_777, 12_345, 19_999]
    extra = {("host-b", "vcpu.run"): lambda trip: np.isin(trip, stalled) * 5e6}
    plot = drawn(plots.over_time, directions_of(write_run(tmp_path, 40_000, extra_ns=extra))[:1], [])
    heights = painted(plot, plots.COLOURS["hypervisor"]).sum(axis=0)
    columns = np.flatnonzero(heights > 150)
    assert (columns - columns[0]) / (columns[-1] - columns[0]) == pytest.approx(
        np.array(stalled) / stalled[-1], abs=0.002
    )
    assert any("off the scale, up to 5.0" in text for text in texts(plot))
    assert len(plot.svg) < 100_000


def test_a_pause_in_the_traffic_stays_empty(there):
    paused = replace(there, sample=there.sample.drop(range(400, 600)).reset_index(drop=True))
    columns = np.flatnonzero(
        painted(drawn(plots.over_time, [paused], []), plots.COLOURS["guest"]).any(axis=0)
    )
    assert np.diff(columns).max() / np.ptp(columns) == pytest.approx(0.2, abs=0.01)


def test_a_change_is_marked_in_its_own_direction(there):
    moment = int(there.sample["start_ns"].median())
    change = Change(direction="back", time_ns=moment, before_ns=1, after_ns=2, layer="host")
    figure = figure_of(plots.over_time, [there, replace(there, name="back")], [change])
    marks = [[line.get_xdata()[0] for line in axes.lines if line.is_dashed()] for axes in figure.axes]
    assert marks == [[], [moment / 1e9]]


def tick_labels(axes):
    low, high = axes.get_xlim()
    return [label for label in axes.get_xticklabels() if low <= label.get_position()[0] <= high]


def overlapping(artists):
    boxes = [artist.get_window_extent() for artist in artists]
    return any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))


def test_times_are_told_apart_an_hour_into_a_recording(there):
    late = there.sample[:3].assign(start_ns=3600 * 10**9 + np.array([1100, 2000, 4200]))
    labels = tick_labels(figure_of(plots.over_time, [replace(there, sample=late)], []).axes[0])
    assert len(labels) > 2 and not overlapping(labels)
    for label in labels:
        assert float(label.get_text()) == pytest.approx(label.get_position()[0], abs=1e-9)


@pytest.mark.parametrize(
    "extremes", [(0, 0), (4000, 4000), (900, 2200), (1000, 25_000), (1000, 250_000), (1, 10**11)]
)
def test_durations_have_ticks_that_can_be_read(extremes):
    distribution = Distribution()
    distribution.add(np.array(extremes))
    labels = tick_labels(figure_of(plots.cdfs, "", {"panel": [plots.Curve("curve", distribution)]}).axes[0])
    assert len({label.get_text() for label in labels}) == len(labels) > 1
    assert not overlapping(labels)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        (r"_a $\bad{$ \$ <b>&amp; ]]> -->", r"_a $\bad{$ \$ <b>&amp; ]]> -->"),
        ("主机 µ नोड \x1b[2J\0\n\ufffe", r"主机 µ नोड \x1b[2J\x00\n\ufffe"),
    ],
    ids=["markup", "scripts and controls"],
)
def test_names_stay_text(there, name, shown, caplog):
    assert [texts(drawn(*kind)).count(shown) for kind in each_kind(there, name)] == [2, 2, 11]
    assert not caplog.records


@pytest.mark.parametrize("name", [f"{LONG} → {LONG}", "W" * 5000], ids=["long", "endless"])
def test_long_names_stay_inside_and_cover_nothing(there, name):
    for kind in each_kind(there, name):
        figure = figure_of(*kind)
        parts = [*figure.texts, *figure.legends]
        for axes in figure.axes:
            titles = [text for text in axes.get_children() if isinstance(text, matplotlib.text.Text)]
            parts += [axes, *(text for text in titles if text.get_text() and text not in axes.texts)]
            parts += filter(None, [axes.get_legend()])
        assert not overlapping(parts)
        assert all(figure.bbox.count_contains(part.get_window_extent().corners()) == 4 for part in parts)


def test_a_wrapped_name_is_whole(there):
    assert {f"{LONG} →", LONG} <= set(
        texts(drawn(plots.over_time, [replace(there, name=f"{LONG} → {LONG}")], []))
    )


def test_the_callers_settings_are_neither_used_nor_changed(there):
    plain = drawn(plots.breakdown, [there])
    with matplotlib.rc_context({"font.size": 30, "text.usetex": True, "savefig.bbox": "tight"}):
        before = matplotlib.rcParams.copy()
        assert drawn(plots.breakdown, [there]) == plain
        assert dict.items(matplotlib.rcParams) == dict.items(before)


def run_command(*words, **environment):
    """Returns the modules that it imported, and whatever else it wrote to standard error."""
    code = (
        "import atexit, sys; atexit.register(lambda: print('\\n', *sys.modules));"
        "from timecapsule.cli.main import main; main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, words)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=True,
    )
    return done.stdout.splitlines()[-1].split(), done.stderr


def test_every_user_gets_the_same_files(steady, tmp_path):
    (tmp_path / "matplotlibrc").write_text("figure.facecolor: black\nsvg.image_inline: False\nretired: 1\n")
    run_command("report", steady, "-o", tmp_path / "plain")
    modules, errors = run_command(
        *("report", steady, "-o", tmp_path / "other"),
        MATPLOTLIBRC=str(tmp_path),
        MPLBACKEND="module://matplotlib_inline.backend_inline",
        SOURCE_DATE_EPOCH="0",
    )
    assert errors.startswith("The page is") and errors.count("\n") == 1
    assert "matplotlib" in modules and "matplotlib.pyplot" not in modules
    for path in (tmp_path / "plain").iterdir():
        assert path.read_bytes() == (tmp_path / "other" / path.name).read_bytes(), path.name
    # Each SVG is an image of its own, so their ids cannot clash.
    assert "<svg" not in (tmp_path / "plain/report.html").read_text()


@pytest.mark.parametrize("words", ["--help", "report RUN --json", "compare RUN RUN", "show RUN --slowest 1"])
def test_a_command_that_draws_nothing_does_not_import_matplotlib(steady, words):
    modules, _ = run_command(*(steady if word == "RUN" else word for word in words.split()))
    assert "typer" in modules and "matplotlib" not in modules
