# SPDX-License-Identifier: MIT
"""Stacks and exits in real captures from the lab. tests/support/stalls.py records them."""

import gc
import re

import pytest
from perfetto.protos.perfetto.trace import perfetto_trace_pb2

import timecapsule
from tests.support.faults import findings_of
from tests.support.kept import unpack
from tests.support.stalls import CASES
from timecapsule.analysis.journeys.groups import Source
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.summary.selection import Selection
from timecapsule.analysis.summary.summarize import summarize
from timecapsule.analysis.waits.functions import innermost


@pytest.mark.parametrize("name", CASES)
def test_the_finding_is_the_fault_and_its_time_is_accounted_for(tmp_path, name):
    assert not CASES[name].objection(findings_of(unpack(name, tmp_path)))


@pytest.mark.parametrize(
    ("name", "exits"), [("console-log", "exits for I/O port 0x3f8"), ("clear-refs", "exits for a page fault")]
)
def test_exits_come_with_their_count_and_time(tmp_path, name, exits):
    words = " ".join(findings_of(unpack(name, tmp_path))[0].evidence)
    assert re.search(rf"held up by \d\d+ {exits}, which took [\d.]+ ms", words)


def test_a_blocked_thread_has_its_waker(tmp_path):
    assert "It was woken by monitor." in findings_of(unpack("smaps-reader", tmp_path))[0].evidence


def test_the_page_show_and_perfetto_have_the_stack(cli, tmp_path):
    run = unpack("long-ruleset", tmp_path / "run")
    first = cli("report", run, "--json", "-o", tmp_path / "out").json["findings"][0]
    assert {"nft_do_chain", "__br_forward"} <= set(first["stack"])
    assert "nft_do_chain" in (tmp_path / "out/flames.svg").read_text()
    assert "by thread and kernel stack" in (tmp_path / "out/report.html").read_text()
    shown = " ".join(cli("show", run, "--journey", first["examples"][0]).out.split())
    assert re.search(r"In the kernel: .*nft_do_chain.* < __br_forward", shown)
    assert not cli("export", run, "-o", tmp_path / "out.pftrace").status
    packets = perfetto_trace_pb2.Trace.FromString((tmp_path / "out.pftrace").read_bytes()).packet
    events = (packet.track_event for packet in packets)
    assert "nft_do_chain" in {event.name for event in events if "stack" in event.categories}


@pytest.mark.parametrize(
    ("name", "secret"),
    [("container-quota", "/pod"), ("proxy-arp-delay", r"10\.0\.0\.12"), ("smaps-reader", "by monitor")],
)
def test_cgroups_addresses_and_wakers_are_anonymized(cli, tmp_path, name, secret):
    run = unpack(name, tmp_path / "run")
    assert re.search(secret, cli("report", run, "--json").out)
    assert not cli("report", run, "--anonymize", "-o", tmp_path / "out").status
    texts = (path.read_text() for path in (tmp_path / "out").iterdir() if path.suffix != ".png")
    assert not re.search(f"{secret}|guest-[ab]|host-[ab]", " ".join(texts))


@pytest.mark.parametrize("name", ["console-log", "freeze", "host-swap"])
def test_no_moment_of_a_journey_is_explained_twice(tmp_path, name):
    waits = timecapsule.load(unpack(name, tmp_path)).waits.sort_values(["journey", "start_ns"])
    ends = (waits["start_ns"] + waits["duration_ns"]).groupby(waits["journey"]).shift()
    assert (waits["duration_ns"] > 0).all() and not (waits["start_ns"] < ends).any()


def test_a_hot_spot_that_is_spread_over_its_helpers(tmp_path):
    """Each packet for guest-b was tried against 1,500 flower filters on its tap. That doubled its time."""
    first = findings_of(unpack("tc-filters", tmp_path))[0]
    assert (first.cause, first.node, first.throughout) == ("kernel-busy", "host-b", True)
    assert "tcf_classify" in first.stack


def test_a_qdisc_that_holds_packets_back(tmp_path):
    """netem on guest-b's tap sent only every 300 ms."""
    first = findings_of(unpack("shaper", tmp_path))[0]
    assert (first.cause, first.segment) == ("queueing", "host-b: qdisc.enqueue → tap.enqueue")
    assert "held packets back" in first.what and "shaper" in first.advice


def test_a_window_is_freed_without_the_collector(tmp_path):
    """The command line seldom looks for cycles, so one would make its memory grow with the run."""

    def alive():
        return sum(isinstance(each, Source) for each in gc.get_objects())

    trace = timecapsule.load(unpack("log-pipe", tmp_path), window_records=6000)
    gc.collect()
    before = alive()
    gc.disable()
    try:
        summarize(trace, Selection(), Names())
        assert len(trace.windows()) > 3 and alive() <= before + 1
    finally:
        gc.enable()


def test_xens_way_of_turning_interrupts_on_is_no_culprit():
    stack = "xen_hypercall_pv < xen_force_evtchn_callback < check_events < xen_irq_enable_direct < spin"
    assert innermost(stack) == "spin"
