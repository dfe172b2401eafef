# SPDX-License-Identifier: MIT
"""What reaches a report: edited manifests and headers, stray files, bundles. And what it may write over."""

import copy
import json
import os
import shutil
import struct
import zipfile
from functools import reduce
from operator import getitem

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import timecapsule
from tests.support.edited import edit
from tests.support.kept import kept, unpack
from tests.support.scene import FIRST_TSC
from tests.support.scenes import traffic
from timecapsule.analysis.formats.capture import HEADER, STATUS

DEEP = "[" * 100_000 + "]" * 100_000
ODD = [None, True, -1, 0, 1, 1e18, 0.5, 1 << 62, 1 << 63, (1 << 64) - 1, 1 << 70]
ODD += ["", "x\0\ud800", [], [1], [{}], {}, {"a": {}}]
MANIFEST = {
    "format": 1,
    "command": "timecapsule run x.toml",
    "status": "complete",
    "errors": ["one"],
    "notes": ["two"],
    "clock_probe_port": 11112,
    "experiment": {"nodes": {"host-a": {"ssh": "root@a", "domain": None}}},
    "workload": {
        "tool": "ping",
        "client": "guest-a",
        "port": 11111,
        "command": "ping b",
        "output": "out",
        "full_log": "out",
    },
    "nodes": {
        "guest-a": {"domain": "a", "domain_id": 1, "environment": {"Xen scheduler": "Cpupool 0"}},
        "host-a": {"domains": [{"id": 1, "name": "a"}]},
    },
}


def kept_run(name, folder):
    return unpack(kept(name), folder)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Real, with every key that a released recorder wrote."""
    return unpack("ping-pong", tmp_path_factory.mktemp("small"))


@pytest.fixture
def run(small, tmp_path):
    return shutil.copytree(small, tmp_path / "run")


def keys_of(document, above=()):
    """The way to every value, but into a list only by its first item."""
    items = document.items() if isinstance(document, dict) else enumerate(document[:1])
    for key, value in items:
        yield (*above, key)
        if isinstance(value, dict | list):
            yield from keys_of(value, (*above, key))


def spoil(document, which, value):
    ways = list(keys_of(document))
    *above, key = ways[which % len(ways)]
    reduce(getitem, above, document)[key] = value


def assert_report_or_refusal(cli, run):
    """An exception that is no UserError comes through `cli` and fails the test."""
    for arguments in (("report", run, "--anonymize", "--text"), ("inspect", run / "host-a.tcap")):
        outcome = cli(*arguments)
        assert outcome.status == 0 or outcome.refused(str(run)), outcome.err


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda header: header.update(devices=[{}]), "devices.0.ifindex"),
        (lambda header: header["clock"].update(tsc_khz=1e18), "clock.tsc_khz"),
        (lambda header: header["clock"].update(tsc_khz=1), "clock.tsc_khz"),
        (lambda header: header["clock"].update(tsc=-1 << 62), "its TSC"),
        (lambda header: header["vms"][0].update(vcpus=[{"tid": 5}]), "vms.0.vcpus.0.id"),
        (lambda header: '{"node": ' + DEEP + "}", "nested"),
    ],
)
def test_an_impossible_header_is_refused_by_its_key(cli, run, change, cause):
    edit(run / "host-a.tcap", HEADER, change)
    assert cli("report", run, "--json").refused("host-a.tcap", cause)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"clock_probe_port": [1]}', "clock_probe_port"),
        ('{"nodes": {"host-a": {"domains": [3]}}}', "nodes.host-a.domains.0"),
        ('{"notes": ' + DEEP + "}", "nested"),
        ('{"more": ' + "[" * 600 + "]" * 600 + "}", "nested"),
        ("[]", "not a JSON object"),
    ],
    ids=range(5),
)
def test_an_impossible_manifest_is_refused_by_its_key(cli, run, text, cause):
    (run / "manifest.json").write_text(text)
    assert cli("report", run, "--json").refused("manifest.json", cause)


@pytest.mark.timeout(30)
def test_a_manifest_that_is_a_pipe_is_not_waited_for(cli, run):
    os.mkfifo(run / "manifest.json")
    assert cli("report", run).refused("manifest.json", "regular file")


def test_half_a_character_in_a_name(cli, run):
    edit(run / "host-a.tcap", STATUS, lambda status: json.dumps(status).replace("guest-a", r"vm\ud800"))
    assert cli("report", run).status == 0
    assert "CPU 0/KVM of vm?" in set(timecapsule.load(run).waits.thread)


def test_null_in_a_manifest_means_absent(cli, run):
    plain = cli("report", run, "--json").json
    (run / "manifest.json").write_text('\ufeff{"nodes": null,\r\n"workload": {"port": null}}')
    assert cli("report", run, "--json").json == plain


@settings(
    max_examples=45,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(st.sampled_from([HEADER, STATUS, "manifest"]), st.integers(0, 1000), st.sampled_from(ODD))
def test_no_edit_gives_a_traceback(cli, small, tmp_path_factory, where, which, value):
    run, manifest = shutil.copytree(small, tmp_path_factory.mktemp("edit") / "run"), copy.deepcopy(MANIFEST)
    if where == "manifest":
        spoil(manifest, which, value)
    else:
        edit(run / "host-a.tcap", where, lambda document: spoil(document, which, value))
    (run / "manifest.json").write_text(json.dumps(manifest))
    assert_report_or_refusal(cli, run)


def test_stray_files_and_copies_are_passed_over_with_a_note(cli, run, tmp_path):
    plain = cli("report", run, "--json").json
    whole = (run / "host-b.tcap").read_bytes()
    (run / "._host-b.tcap").write_bytes(b"\0\5\26\7\0\2\0\0Mac OS X" + bytes(4000))
    (run / "empty.tcap").touch()
    (run / "folder.tcap").mkdir()
    (run / "gone.tcap").symlink_to("nowhere")
    (run / "host-b (1).tcap").write_bytes(whole[: len(whole) // 2])
    (run / "host-b (2).tcap").write_bytes(whole[:100])
    (run / "host-b copy.tcap").write_bytes(whole)
    shutil.copy(kept_run("quiet", tmp_path / "other") / "host-b.tcap", run / "old.tcap")

    report = cli("report", run, "--json").json
    notes = dict(note.split(" was passed over: ") for note in report["warnings"] if "passed over" in note)
    assert {name: why.split(",")[0].rstrip(".") for name, why in notes.items()} == {
        "._host-b.tcap": "not a capture",
        "empty.tcap": "empty",
        "folder.tcap": "not a regular file",
        "gone.tcap": "not a regular file",
        "host-b (1).tcap": "a shorter copy of host-b's capture",
        "host-b (2).tcap": "its header is cut short or damaged",
        "host-b copy.tcap": "a copy of host-b's capture",
        "old.tcap": "of another run",
    }
    assert report | {"warnings": report["warnings"][len(notes) :]} == plain
    assert cli("report", run / "host-a.tcap", run / "empty.tcap").refused("empty.tcap: empty")


def test_captures_of_two_runs_are_not_mixed(cli, run, tmp_path):
    other = kept_run("quiet", tmp_path / "other")
    assert cli("report", run / "host-a.tcap", other / "host-b.tcap").refused("different runs")
    for node in ("host-b", "guest-b"):
        shutil.copy(other / f"{node}.tcap", run)
    assert cli("report", run).refused("different runs")


def test_a_node_whose_date_is_wrong_is_still_of_the_run(cli, run):
    plain = cli("report", run, "--json").json
    edit(run / "guest-b.tcap", HEADER, lambda header: header["clock"].update(realtime_ns=10**9))
    assert cli("report", run, "--json").json["segments"] == plain["segments"]


@pytest.mark.parametrize("given_as", ["run", "files", "folders"])
def test_a_bundle_gives_the_same_report_as_its_source(cli, tmp_path, given_as):
    run = kept_run("heavy-neighbour-xen", tmp_path / "run")
    (run / "guest-a.tcap").write_bytes((run / "guest-a.tcap").read_bytes()[:-40])
    os.utime(run / "host-a.tcap", (0, 0))
    sources = [run]
    if given_as == "run":
        (run / "ping.txt").write_text(
            "2 packets transmitted, 2 received\nrtt min/avg/max/mdev = 1/2/3/1 ms\n"
        )
        (run / "manifest.json").write_text(json.dumps({"workload": {"output": "ping.txt"}}))
    elif given_as == "files":
        sources = [path.rename(path.with_suffix(".bin")) for path in sorted(run.glob("*.tcap"))]
    else:
        sources = [tmp_path / "a", tmp_path / "b"]
        for path in sorted(run.glob("*-[ab].*")):
            (tmp_path / path.stem[-1]).mkdir(exist_ok=True)
            path.rename(tmp_path / path.stem[-1] / f"{path.stem[:-2]}{path.suffix}")
    report = cli("report", *sources, "--json", "--bundle", "-o", tmp_path / "out").json
    assert report["findings"][0]["cause"] == "vcpu-wait" and bool(report["workload"]) == (given_as == "run")

    with zipfile.ZipFile(tmp_path / "out/timecapsule-bundle.zip") as archive:
        archive.extractall(tmp_path)
    assert cli("report", tmp_path / "timecapsule-bundle", "--json").json == report


@pytest.mark.parametrize("victim", ["host-b.tcap", "host-b.xentrace"])
@pytest.mark.parametrize(
    "command",
    [
        "calibrate {run}/host-a.tcap {run}/guest-a.tcap -o {victim}",
        "calibrate --pairs {run}/pairs.csv --hz a=1e9 b=1e9 -o {victim}",
        "export {run} --format csv -o {victim}",
        "init unused --force -F {run}/no-such-config -o {victim}",
    ],
    ids=lambda command: command.split("{")[0].strip(),
)
def test_no_command_overwrites_a_capture(cli, tmp_path, command, victim):
    run = kept_run("heavy-neighbour-xen", tmp_path)
    rows = (f"a,b,{at},{at + 50}\nb,a,{at + 60},{at + 110}\n" for at in range(0, 10**8, 10**6))
    (run / "pairs.csv").write_text("src,dst,tx_tsc,rx_tsc\n" + "".join(rows))
    before = (run / victim).read_bytes()
    outcome = cli(*command.format(run=run, victim=run / victim).split())
    assert (outcome.status, (run / victim).read_bytes()) == (1, before)
    assert "is a capture" in outcome.err


def test_a_flight_recorders_packets_have_their_own_time_of_day(cli, tmp_path):
    """Its header is written when the window is saved, here ten seconds after the first packet."""
    scene, midnight = traffic(tmp_path, lambda *_: None), 1_800_000_000 * 10**9
    for node in FIRST_TSC:
        clock = {"tsc_khz": 10**6, "tsc": scene.tsc(node, 10e6), "realtime_ns": midnight + 10 * 10**9}
        scene.headers[node]["clock"] = clock
    cli("export", scene.write(), "-o", tmp_path / "out.pcapng")
    data, at = (tmp_path / "out.pcapng").read_bytes(), 0
    for _section_and_interface in range(2):
        at += struct.unpack_from("<I", data, at + 4)[0]
    high, low = struct.unpack_from("<II", data, at + 12)
    first_sent_ns = 1000 * min(time for time, *_ in scene.records["guest-a"])
    assert (high << 32 | low) - midnight == pytest.approx(first_sent_ns, abs=50_000)
