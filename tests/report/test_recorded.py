# SPDX-License-Identifier: MIT
"""Findings on real captures of faults in the lab. tests/support/faults.py records them."""

import re
import textwrap
from dataclasses import replace

import pytest

import timecapsule
from tests.support import case_studies
from tests.support.faults import FAULTS, expected, findings_of
from tests.support.kept import TESTS, kept, unpack
from tests.support.tracing import records_of
from timecapsule.analysis.formats.capture import read_capture
from timecapsule.analysis.formats.records import Type
from timecapsule.analysis.formats.synthetic import CaptureWriter


@pytest.mark.parametrize("scenario", FAULTS)
def test_the_first_finding_is_the_fault(tmp_path, scenario):
    name = kept(scenario)
    seed = name.partition(".")[2]
    assert not expected(scenario, int(seed)).objection(findings_of(unpack(name, tmp_path)))


def test_two_faults_give_two_findings(tmp_path):
    causes = {finding.cause for finding in findings_of(unpack("two-faults", tmp_path))[:2]}
    assert causes == {"backend-wait", "wire"}


def test_a_neighbour_on_xen_with_four_times_the_weight(tmp_path):
    fault = replace(FAULTS["cpu-hog-xen"], size_ms=60)
    assert not fault.objection(findings_of(unpack("heavy-neighbour-xen", tmp_path)))


def test_without_xentrace_a_starved_dom0_is_neither_the_wire_nor_unexplained(tmp_path):
    """host-b's guest kept it off the CPU. That met most packets, so the delays stand out little."""
    found = [
        (each.cause, each.node, each.layer) for each in findings_of(unpack("starved-dom0-xen", tmp_path))
    ]
    assert found == [("untraced", "Xen's scheduler on host-b", layer) for layer in ("wire", "hypervisor")]


def test_a_dom0_without_xentrace_is_warned_of(tmp_path):
    run = unpack(kept("cpu-hog-xen"), tmp_path)
    before = timecapsule.load(run).warnings
    (run / "host-b.xentrace").unlink()
    added = [warning for warning in timecapsule.load(run).warnings if warning not in before]
    assert added == ["host-b: it has no xentrace file, so Xen's waits are unknown."]


def test_a_period_counts_the_stops_that_came_after_the_read(tmp_path):
    """The server was stopped every 500 ms, and every other time between its read and its reply."""
    first = findings_of(unpack("stopped-before-and-after", tmp_path))[0]
    assert (first.cause, first.period_packets) == ("slow-reader", None)
    assert first.period_ns == pytest.approx(500e6, rel=0.05)


def test_a_stop_is_told_once_though_it_cost_more_after_the_read(tmp_path):
    findings = findings_of(unpack("stopped-longer-after", tmp_path))
    assert not expected("slow-reader", 4).objection(findings)
    assert "slow-server" not in [finding.cause for finding in findings]
    assert "4 more requests waited 123 ms in guest-b: socket.read → socket.send." in findings[0].evidence


@pytest.mark.parametrize(
    ("name", "waited"),
    [("long-wait-behind-a-loss", ["guest-a"]), ("waits-at-both-ends", ["guest-a", "guest-b"])],
)
def test_a_loss_is_told_once_where_it_happened_and_not_where_it_was_waited_for(tmp_path, name, waited):
    """The link lost the frames. In the first run, two journeys' waits outweigh the lost ones'."""
    (loss,) = findings_of(unpack(name, tmp_path))
    assert not FAULTS["lossy-tcp"].objection([loss])
    assert re.findall(r"waited .*? in (\S+): tcp.out_of_order", " ".join(loss.evidence)) == waited


def test_a_fault_that_spares_only_a_fifth_of_the_journeys(tmp_path):
    first = findings_of(unpack("mostly-queued", tmp_path))[0]
    assert (first.cause, first.segment) == ("queueing", "host-b: tap.enqueue → vhost.dequeue")


def test_a_slow_exit_from_idle_in_an_edited_capture(tmp_path):
    """The lab has no deep idle states. So the task that starved the backend is turned into one."""
    path = unpack(kept("backend-starved"), tmp_path) / f"{findings_of(tmp_path)[0].node}.tcap"
    capture = read_capture(path)
    header = dict(capture.header)
    number = {point["name"]: point["number"] for point in header["points"]}
    records = records_of(capture)
    records = records[(records["type"] != Type.EVENT) | (records["point"] != number["cpu.idle"])]
    task = records["b"][
        (records["type"] == Type.NAME) & (records["id"] == int.from_bytes(b"greedy", "little"))
    ][0]
    switches, wakes = (
        (records["type"] == Type.EVENT) & (records["point"] == number[f"sched.{name}"])
        for name in ("switch", "wake")
    )
    enters = wakes & (records["id"] == task)
    records["point"][enters], records["a"][enters] = number["cpu.idle"], 3
    for field in ("id", "b"):
        records[field][switches & (records[field] == task)] = 0
    first, last = header["clock"]["tsc"], capture.blocks[-1].tsc
    writer = CaptureWriter(path, header.pop("node"), header.pop("role"), first, 0, **header)
    writer.write(records[~wakes | enters], last)
    writer.write(records[wakes & ~enters], last, cpu=1)  # a CPU that wakes a thread is not idle
    writer.close()
    found = findings_of(tmp_path)[0]
    assert (found.cause, found.node) == ("idle-exit", path.stem)
    assert "idle state 3" in " ".join(found.evidence)


def test_the_case_studies_are_those_of_the_kept_runs():
    reports = {name: case_studies.report_of(name) for name in case_studies.CASES}
    assert case_studies.DOCUMENT.read_text() == case_studies.page(reports), (
        "run python -m tests.support.case_studies"
    )


def test_the_readme_quotes_a_kept_run(cli, tmp_path):
    quoted = re.search(r"lab run cpu-hog -o RUN\n(.*?)\n\n", (TESTS.parent / "README.md").read_text(), re.S)[
        1
    ]
    printed = cli("report", unpack(kept("cpu-hog"), tmp_path), "--text").out.splitlines()
    assert set(textwrap.dedent(quoted).splitlines()) - set(printed) == {"..."}


def test_a_server_that_is_stopped(tmp_path):
    """It was stopped for 100 ms at a time, mostly between its read and its reply."""
    first = findings_of(unpack("stopped-server", tmp_path))[0]
    assert (first.cause, first.segment) == ("slow-server", "guest-b: socket.read → socket.send")
    assert first.excess_ns == pytest.approx(100e6, rel=0.1)


def test_one_long_stall_has_no_ceiling_but_a_quota_has(tmp_path):
    assert not any(finding.ceiling_ns for finding in findings_of(unpack("tap-overflow.3", tmp_path)))
    assert findings_of(unpack("throttled.1", tmp_path))[0].ceiling_ns == pytest.approx(200e6, rel=0.1)


def test_compare_names_the_queue_that_went_away(cli, tmp_path):
    for name in ("bufferbloat.0", "wire-spikes.2"):
        (tmp_path / name).mkdir()
        unpack(name, tmp_path / name)
    moved = cli("compare", tmp_path / "bufferbloat.0", tmp_path / "wire-spikes.2", "--json").json["moved"]
    assert [(shift["segment"], shift["verdict"]) for shift in moved[:2]] == [
        ("host-a nic.transmit → host-b nic.interrupt", "slower"),
        ("host-b: qdisc.enqueue → nic.transmit", "faster"),
    ]


def test_the_halves_of_a_quiet_run_are_the_same(cli, tmp_path):
    run = unpack("quiet.0", tmp_path)
    assert cli("compare", run, run, "--split", "16.8s", "--json").json["moved"] == []
