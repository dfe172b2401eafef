# SPDX-License-Identifier: MIT
"""A study's report, and compare over its repeats, on generated runs whose truth is known."""

import csv
import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import timecapsule
from tests.support.browser import opened
from timecapsule.analysis.formats.manifest import write_manifest
from timecapsule.analysis.formats.study import StudyFile, write_study
from timecapsule.analysis.formats.synthetic import write_run

DELAYED = "host-a: qdisc.enqueue → nic.transmit"
ODD = "=zq<script>alert(1)</script>"
VARY = {"delay_us": [0, 200], "note": ["64", ODD]}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """One setting delays host-a's NIC, and the other does nothing. Each run also has luck of its own."""
    folder, chance = tmp_path_factory.mktemp("study"), np.random.default_rng(0)
    cells = [{"delay_us": delay, "note": note} for delay in VARY["delay_us"] for note in VARY["note"]]
    runs = [{"name": f"{n + 1:03}", "cell": n % 4, "repeat": n // 4 + 1} for n in range(12)]
    write_study(folder, StudyFile.model_validate({"vary": VARY, "cells": cells, "runs": runs}))
    for number, run in enumerate(runs):
        values, luck = {key: str(value) for key, value in cells[run["cell"]].items()}, chance.uniform(0, 3e4)
        delays = {("host-a", "nic.transmit"): 1e3 * int(values["delay_us"]), ("guest-b", "socket.read"): luck}
        extra = {site: lambda trip, ns=ns: np.full(len(trip), ns) for site, ns in delays.items()}
        write_run(place := folder / "runs" / run["name"], 240, number, 10**6, extra)
        prepare = [{"node": "host-a", "command": ["sh", "-c", "set -e\ntc qdisc $delay_us"], "undo": ["tc"]}]
        experiment = {"values": values, "prepare": prepare, "workload": {"size": 64 + number % 2}}
        write_manifest(place, {"status": "complete", "command": "timecapsule run", "experiment": experiment})
    return folder


@pytest.fixture
def copy(study, tmp_path):
    return shutil.copytree(study, tmp_path / "study")


def test_cells_agree_with_their_runs_and_the_delay_is_in_its_segment(cli, study):
    facts = cli("report", study, "--json").json
    cell = facts["cells"][2]
    assert (cell["settings"], cell["runs"], cell["of"]) == ({"delay_us": 200, "note": "64"}, 3, "round trip")
    trips = [timecapsule.load(study / folder).round_trips["total_ns"] for folder in cell["folders"]]
    medians = [np.quantile(each, 0.5, method="inverted_cdf") for each in trips]
    assert cell["p50_ns"] == round(np.mean(medians))
    margin = 4.3027 * np.std(medians, ddof=1) / np.sqrt(3)
    assert cell["high_ns"]["p50"] - cell["p50_ns"] == pytest.approx(margin, rel=1e-3)
    assert cell["low_ns"]["p99"] < cell["p99_ns"] < cell["high_ns"]["p99"]
    assert sum(one["ns"] for one in cell["layers"]["p50"].values()) == pytest.approx(cell["p50_ns"], rel=0.01)
    delay, note = facts["effects"]
    assert (delay["verdict"], note["verdict"], note["moved"]) == ("slower", "same", [])
    assert {shift["segment"] for shift in delay["moved"]} == {DELAYED}
    assert all(shift["change_ns"] == pytest.approx(200e3, rel=0.005) for shift in delay["moved"])
    assert facts["setup"]["commands"][2:] == [
        *("# First, on host-a:", "#     set -e", "#     tc qdisc $delay_us"),
        "# Last, on host-a: tc",
    ]


def test_one_command_writes_the_table_and_the_plots_and_values_stay_text(cli, copy, tmp_path):
    assert DELAYED in cli("report", copy, "--bundle").out
    report = copy / "report"
    assert {"cells.png", "settings.svg", "effects.csv", "segments.csv"} <= {p.name for p in report.iterdir()}
    assert max(map(len, (report / "report.txt").read_text("ascii").splitlines())) <= 72
    cells = list(csv.DictReader((report / "cells.csv").read_text().splitlines()))
    assert (len(cells), cells[1]["note"]) == (4, f"'{ODD}")
    with opened(report / "report.html") as page:
        assert ODD in page.inner_text("table") and page.evaluate("document.scripts.length") == 0
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 2
    zipfile.ZipFile(copy / "timecapsule-bundle.zip").extractall(tmp_path)
    again = timecapsule.load_study(tmp_path / "timecapsule-bundle")
    assert again.as_json() == json.loads((report / "report.json").read_text())
    assert again.cells["p50_host_ns"].tolist() == [int(cell["p50_host_ns"]) for cell in cells]
    assert again.runs.groupby("delay_us")["count"].sum().tolist() == [720, 720]
    assert (again.segments["segment"] == DELAYED).sum() == 12


def test_a_brief_is_one_screen_and_an_anonymous_one_has_no_value(cli, study):
    lines = cli("report", study, "--brief").out.splitlines()
    assert (
        len(lines) <= 24
        and max(map(len, lines)) <= 72
        and "delay_us=200 is slower than 0." in " ".join(lines)
    )
    said = cli("report", study, "--anonymize", "--json").out
    assert "zq" not in said and "host-a" not in said and '"note": "64"' in said


def test_runs_that_are_not_whole_are_left_out_and_said_first(cli, copy):
    write_manifest(copy / "runs/001", {"status": "failed", "errors": ["guest-a: it died"]})
    write_manifest(copy / "runs/005", {"status": "interrupted"})
    (copy / "runs/002/manifest.json").write_text("{")
    for name in ("009", "012"):
        shutil.rmtree(copy / "runs" / name)
    assert cli("report", copy).status == 0
    facts = json.loads((copy / "report/report.json").read_text())
    assert [cell["runs"] for cell in facts["cells"]] == [0, 2, 3, 2] and facts["cells"][0]["p50_ns"] is None
    assert facts["missing"][0] == "Run 001 is left out, as it failed (guest-a: it died)."
    assert len(facts["missing"]) == 4 and facts["missing"][3].startswith("2 runs are left out, from 009 on")
    assert facts["effects"][0]["verdict"] == "slower"


def test_one_repeat_gives_no_interval_and_no_verdict(cli, copy):
    saved = json.loads((copy / "study.json").read_text())
    (copy / "study.json").write_text(json.dumps(saved | {"runs": saved["runs"][:4]}))
    assert "too few runs or journeys to judge delay_us or note" in " ".join(cli("report", copy).out.split())
    facts = json.loads((copy / "report/report.json").read_text())
    assert (facts["cells"][0]["low_ns"]["p50"], facts["effects"][0]["verdict"]) == (None, "unknown")
    assert cli("compare", copy, copy).refused("run twice", "--before KEY=VALUE")


def test_compare_over_repeats_holds_the_other_settings_equal(cli, study, tmp_path):
    done = cli(
        "compare", study, "--before", "delay_us=0", "--after", "delay_us = 200", "--json", "-o", tmp_path
    )
    assert (done.status, done.json["caveat"], done.json["before"]["runs"]) == (3, None, 6)
    assert {shift["segment"] for shift in done.json["moved"]} == {DELAYED}
    assert [(row["setting"], row["after"]) for row in done.json["environment"]] == [
        ("values.delay_us", "200")
    ]
    assert "averaged over note" in " ".join((tmp_path / "compare.txt").read_text().split())


def test_luck_moves_single_runs_and_not_repeats(cli, study, tmp_path):
    """Runs 002 and 006 are of one cell."""
    single = cli("compare", study / "runs/002", study / "runs/006", "--json").json
    assert single["verdict"] != "same" and "cannot tell" in single["caveat"]
    for name, runs in (("old", ("001", "002")), ("new", ("005", "006", "009", "010"))):
        for run in runs:
            shutil.copytree(study / "runs" / run, tmp_path / name / run)
    assert cli("compare", tmp_path / "old", tmp_path / "new", "--json").json["verdict"] == "same"


def test_compare_lists_the_workload_and_says_what_one_run_cannot_show(cli, study):
    said = " ".join(cli("compare", study / "runs/001", study / "runs/002").out.split())
    assert "workload.size 64 65" in said and "With one run on each side" in said


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["compare", "--before", "delay=0", "--after", "delay_us=0"], "write delay_us=VALUE"),
        (["compare", "--before", "delay_us=0", "--after", "delay_us=1"], "give one of 0, 200"),
        (["show"], "is a study; give one of its runs"),
        (["report", "--interactive"], "for one run"),
    ],
)
def test_bad_options_get_one_line(cli, study, words, message):
    assert cli(words[0], study, *words[1:]).refused(message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "format"),
        ({"cells": []}, "a cell that is not there"),
        ({"runs": [{"name": "../x", "cell": 0, "repeat": 1}]}, "runs.0.name"),
        ({"runs": []}, "has no whole run"),
    ],
)
def test_a_damaged_study_gets_one_line(cli, study, tmp_path, change, message):
    (tmp_path / "study.json").write_text(json.dumps(json.loads((study / "study.json").read_text()) | change))
    assert cli("report", tmp_path).refused(message)


def test_a_real_study_of_format_1_opens_whole(tmp_path):
    """From the lab with `--nic igb`: netem on host-a, with hardware stamps."""
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    study = timecapsule.load_study(tmp_path)
    assert study.cells["runs"].tolist() == [3, 3]
    (moved,) = study.effects.query("verdict == 'slower' and layer.notna()").itertuples()
    assert moved.segment == DELAYED and moved.low_ns < 40.1e6 < moved.high_ns < 40.5e6
    link = study.segments.query("segment == 'host-a nic.hardware_transmit → host-b nic.hardware_receive'")
    assert (link["count"] > 50).sum() == 6 and link["p50_ns"].max() < 1e6
