# SPDX-License-Identifier: MIT
"""Studies on the lab."""

import json
import signal
import subprocess

import pytest

from tests.support.cli import COMMAND, HOSTS, NODES, left_behind, manifest_of, run_words, timecapsule
from tests.support.lab import KVM, LIBVIRT, XEN, on

DELAYED = "host-a: qdisc.enqueue → nic.transmit"
# The second run finds the step broken, as no other does.
DELAYS = """
[workload]
duration = "2s"

[[prepare]]
node = "host-a"
command = "echo >>/tmp/steps; [ $(wc -l </tmp/steps) != 2 ] && tc qdisc add dev eth0 root netem delay $delay"
undo = "tc qdisc del dev eth0 root || true"

[study]
vary = { delay = ["0ms", "40ms"] }
"""


def stopped_at(words, sign, line):
    """What the command says, when it gets a signal as it prints that line."""
    said = ""
    with subprocess.Popen([*COMMAND, *words], stderr=subprocess.PIPE, text=True) as command:
        for each in command.stderr:
            said += each
            if line in each:
                command.send_signal(sign)
    assert command.returncode in (128 + sign, -sign), said
    return said


def report_of(study):
    return json.loads((study / "report/report.json").read_text())


def test_a_study_outlives_a_failure_and_ctrl_c_and_finds_a_known_delay(lab, tmp_path):
    words, study = run_words(lab, tmp_path, HOSTS + DELAYS), tmp_path / "run"
    assert timecapsule(*words, "--dry-run").stdout.startswith("6 runs: 2 cells, 3 times each.")
    said = stopped_at(words, signal.SIGINT, "run 004 of 6")
    assert "run 002 failed: host-a: prepare step 1" in said and "makes the runs that are missing" in said
    first = manifest_of(study / "runs/003")
    assert first["status"] == "complete" and not left_behind(lab, ["host-a", "host-b"])
    assert "other experiments" in timecapsule(*words, "--set", "sample=2", status=1).stderr

    said = timecapsule(*words).stderr
    lab.run("host-a", "rm /tmp/steps")
    assert "with 4 runs to make" in said and manifest_of(study / "runs/003") == first
    assert [said.count(step) for step in ("checking", "loading", "probing")] == [1, 1, 1]
    assert manifest_of(study / "earlier/002.1")["status"] == "failed" and not left_behind(
        lab, ["host-a", "host-b"]
    )
    report = report_of(study)
    assert [cell["runs"] for cell in report["cells"]] == [3, 3]
    assert [one["device"] for one in report["setup"]["path"]] == ["br0", "eth0", "eth0", "br0"]
    moved, *others = (shift for shift in report["effects"][0]["moved"] if shift["percentile"] == "p50")
    # A later reply meets the client at another moment of its sending, which may move its wake-up a little.
    assert all(abs(shift["change_ns"]) < 2e6 for shift in others)
    # netem's timer fires late by what an emulated CPU takes to wake.
    assert moved["segment"] == DELAYED and 39.5e6 < moved["change_ns"] < 43e6


@pytest.mark.soak
def test_a_killed_study_goes_on_and_leaves_nothing_on_the_nodes(lab, tmp_path):
    background = '[[background]]\ncommand = "echo $word"\n[study]\nrepeats = 1\nvary.word = ["a;b", "$(c)"]\n'
    words = run_words(lab, tmp_path, f'{HOSTS}[workload]\nduration = "2s"\n{background}')
    stopped_at(words, signal.SIGKILL, "run 002 of 2")
    lab.each(lambda node: lab.run(node, "while [ -e /run/timecapsule.run ]; do sleep 1; done"))
    timecapsule(*words)
    assert {path.read_text() for path in tmp_path.glob("run/runs/*/workload/background-1.txt")} == {
        "a;b\n",
        "$(c)\n",
    }
    assert not left_behind(lab)


@pytest.mark.soak
def test_cells_may_trace_different_nodes(lab, tmp_path):
    study = "[study]\nrepeats = 1\nvary.nodes.host-b.trace = [true, false]\n"
    timecapsule(*run_words(lab, tmp_path, f'{HOSTS}[workload]\nduration = "2s"\n{study}'))
    assert sorted(len(list(run.glob("captures/*"))) for run in tmp_path.glob("run/runs/*")) == [1, 2]
    assert not left_behind(lab)


@pytest.mark.soak
@on(KVM, LIBVIRT, XEN)
def test_the_report_has_what_a_maintainer_asks_for(lab, tmp_path):
    timecapsule(
        *run_words(lab, tmp_path, f'{NODES}[workload]\nduration = "2s"\nrate = 40\n[study]\nrepeats = 2')
    )
    setup = report_of(tmp_path / "run")["setup"]
    host, (own, tap, bridge, nic, *_) = setup["nodes"]["host-a"], setup["path"]
    assert host["kernel build"] == lab.run("host-a", "cat /proc/version").strip() and host["CPU"]
    assert [one["node"] for one in setup["path"]] == ["guest-a", *["host-a"] * 3, *["host-b"] * 3, "guest-b"]
    assert (bridge["kind"], nic["rings"], nic["queues"]) == ("bridge", "RX 256, TX 256", "1")
    if lab.config.hypervisor == "xen":
        assert "4.17" in host["Xen"] and own["driver"].startswith("vif")
        return
    assert host["QEMU"] in lab.run("host-a", "qemu-system-x86_64 --version")
    assert tap["vhost"] == "on" and "EVENT_IDX" in own["virtio features"]
    assert host.get("libvirt") == (
        lab.run("host-a", "virsh --version").strip() if lab.config.libvirt else None
    )


@pytest.mark.soak
def test_the_tutorials_study_proves_its_fix(lab, tmp_path):
    timecapsule("lab", "run", "bufferbloat-fix", "-o", tmp_path)
    (effect,) = report_of(tmp_path)["effects"]
    assert effect["verdict"] == "faster"
    assert effect["moved"][0]["segment"] == "host-b: qdisc.enqueue → nic.transmit"


@pytest.mark.soak
@pytest.mark.timeout(1800)
def test_halves_of_one_cell_differ_in_at_most_one_study_of_ten(lab, tmp_path):
    """Ten times six repeats, made as one study. The first three of each are set against the last three."""
    timecapsule(
        *run_words(lab, tmp_path, f'{NODES}[workload]\nduration = "3s"\nrate = 50\n[study]\nrepeats = 60')
    )
    verdicts = []
    for first in range(1, 61, 6):
        halves = [f"--{'after' if at > 2 else 'before'}=repeat={first + at}" for at in range(6)]
        done = subprocess.run([*COMMAND, "compare", tmp_path / "run", *halves, "--json"], capture_output=True)
        verdicts.append(json.loads(done.stdout)["verdict"])
    assert verdicts.count("same") >= 9, verdicts
