# SPDX-License-Identifier: MIT
"""report, show and compare, against the frames that `timecapsule.load` gives."""

import json
import shutil
import zipfile

import numpy as np
import pytest

import timecapsule
from tests.support.scene import IN, OUT, RECEIVE, SEND, Scene, key
from timecapsule.analysis.formats.synthetic import write_run
from timecapsule.analysis.journeys.sites import LAYERS
from timecapsule.analysis.report import model
from timecapsule.analysis.summary import summarize
from timecapsule.analysis.summary.selection import Selection

SPIKE = "host-b: vhost.signal → vcpu.run"
THERE = "guest-a → guest-b"


def percentiles(values):
    return np.quantile(values, [0.5, 0.99], method="inverted_cdf").tolist()


def test_every_figure_agrees_with_the_frames(cli, spiky):
    facts, trace = cli("report", spiky, "--json").json, timecapsule.load(spiky)
    assert facts["journeys"] == {"complete": 2000, "partial": 0, "dropped": 0}
    assert (facts["lost_records"], facts["workload"], len(facts["segments"])) == (0, None, 36)
    by_name = trace.segments.groupby("segment")["duration_ns"]
    for segment in facts["segments"]:
        assert [segment["p50_ns"], segment["p99_ns"]] == percentiles(by_name.get_group(segment["name"]))
    there, back, trips = facts["directions"]
    assert (there["name"], back["count"], trips["name"]) == (THERE, 1000, "round trip")
    assert [trips["p50_ns"], trips["p99_ns"]] == percentiles(trace.round_trips["total_ns"])
    assert sum(trips["layers"]["mean"].values()) == pytest.approx(trips["mean_ns"], abs=4)
    middle = trace.journeys.query("direction == @THERE").sort_values("total_ns").iloc[450:550]
    assert there["layers"]["p50"] == pytest.approx({k: middle[f"{k}_ns"].mean() for k in LAYERS}, abs=10)
    assert there["layers"]["p99"]["hypervisor"] > 300_000 > 30 * back["layers"]["p99"]["hypervisor"]


def test_a_long_run_is_sampled_without_losing_a_rare_stall(tmp_path, monkeypatch):
    extra = {("host-a", "tap.receive"): lambda trip: (trip == 12_345) * 5e6}
    run = write_run(tmp_path, 40_000, extra_ns=extra)
    whole = model.build(timecapsule.load(run), Selection()).as_json()
    monkeypatch.setattr(summarize, "SAMPLE", 4000)
    trace = timecapsule.load(run, window_records=400_000)
    report = model.build(trace, Selection())
    assert len(trace.windows()) > 2
    assert len(report.summary.directions[0].sample) < 8000
    assert report.summary.directions[0].sample["weight"].sum() == pytest.approx(20_000)
    for ours, theirs in zip(report.as_json()["directions"], whole["directions"], strict=True):
        assert ours["count"] == theirs["count"]
        assert ours["layers"]["p50"] == pytest.approx(theirs["layers"]["p50"], rel=0.05)
    assert (report.findings[0].segment, report.findings[0].journeys) == (
        "host-a: vhost.worker → tap.receive",
        1,
    )


@pytest.mark.parametrize(
    ("options", "count"),
    [
        (["--direction", "guest-a"], 1000),
        (["--direction", "guest-b->guest-a", "--from", "100ms", "--to", "0.3s"], 200),
        (["--flow", "udp 10.0.0.12:11111"], 2000),
        (["--min-latency", "200us"], 20),
    ],
)
def test_selection(cli, spiky, options, count):
    assert cli("report", spiky, "--json", *options).json["journeys"]["complete"] == count


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--direction", "guest-c"], "guest-a, guest-b"),
        (["--flow", "1111"], "10.0.0.12:11111"),
        (["--min-latency", "1s"], "widen"),
        (["--min-latency", "5"], "unit"),
        (["--from", "2s", "--to", "1s"], "not before"),
        (["--histogram", "nothing"], "no segment"),
        (["--histogram", "tap", "--bin", "0"], "1ns or more"),
        (["--json", "--text"], "give one"),
    ],
)
def test_bad_options_get_one_line(cli, spiky, options, words):
    assert cli("report", spiky, *options).refused(words)


def test_files_bundle_and_mail_text(cli, spiky, tmp_path):
    run = shutil.copytree(spiky, tmp_path / "run")
    assert cli("report", run, "--min-latency", "200us").status == 0
    assert not (run / "report").exists()
    assert SPIKE in cli("report", run, "--bundle").out
    plots = [
        f"{name}.{kind}" for name in ("latency", "breakdown", "cdf-1", "cdf-2") for kind in ("png", "svg")
    ]
    expected = {*plots, "report.html", "report.md", "report.txt", "report.json"}
    assert {path.name for path in (run / "report").iterdir()} == expected
    text = (run / "report/report.txt").read_text("ascii")
    assert max(map(len, text.splitlines())) <= 72
    assert "host-b: vhost.signal -> vcpu.run" in text
    zipfile.ZipFile(run / "timecapsule-bundle.zip").extractall(tmp_path)
    again = cli("report", tmp_path / "timecapsule-bundle", "--json").json
    assert again == json.loads((run / "report/report.json").read_text())


def test_one_capture_is_useful_alone(cli, spiky, tmp_path):
    facts = cli("report", spiky / "captures/host-b.tcap", "--json", "-o", tmp_path).json
    assert facts["journeys"]["partial"] == 2000
    assert facts["findings"][0]["segment"] == SPIKE
    assert (tmp_path / "latency.png").exists()


def test_the_part_outside_our_points(cli, spiky, tmp_path):
    run, trips = shutil.copytree(spiky, tmp_path / "run"), timecapsule.load(spiky).round_trips[400:950]
    rows = [
        f"{n}, {t / 1e9 + 2:.9f}, {(t + ns + 3000) / 1e9 + 2:.9f}, 0"
        for n, (t, ns) in enumerate(trips[["start_ns", "total_ns"]].values)
    ]
    (run / "log.csv").write_text("\n".join(["packet, txTime(sec), rxTime(sec), rtt(usec)", *rows, "---"]))
    (run / "out.txt").write_text("sockperf: ====> avg-rtt=81.500 (std-dev=1.0)\n")
    workload = {"tool": "sockperf", "port": 11111, "output": "out.txt", "full_log": "log.csv"}
    (run / "manifest.json").write_text(json.dumps({"workload": workload}))
    facts = cli("report", run, "--json").json
    assert facts["workload"]["latency_us"]["mean"] == 81.5
    assert [facts["agreement"][key] for key in ("rows", "matched", "longer", "outside_p50_ns")] == [
        550,
        550,
        0,
        3000,
    ]
    (run / "out.txt").write_text("Killed\n")
    assert "holds no result" in cli("report", run, "--json").json["warnings"][0]


def test_a_manifest_of_the_wrong_shape_gets_one_line(cli, steady, tmp_path):
    run = shutil.copytree(steady, tmp_path / "run")
    (run / "manifest.json").write_text('{"workload": {"port": [1]}}')
    assert cli("report", run).refused("manifest.json: workload.port")


@pytest.mark.parametrize(
    "legs",
    [(SEND, OUT, IN, RECEIVE), ({"socket.send": 0},), ({"socket.send": 0, "drop": 3},)],
    ids=["complete", "one stamp", "dropped"],
)
def test_a_run_of_one_journey(cli, tmp_path, legs):
    scene = Scene(tmp_path)
    scene.packet(100, scene.flow(), key(1), legs=legs)
    assert cli("report", scene.write()).status == 0
    assert sum(json.loads((tmp_path / "report/report.json").read_text())["journeys"].values()) == 1
    for form in ("csv", "perfetto", "pcapng"):
        assert "Wrote 1 journey " in cli("export", tmp_path, "--format", form, "-o", tmp_path / "out").err


def test_histograms_have_10_ns_bins(cli, steady):
    name = "guest-a: qdisc.enqueue → driver.transmit"
    (found,) = cli("report", steady, "--histogram", name.replace("→", "->"), "--bin", "10ns", "--json").json
    exact = timecapsule.load(steady).segments.query("segment == @name")["duration_ns"] // 10 * 10
    assert {row["from_ns"]: row["count"] for row in found["counts"]} == exact.value_counts().to_dict()
    table = cli("report", steady, "--histogram", name, "--bin", "1ns", "--text").out.split("---\n")[1]
    assert sum(int(line.rstrip("# ").split()[-1]) for line in table.splitlines()) == 1000


def test_show(cli, spiky):
    shown, journeys = cli("show", spiky, "--slowest", "3", "--json").json, timecapsule.load(spiky).journeys
    assert [one["journey"] for one in shown] == journeys.nlargest(3, "total_ns")["journey"].tolist()
    assert sum(stamp["duration_ns"] for stamp in shown[0]["stamps"]) == shown[0]["total_ns"]
    assert cli("show", spiky, "--journey", "7").out.startswith("Journey 7: ")
    assert cli("show", spiky, "--journey", "9999").refused("9999")


def test_compare_names_the_segment_and_exits_3_when_slower(cli, spiky, steady, tmp_path):
    better = cli("compare", spiky, steady, "--json", "-o", tmp_path)
    assert (better.status, better.json["verdict"]) == (0, "faster")
    (moved,) = better.json["moved"]
    assert (moved["segment"], moved["percentile"]) == (SPIKE, "p99")
    assert moved["low_ns"] <= moved["change_ns"] <= moved["high_ns"] < -290_000
    assert SPIKE in (tmp_path / "compare.svg").read_text()
    worse = cli("compare", steady, spiky, "--text")
    assert worse.status == 3
    assert max(map(len, worse.out.splitlines())) <= 72


def test_compare_lists_the_environment_and_sees_no_change_in_one_run(cli, steady, tmp_path):
    assert cli("compare", steady, steady, "--split", "500ms", "--json").json["verdict"] == "same"
    for name, state in (("old", "on"), ("new", "off")):
        nodes = {"host-a": {"environment": {"offloads": f"tso: on\ngro: {state}", "idle governor": "menu"}}}
        (shutil.copytree(steady, tmp_path / name) / "manifest.json").write_text(json.dumps({"nodes": nodes}))
    out = cli("compare", tmp_path / "old", tmp_path / "new").out
    assert "host-a offloads  gro: on  gro: off" in out
    assert "tso" not in out and "governor" not in out
    assert cli("compare", steady, steady, "--split", "5ms").refused("record longer")


def test_a_brief_is_one_screen_however_much_there_is_to_say(cli, spiky, tmp_path):
    run, long = shutil.copytree(spiky, tmp_path / ("run " * 30)), "word " * 200
    manifest = {
        "started": "2026-03-01T12:00:00+02:00",
        "notes": [long],
        "workload": {"command": long},
        "experiment": {"prepare": [{"node": "host-a", "command": [long]}]},
        "path": [{"node": "host-a", "device": f"eth{n}", "kind": "ice"} for n in range(40)],
        "nodes": {"host-a": {"environment": {"CPU": long, "QEMU": "9.2.0 (Debian)", "libvirt": long}}},
    }
    (run / "manifest.json").write_text(json.dumps(manifest))
    lines = cli("report", run, "--brief", "--from", "1ms").out.splitlines()
    assert len(lines) <= 24 and max(map(len, lines)) <= 72 and "".join(lines).isascii()
    said = " ".join(lines)
    assert all(
        x in said for x in ("2026-03-01 10:00 UTC", "Caveats:", "vcpu.run", "QEMU 9.2.0;", "eth0 (ice)")
    )
    assert not (run / "report").exists()
