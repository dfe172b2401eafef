# SPDX-License-Identifier: MIT
"""Hardware stamps, with Linux's own igb driver on QEMU's model of that NIC."""

import json
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from tests.support.cli import left_behind, timecapsule
from tests.support.faults import findings_of
from tests.support.lab import HOST_NODES, assert_whole, background, on, run_in
from tests.support.tracing import PROGRAMS, equip, recording, start_recorder
from tests.support.variants import edited, load_core
from timecapsule import load
from timecapsule.cache import cached
from timecapsule.lab import LabConfig
from timecapsule.lab.debian import unpack

IGB = LabConfig(nic="igb")
OTHERS = tuple(replace(IGB, kernel=kernel, kernel_b="6.1") for kernel in ("6.12", "newest", "debug"))
SENDER, PEER, ON = "host-a", "10.0.0.2", "--hardware-stamps eth0"
OFF, ALL, PTP = [0, 0], [1, 1], [1, 12]
HARDWARE, SOFTWARE = 1 | 4 | 64, 2 | 8 | 16  # SO_TIMESTAMPING's flags: sent, received, and report them
SENDING_NIC = "host-a: nic.transmit → nic.hardware_transmit"
LINK = "host-a nic.hardware_transmit → host-b nic.hardware_receive"
RECEIVING_NIC = "host-b: nic.hardware_receive → "
REMEDIES = {
    "orphan": [("\tskb_orphan(skb);\n", "")],
    "unclone": [("skb_unclone(skb, GFP_ATOMIC)", "false")],
    "software": [(" && !(skb_shinfo(skb)->tx_flags & SKBTX_ANY_TSTAMP)", "")],
    "yield": [("READ_ONCE(device->ask) != TC_ASK_NEVER && ", "")],
}


def stamps(lab, *words):
    script = (PROGRAMS / "stamps.py").read_bytes()
    return json.loads(lab.run(SENDER, f"python3 -IS - {' '.join(map(str, words))}", 300, input=script))


def report_of(run):
    return json.loads(timecapsule("report", run, "--json").stdout)


@on(IGB)
def test_a_ping_pong_has_both_stamps_and_tighter_clocks(lab, tmp_path):
    workload = {"mode": "ping-pong", "duration": "4s", "rate": 30}
    trace = load(run_in(lab, tmp_path, workload=workload, hardware_stamps=True))
    assert_whole(trace, 11111)
    # A stamp that does not lie between its neighbours is left out, and no segment is negative.
    both = trace.stamps["point"].str.startswith("nic.hardware").groupby(trace.stamps["journey"]).sum() == 2
    assert both.mean() >= 0.9
    report = report_of(tmp_path)
    (clock,) = (row for row in report["clocks"] if row["method"] == "two-way")
    assert clock["error_ns"] < clock["software_error_ns"] and not clock["unsolved_windows"]
    assert all(0 < row["nics"][0]["error_ns"] < clock["error_ns"] for row in report["hardware_stamps"])
    assert stamps(lab, "setting") == OFF and not left_behind(lab)
    said = timecapsule("doctor", "--ssh", SENDER, "-F", lab.ssh_config).stdout
    assert "eth0 (igb) stamps what it sends and all that it receives" in said


@pytest.mark.soak
@on(IGB)
def test_the_relays_delay_is_the_links_and_a_deferred_interrupt_the_nics(lab, tmp_path):
    def longest(run):
        segments = load(run).segments.groupby("segment", observed=True)["duration_ns"]
        found = segments.median()[segments.size() > 10]
        return [found[found.index.str.startswith(name)].max() for name in (SENDING_NIC, LINK, RECEIVING_NIC)]

    keys = {"hardware_stamps": True, "path_probe": False, "workload": {"duration": "5s", "rate": 23}}
    keys["nodes"] = HOST_NODES
    lab.wire(delay_ms=20)
    sending, link, receiving = longest(run_in(lab, tmp_path / "relay", **keys))
    assert 19.5e6 < link < 23e6 and max(sending, receiving) < 2e6
    lab.wire()
    # The NIC itself holds its interrupt back, after the last. IPv6 keeps those coming.
    # QEMU counts that time in units four times too long, so it lasts up to 33 ms.
    coalesce = "ethtool -C eth0 rx-usecs {}"
    keys["prepare"] = [{"node": "host-b", "command": coalesce.format(8000), "undo": coalesce.format(3)}]
    keys["background"] = [{"tool": "ping", "address": "fd00::2", "rate": 150}]
    sending, link, receiving = longest(run_in(lab, tmp_path / "deferred", **keys))
    assert 5e6 < receiving < 33e6 and max(sending, link) < 2e6
    finding = findings_of(tmp_path / "deferred")[0]
    assert finding.cause == "interrupt-deferred" and finding.segment.startswith(RECEIVING_NIC)


@pytest.mark.soak
def test_a_nic_without_stamps_is_counted_and_its_journeys_are_whole(lab, tmp_path):
    run_in(lab, tmp_path, nodes=HOST_NODES, workload={"duration": "2s"}, hardware_stamps=True)
    report = report_of(tmp_path)
    assert report["journeys"]["complete"] > 100 and report["journeys"]["partial"] <= 1
    assert (
        sum("have no hardware stamp" in line and "it gives none" in line for line in report["missing"]) == 4
    )


@pytest.fixture
def used_nodes():
    return [SENDER, "host-b"]


@pytest.fixture
def serving(equipped_lab):
    equipped_lab.run("host-b", "traffic serve")
    yield equipped_lab
    stamps(equipped_lab, "setting", *OFF)


def with_or_without(remedy):
    return pytest.mark.parametrize("left_out", [None, remedy])


@contextmanager
def stamping(lab, folder, left_out=None):
    """With no capsules, whose own copying would hide a fault."""
    if left_out:
        load_core(lab, SENDER, edited("kmod/hardware.c", *REMEDIES[left_out]), "kvm")
    lab.load_modules([SENDER])
    with recording(lab, folder, {SENDER: f"{ON} --carry none"}) as run:
        yield run


@pytest.mark.soak
@on(IGB, *OTHERS)
@pytest.mark.timeout(1800)
def test_they_are_the_stamps_that_an_application_gets(serving, tmp_path):
    with stamping(serving, tmp_path) as run:
        assert [stamps(serving, kind, PEER, 10, 0)["errors"] for kind in ("udp", "tcp")] == [[], []]
        theirs = stamps(serving, "udp", PEER, 30, HARDWARE)
    for point, kind in (("nic.hardware_transmit", "errors"), ("nic.hardware_receive", "received")):
        assert run.at(SENDER, point)["c"].tolist()[-30:] == [hardware for _, hardware in theirs[kind]]
    assert run.counters(SENDER)["stamps_asked"] >= 18 and (run.trace.segments["duration_ns"] >= 0).all()


@pytest.mark.soak
@on(IGB)
@with_or_without("orphan")
def test_no_socket_gets_a_stamp_or_is_woken(serving, tmp_path, left_out):
    with stamping(serving, tmp_path, left_out) as run:
        found = [stamps(serving, kind, PEER, 20, 0) for kind in ("udp", "tcp")]
    assert left_out or len(run.at(SENDER, "nic.hardware_transmit")) >= 36
    assert [bool(each["errors"] or each["woken"]) for each in found] == [bool(left_out)] * 2


@pytest.mark.soak
@on(IGB)
@with_or_without("unclone")
def test_a_retransmission_does_not_inherit_our_request(serving, tmp_path, left_out):
    lose = "add table t; add chain t c { type filter hook input priority 0; }; add rule t c tcp dport 7000"
    serving.run("host-b", f"nft '{lose} tcp flags psh numgen inc mod 3 == 1 drop'")
    with stamping(serving, tmp_path, left_out) as run:
        found = stamps(serving, "tcp", PEER, 10, 0)
    assert run.journeys.retransmit.any() and bool(found["errors"]) == bool(left_out)


@pytest.mark.soak
@on(replace(IGB, vhost=False))  # vhost's batches have no socket
@with_or_without("orphan")
def test_a_guests_traffic_is_unchanged_and_its_tap_gets_nothing(serving, tmp_path, left_out):
    """No program reads a tap's error queue, so a probe counts what is put on any."""
    equip(serving, ["guest-a"])
    tracing = "cd /sys/kernel/debug/tracing"
    serving.run(
        SENDER, f"{tracing}; echo p:queued sock_queue_err_skb >>kprobe_events; echo 1 >events/kprobes/enable"
    )
    with stamping(serving, tmp_path, left_out) as run:
        serving.run("guest-a", f"traffic udp,{PEER},7000,20,64,1400 tcp,{PEER},7001,10,64,1400,30000")
    ending = "grep queued kprobe_profile; echo 0 >events/kprobes/enable; echo -:queued >>kprobe_events"
    queued = int(serving.run(SENDER, f"{tracing}; {ending}").split()[1])
    assert queued if left_out else not queued and len(run.at(SENDER, "nic.hardware_transmit")) >= 20


@pytest.mark.soak
@on(IGB)
@with_or_without("software")
def test_an_application_keeps_its_software_stamps(serving, tmp_path, left_out):
    with stamping(serving, tmp_path, left_out):
        found = stamps(serving, "udp", PEER, 20, SOFTWARE)["errors"]
    assert sum(bool(each and each[0]) for each in found) == (0 if left_out else 20)


@contextmanager
def ptp4l(lab):
    """It sends 32 times a second, and wants the stamp of each."""
    folder = cached(
        "lab/ptp4l",
        "bookworm",
        lambda to: unpack(["bookworm"], ["linuxptp"], to, ["./usr/sbin/ptp4l"]),
        keep=1,
    )
    lab.push(SENDER, folder / "usr/sbin/ptp4l", "/tmp/ptp4l")
    options = "--logSyncInterval -5 --logAnnounceInterval -2 --tx_timestamp_timeout 2000"
    with background(
        lab, SENDER, f"/tmp/ptp4l -m -2 -i eth0 {options}", ready="assuming the grand master role"
    ):
        yield


def skipped(lab):
    return int(lab.run(SENDER, "ethtool -S eth0 | grep tx_hwtstamp_skipped").split()[1])


@pytest.mark.soak
@on(IGB)
@with_or_without("yield")
def test_ptp4l_keeps_the_nics_one_slot_and_its_setting(serving, tmp_path, left_out):
    with ptp4l(serving):
        before = skipped(serving)
        with stamping(serving, tmp_path, left_out) as run:
            serving.run(SENDER, f"ping -q -f -w 8 {PEER}")
        assert (skipped(serving) > before) == bool(left_out) and stamps(serving, "setting") == PTP
    if not left_out:
        assert len(run.at(SENDER, "nic.hardware_receive")) > 100 and not run.counters(SENDER)["stamps_asked"]
        assert any("such as ptp4l" in line for line in report_of(tmp_path)["missing"])


@pytest.mark.soak
@on(IGB)
def test_a_ptp4l_that_starts_later_takes_over_and_its_setting_stays(serving, tmp_path):
    with stamping(serving, tmp_path) as run:
        serving.run(SENDER, f"ping -c 5 -i 0.1 {PEER}")
        with ptp4l(serving):
            before = skipped(serving)
            serving.run(SENDER, f"sleep 1; ping -q -f -w 4 {PEER}")
            assert skipped(serving) == before
    assert run.counters(SENDER)["stamps_asked"] == 5 and stamps(serving, "setting") == PTP


@pytest.mark.soak
@on(IGB)
@pytest.mark.parametrize(("victims", "after"), [("", OFF), ("$(pgrep -x tc-put-back)", ALL)])
def test_the_setting_is_put_back_after_a_kill(serving, victims, after):
    """The second case is without the remedy."""
    serving.load_modules([SENDER])
    start_recorder(serving, SENDER, ON)
    assert stamps(serving, "setting") == ALL
    ended = "while pgrep -x tc-put-back -r R,S,D >/dev/null; do sleep 0.1; done"
    serving.run(SENDER, f"kill -9 {victims} $(cat /tmp/recorder.pid); {ended}")
    assert stamps(serving, "setting") == after


@pytest.mark.soak
@on(IGB)
def test_a_clock_that_is_stepped_loses_only_the_stamps_around_that(serving, tmp_path):
    step = "import os, time; c = ~os.open('/dev/ptp0', os.O_RDWR) << 3 | 3"
    step += "; time.clock_settime(c, time.clock_gettime(c) - 1)"
    with stamping(serving, tmp_path) as run:
        serving.run(SENDER, f'ping -q -c 200 -i 0.02 {PEER} & sleep 1; python3 -IS -c "{step}"; wait')
    sent = run.trace.segments.query("segment == @SENDING_NIC")["duration_ns"]
    assert 180 <= len(sent) < 200 and sent.min() >= 0 and np.quantile(sent, 0.95) < 2e6
