# SPDX-License-Identifier: MIT
"""Requests in real captures from the lab. tests/support/requests.py records them."""

import re

import pandas as pd
import pytest
from perfetto.protos.perfetto.trace import perfetto_trace_pb2

import timecapsule
from tests.support import stalls
from tests.support.faults import FAULTS, expected, findings_of
from tests.support.kept import kept, unpack
from tests.support.requests import CASES, objection
from timecapsule.cli.top.live import INSIDE, LiveCapture

NODES = ("guest-a", "host-a", "host-b", "guest-b")
PARTS = ["connect_ns", "request_ns", "server_ns", "reply_ns"]


@pytest.mark.parametrize("name", CASES)
def test_the_finding_is_the_fault_and_the_client_agrees(tmp_path, name):
    assert not objection(name, unpack(name, tmp_path))


def is_fair(finding, fault, gone):
    """It names the fault, or what the fault looks like from the nodes that are left, or nobody."""
    if finding.cause in ("untraced", "unexplained"):
        return True
    guest = finding.node.removesuffix("'s host")
    if finding.cause == "steal":
        return gone == guest.replace("guest", "host") and fault.cause and re.fullmatch(fault.node, gone)
    if finding.node != guest:
        return finding.cause == fault.cause and gone == guest.replace("guest", "host")
    inside = finding.cause in ("slow-server", "tcp-loss") and finding.node == gone
    return (finding.cause == fault.cause or inside) and re.fullmatch(fault.node, finding.node)


@pytest.mark.parametrize("name", [name for name in FAULTS | CASES | stalls.CASES if "-only" not in name])
def test_no_missing_capture_puts_the_blame_on_the_innocent(tmp_path, name):
    case = (CASES | stalls.CASES).get(name)
    fault = case.fault if case else expected(name, int(kept(name).partition(".")[2]))
    for gone in NODES:
        run = unpack(kept(name), tmp_path / gone)
        (run / f"{gone}.tcap").unlink()
        assert all(is_fair(first, fault, gone) for first in findings_of(run)[:1]), (gone, findings_of(run)[0])


def test_the_unanswered_are_in_the_figures_and_in_the_opening(cli, tmp_path):
    run = unpack("mtu-blackhole", tmp_path)
    requests = cli("report", run, "--json").json["requests"]
    assert (requests["count"], requests["unanswered"]) == (42, 7)
    assert requests["p50_ns"] < 200e6 < 1.2e9 <= requests["p99_ns"] == requests["max_ns"]
    assert requests["last_seen"] == [{"node": "host-a", "point": "nic.transmit", "reason": None, "count": 7}]
    opening = " ".join(cli("report", run, "--text").out.partition("Findings")[0].split())
    assert "Unanswered: 7 of 42 requests" in opening and "ended at host-a nic.transmit" in opening


def test_a_host_alone_tells_its_own_time_from_its_tenants(cli, tmp_path):
    run = unpack("host-only", tmp_path)
    report = cli("report", run, "--json").json
    (vm,) = report["vms"]
    assert (vm["name"], vm["host"], vm["requests"]["count"]) == ("guest-b", "host-b", 80)
    assert vm["requests"]["p99_ns"] > 390e6 > max(way["max_ns"] for way in vm["directions"])
    names = {way["name"] for way in report["directions"]}
    assert {"host-b → guest-b (partial)", "guest-b → host-b (partial)"} <= names
    assert (
        cli("report", run, "--json", "--direction", ":guest-b").json["vms"][0]["directions"][1]["count"] == 0
    )
    with (run / "host-b.tcap").open("rb") as stream:
        capture = LiveCapture(stream)
        assert capture.ended.wait(30)
    live = capture.take()
    assert {vm for _, _, vm in live} == {"guest-b"} and (live[INSIDE, "server", "guest-b"] > 390e6).sum() == 8


def test_guests_alone_are_never_told_of_a_wire(cli, tmp_path):
    run = unpack("guests-only", tmp_path)
    report = cli("report", run, "--json").json
    assert "wire" not in {each["layer"] for each in report["segments"] + report["findings"]}
    assert report["missing"][0] == "Not traced: guest-a's host, guest-b's host."


def test_each_stall_that_fired_the_flight_recorder_is_a_finding(cli, tmp_path):
    report = cli("report", unpack("two-triggers", tmp_path), "--json").json
    found = [(each["cause"], each["node"], each["culprit"]) for each in report["findings"]]
    assert found == [("slow-reader", "guest-b", None), ("backend-wait", "host-b", "sh")]
    assert "asleep" in report["findings"][0]["evidence"][0]
    assert not report["changes"] and not report["requests"]["unanswered"]


def test_show_export_and_min_latency_pick_the_same_requests(cli, tmp_path):
    run, slow = unpack("slow-handler", tmp_path / "run"), ("--requests", "--min-latency", "390ms")
    shown = cli("show", run, *slow, "--slowest", 100, "--json").json
    assert len(shown) >= 8 and all(
        sum(x["duration_ns"] for x in one["parts"]) == one["total_ns"] for one in shown
    )
    assert sum(one["server_states"]["asleep"] > 300e6 for one in shown) == 8
    assert {state["node"] for state in shown[0]["tcp"]} == {"guest-a", "guest-b"}
    assert cli("show", run, "--request", shown[1]["request"], "--json").json == shown[1:2]
    assert "python3 asleep" in cli("show", run, *slow).out
    assert cli("report", run, "--json", *slow[1:]).json["requests"]["count"] == len(shown)

    for suffix, read in (("csv", pd.read_csv), ("parquet", pd.read_parquet)):
        assert not cli("export", run, *slow, "-o", tmp_path / f"out.{suffix}").status
        rows = read(tmp_path / f"out.{suffix}")
        assert set(rows["request"]) == {one["request"] for one in shown}
        assert (rows[PARTS].sum(axis=1) == rows["total_ns"]).all()
        assert (rows.filter(like="layer_").sum(axis=1) == rows["total_ns"]).all()
    assert not cli("export", run, *slow, "-o", tmp_path / "out.pftrace").status
    packets = perfetto_trace_pb2.Trace.FromString((tmp_path / "out.pftrace").read_bytes()).packet
    assert sum("request" in packet.track_event.categories for packet in packets) == len(shown)
    assert cli("show", run, "--requests", "--min-latency", "1h").refused("no request has")


def test_the_page_has_requests_and_tcps_state(cli, tmp_path):
    run = unpack("slow-handler", tmp_path / "run")
    assert not cli("report", run, "--anonymize", "-o", tmp_path / "out").status
    page = (tmp_path / "out/report.html").read_text()
    assert "The slowest requests" in page and (tmp_path / "out/tcp.png").exists()
    texts = [path.read_text() for path in (tmp_path / "out").iterdir() if path.suffix != ".png"]
    assert not re.search(r"guest-[ab]|host-[ab]|10\.0\.0\.1|python3", " ".join(texts))


def test_compare_finds_the_part_of_a_request_that_moved(cli, tmp_path):
    runs = [unpack(name, tmp_path / name) for name in ("nagle-delack", "nginx-limit-req")]
    found = cli("compare", *runs, "--json").json
    assert ("request: reply", "faster") in {(x["segment"], x["verdict"]) for x in found["moved"]}
    changes = {(x["segment"], x["percentile"]): x["change_ns"] for x in found["segments"]}
    assert changes["request: server", "p90"] > 300e6 and found["after"]["requests"] == 80


def test_windows_do_not_change_the_requests(tmp_path):
    run = unpack("listen-overflow", tmp_path)
    whole, cut = (timecapsule.load(run, window_records=count) for count in (10**7, 6000))
    facts = ["flow", "answered", "request_bytes", "reply_bytes", "retransmits"]
    one, other = (trace.requests.sort_values("start_ns", ignore_index=True) for trace in (whole, cut))
    assert len(cut.windows()) > 3 and one[facts].equals(other[facts])
    assert one["total_ns"].to_numpy() == pytest.approx(other["total_ns"].to_numpy(), rel=0.01)
