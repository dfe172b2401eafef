# SPDX-License-Identifier: MIT
"""Experiments on the lab, as on a cluster that we have never seen."""

import contextlib
import json
import shlex
import time

import pytest

from tests.support.cli import HOSTS, left_behind, manifest_of, reaching, run_words, timecapsule
from tests.support.lab import HOST_NODES, LIBVIRT, on, run_in
from timecapsule import load
from timecapsule.cli.node.shell import NodeLost
from timecapsule.cli.node.ssh import SshShell
from timecapsule.cli.node.survey import survey
from timecapsule.lab import LabConfig

SHORT = {"mode": "ping-pong", "duration": "2s", "rate": 50}
PLANTED_COST = """
nodes = { host-a = "host-a", host-b = "host-b" }
workload = { mode = "ping-pong", duration = "1s" }

[[background]]
client = "host-a"
server = "host-b"
command = "! grep -q '^recording 1' /proc/timecapsule/status || tc qdisc add dev eth0 root netem delay 50ms"
undo = "tc qdisc del dev eth0 root || true"
"""


def complete(run):
    """The journeys, of which at least 99% must be complete."""
    journeys = load(run).journeys
    assert len(journeys) > 40 and (journeys["status"] == "complete").mean() >= 0.99
    return journeys


@pytest.mark.soak
@on(LIBVIRT)
def test_init_finds_the_guests_and_its_file_runs_through_to_a_report(lab, tmp_path):
    text = timecapsule("init", "host-a", "host-b", "-F", lab.ssh_config, "-o", "-").stdout
    assert len(text.splitlines()) <= 15 and '{ host = "host-b", domain = "guest-b" }' in text
    words = run_words(lab, tmp_path, text.replace("10s", "2s"))

    assert "--arm eth0=last" in timecapsule(*words, "--dry-run").stdout
    assert not (tmp_path / "run").exists() and not left_behind(lab)

    timecapsule(*words)
    complete(tmp_path / "run")
    manifest = manifest_of(tmp_path / "run")
    host = manifest["nodes"]["host-a"]
    assert manifest["path_probe"]["passed"] and host["uplinks"] == ["eth0"]
    assert host["domains"][0]["uri"] == "qemu:///system"
    assert host["environment"]["net.core.netdev_budget"] == "300"
    assert (tmp_path / "run/report/report.html").exists()
    assert "holds a run already" in timecapsule(*words, status=1).stderr
    assert manifest_of(tmp_path / "run") == manifest and not left_behind(lab)


def test_guests_are_found_where_tun_is_built_in(lab):
    """As on Ubuntu. A built-in driver that has no parameters has no folder in /sys/module."""
    lab.run("host-a", "mount -t tmpfs none /sys/module")
    try:
        with contextlib.closing(SshShell("host-a", "host-a", lab.ssh_config, 60)) as shell:
            shell.connect()
            domains = survey(shell).domains
    finally:
        lab.run("host-a", "umount /sys/module")
    assert [(domain.name, domain.nics[0].device) for domain in domains] == [("guest-a", "tap-a")]


def test_the_default_workload_goes_on_after_a_loss(lab, tmp_path):
    """The options take the place of the file's keys."""
    lab.wire(loss=0.01)
    words = run_words(lab, tmp_path, f"path_probe = false\n{HOSTS}")
    words += ["--set", "workload.duration=6s", "--points", "fine", "--probe", "udp_rcv"]
    assert "udp_rcv" in timecapsule(*words, "--dry-run").stdout
    assert not (tmp_path / "run").exists() and not left_behind(lab, list(HOST_NODES))
    timecapsule(*words)
    result = json.loads((tmp_path / "run/report/report.json").read_text())["workload"]
    # sockperf leaves 0.45 s out. That none of 1,100 frames is lost has a chance of one in 60,000.
    assert result["dropped"] > 0 and result["valid_s"] > result["elapsed_s"] - 0.6 > 5
    points = set(load(tmp_path / "run").stamps["point"])
    assert "ip.built" in points and any("udp_rcv" in point for point in points)


def test_record_over_ssh(lab, tmp_path):
    words = ["record", "--ssh", "host-a", *reaching(lab), "icmp"]
    ping = ["--", "sh", "-c", f"ping -c 3 -i 0.2 {lab.address('host-b')}; exit 3"]
    assert "3 packets transmitted" in timecapsule(*words, *ping, cwd=tmp_path, status=3).stderr
    assert len(load(tmp_path / "host-a.tcap").journeys) == 6
    assert "host-a.tcap: it exists" in timecapsule(*words, cwd=tmp_path, status=1).stderr
    assert not left_behind(lab, ["host-a"])


def test_netperf_stands_beside_our_figures(lab, tmp_path):
    timecapsule(*run_words(lab, tmp_path, HOSTS + '[workload]\ntool = "netperf"\nduration = "2s"\n'))
    report = json.loads((tmp_path / "run/report/report.json").read_text())
    transactions = report["workload"]["transactions_per_s"] * 2
    assert len(complete(tmp_path / "run")) == pytest.approx(2 * transactions, rel=0.1)
    assert report["workload"]["latency_us"]["p50"] > 0


def test_a_one_way_workload_is_calibrated_both_ways(lab, tmp_path):
    workload = SHORT | {"mode": "throughput"}
    trace = load(run_in(lab, tmp_path, workload=workload, path_probe=False))
    assert (trace.journeys["status"] == "complete").sum() > 20
    assert "two-way" in set(trace.clocks["method"]) <= {"reference", "exact", "two-way"}
    assert 11110 not in set(trace.flows.loc[trace.journeys["flow"], "dport"])
    assert not left_behind(lab)


@on(LabConfig(nic="e1000e"))
@pytest.mark.soak
def test_a_nic_with_checksum_offload_and_a_host_without_debugfs(scratch_lab, tmp_path):
    scratch_lab.run("host-b", "umount -l /sys/kernel/debug")
    run = run_in(scratch_lab, tmp_path, workload=SHORT)
    assert sorted(load(run).clocks["method"]) == ["exact", "reference", "two-way", "two-way"]
    assert manifest_of(run)["path_probe"]["passed"]
    assert "# dropped messages = 0" in (run / "workload/client.txt").read_text()
    assert set(complete(run)["joined"]) == {"capsule"}


@pytest.mark.parametrize(
    ("mtu", "size", "passes"), [pytest.param(1400, 1372, True, marks=pytest.mark.soak), (1000, 972, False)]
)
def test_a_narrow_hop(lab, tmp_path, mtu, size, passes):
    """Each packet fills the hop. One narrower than the modules assume fails the probe."""
    lab.wire(mtu=mtu)
    run = run_in(lab, tmp_path, nodes=HOST_NODES, workload={"size": size, **SHORT})
    probe = manifest_of(run)["path_probe"]
    assert probe["passed"] == passes and (passes or "only without a capsule" in probe["reason"])
    assert "# dropped messages = 0" in (run / "workload/client.txt").read_text()
    assert set(complete(run)["joined"]) == {"key"}


def test_odd_text_background_load_and_undo(lab, tmp_path):
    odd = ["it's", '"$(echo no)" `echo no`', "a\nb; }", "é *"]
    run = run_in(
        lab,
        tmp_path,
        nodes=HOST_NODES,
        path_probe=False,
        prepare=[{"node": "host-a", "command": ["mkdir", f"/tmp/{odd[1]}"], "undo": "rmdir /tmp/*echo*"}],
        workload={"command": ["sh", "-c", 'sleep 4; printf "%s|" "$TIMECAPSULE_SERVER" "$@"', "sh", *odd]},
        background=[{"tool": "ping", "rate": 20, "start": "1s", "stop": "2s"}],
        during=lambda nodes: nodes["host-a"].run(f"test -d /tmp/{shlex.quote(odd[1])}"),
    )
    assert (run / "workload/client.txt").read_text() == "|".join([lab.address("host-b"), *odd, ""])
    assert "packets transmitted" in (run / "workload/background-1.txt").read_text()
    assert manifest_of(run)["background"][0]["start_s"] >= 1
    assert "echo" not in lab.run("host-a", "ls /tmp")


def test_the_flight_recorder_catches_one_pause_and_outlives_a_connection(lab, tmp_path):
    def disturb(nodes):
        with contextlib.suppress(NodeLost):
            nodes["host-a"].run("kill $PPID")  # the sshd that carries the run's connection
        time.sleep(7)
        lab.guest("guest-b", "pause")
        time.sleep(2)
        lab.guest("guest-b", "resume")

    workload = {"tool": "ping", "rate": 20, "duration": "20s"}
    run = run_in(lab, tmp_path, disturb, workload=workload, trigger="1s", keep="7s", path_probe=False)
    trace = load(run)
    # QEMU discards the one packet that it reads from the tap while the guest is paused.
    slowest = trace.journeys.query("status == 'complete'").nlargest(1, "total_ns").iloc[0]
    stamps = trace.stamps[trace.stamps["journey"] == slowest["journey"]]
    assert slowest["total_ns"] > 1.9e9
    assert set(stamps["node"]) == set(lab.nodes)
    assert len(trace.journeys) < 0.75 * 2 * 20 * 20
    assert "host-a: the connection was lost" in trace.manifest["notes"][0]
    assert trace.manifest["triggers"] and not left_behind(lab)


def test_overhead_finds_a_cost_that_is_planted(lab, tmp_path):
    """Requests are held for 50 ms, but only in the periods in which host-a records.

    What tracing itself costs, and the lab's noise, are each less than a round trip of a few milliseconds.
    """
    done = timecapsule(*run_words(lab, tmp_path, PLANTED_COST), "--overhead", "--pairs", 2)
    assert "Round trip added by tracing" in done.stdout
    row = manifest_of(tmp_path / "run")["overhead"]["percentiles"]["p50"]
    assert 100_000 < row["untraced_ns"] < 10e6
    assert row["added_ns"] == pytest.approx(50e6, abs=10e6)
    assert not left_behind(lab)


def test_doctor_load_top_and_unload(lab):
    node = ["--ssh", "host-a", *reaching(lab)]
    assert "host-a can be traced" in timecapsule("doctor", *node[:4]).stdout
    assert timecapsule("load", *node).stdout == "host-a: loaded timecapsule timecapsule_kvm\n"
    ping = lab.run("guest-a", f"ping -i 0.05 -w 300 {lab.address('host-b')} >/dev/null 2>&1 & echo $!")
    screens = timecapsule("top", "icmp", "-n", 2, *node).stdout
    lab.run("guest-a", f"kill {ping}")
    assert "tap.receive → qdisc.enqueue" in screens
    assert left_behind(lab) == ["timecapsule", "timecapsule_kvm"]
    timecapsule("unload", *node[:4])
    assert not left_behind(lab)
