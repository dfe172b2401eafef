# SPDX-License-Identifier: MIT
"""The lab itself: its nodes are real, its faults are loud, and it leaves nothing behind."""

import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.lab import KVM, XEN, on
from timecapsule.lab import Lab, LabError, take_down
from timecapsule.lab.state import State

LAB = [sys.executable, "-m", "timecapsule.cli.main", "lab"]


@pytest.fixture
def no_lab(labs):
    if labs.lab is None and State().is_up():
        labs.get(KVM)  # refused, unless it is one that tests may use
    labs.discard()


def lab_command(*words):
    return subprocess.run([*LAB, *words], capture_output=True, text=True)


def watch_processes(state):
    """Descriptors that become readable when the QEMUs and their parent have ended."""
    qemus = [int(state.pid(host).read_text()) for host in ("host-a", "host-b")]
    supervisor = int(Path(f"/proc/{qemus[0]}/stat").read_text().rpartition(")")[2].split()[1])
    return supervisor, [os.pidfd_open(pid) for pid in (supervisor, *qemus)]


def assert_all_end(processes):
    for process in processes:
        assert select.select([process], [], [], 30)[0]
        os.close(process)
    assert not State().is_up()


@on(KVM, XEN)
def test_nodes_run_the_kernel_and_hypervisor_asked_for(lab):
    for node in lab.nodes:
        name, release = lab.run(node, "uname -nr").split()
        assert name == node and release.startswith(f"{lab.config.kernel}.")
    if lab.config.hypervisor == "xen":
        assert f"xen_scheduler          : {lab.config.scheduler}\n" in lab.run("host-a", "xl info")
        assert lab.run("guest-a", "cat /sys/hypervisor/guest_type") == "PV\n"
    else:
        assert "vhost-" in lab.run("host-a", "ps -eLo comm")
        assert "kvm-clock" in lab.run(
            "guest-a", "cat /sys/devices/system/clocksource/*/available_clocksource"
        )
    lab.wire()
    lab.run("guest-a", f"ping -c 1 {lab.address('guest-b')} && ping -c 1 {lab.address('guest-b', ipv6=True)}")
    assert lab.wire()["forwarded"] >= 4


def test_the_wire_changes_while_the_lab_runs(lab):
    def arrives(size):
        return "1 received" in lab.run("guest-a", f"ping -c 1 -W 1 -s {size} 10.0.0.12", check=False)

    assert lab_command("wire", "--mtu", "1400").returncode == 0
    assert (arrives(1372), arrives(1373)) == (True, False)
    assert "1 too_long" in lab_command("wire").stdout
    assert arrives(1373)


def test_ssh_passes_on_output_and_status_and_a_second_lab_is_refused(lab, monkeypatch, tmp_path):
    second = lab_command("up")
    assert (second.returncode, second.stderr.count("\n")) == (1, 1)
    assert "already up" in second.stderr
    monkeypatch.delenv("TIMECAPSULE_LAB_SHARED", raising=False)
    assert "`timecapsule lab down`" in lab_command("run", "quiet", "--kernel", "6.12", "-o", tmp_path).stderr
    done = lab_command("ssh", "guest-b", "--", "uname -n; exit 3")
    assert (done.stdout, done.returncode) == ("guest-b\n", 3)


@pytest.mark.soak
@pytest.mark.kills_a_node
def test_a_hang_and_a_panic_fail_with_the_console(scratch_lab):
    scratch_lab.guest("guest-a", "pause")
    with pytest.raises(LabError, match="guest-a hangs"):
        scratch_lab.run("guest-a", "true", timeout=1)
    with pytest.raises(LabError, match=r"(?s)guest-b failed.*Kernel panic.*Call Trace"):
        scratch_lab.run("guest-b", "echo c >/proc/sysrq-trigger", timeout=3)
    assert "Kernel panic" in lab_command("status").stderr


@pytest.mark.soak
def test_up_outlives_its_command_and_down_ends_everything(no_lab):
    assert lab_command("up").returncode == 0
    try:
        _, processes = watch_processes(State())
        assert Lab.attach().run("guest-a", "echo alive") == "alive\n"
        assert lab_command("down").returncode == 0
        assert_all_end(processes)
    finally:
        take_down()
    assert "no lab is up" in lab_command("ssh", "host-a").stderr


@pytest.mark.soak
@pytest.mark.parametrize(
    ("victim", "sign"), [("command", "INT"), ("command", "KILL"), ("supervisor", "KILL")]
)
def test_an_interrupted_boot_leaves_no_process(no_lab, victim, sign):
    state = State()
    state.clear()
    # These arguments have no snapshot, so the boot lasts long enough.
    with subprocess.Popen([*LAB, "up", "--kernel-args", "interrupted"], stderr=subprocess.PIPE) as command:
        while not state.monitor("host-b").exists():
            assert command.poll() is None
            time.sleep(0.05)
        supervisor, processes = watch_processes(state)
        os.kill(command.pid if victim == "command" else supervisor, signal.Signals[f"SIG{sign}"])
        assert b"Traceback" not in command.communicate()[1]
    assert command.returncode != 0
    assert_all_end(processes)


@pytest.mark.soak
@pytest.mark.parametrize(("crashes", "status"), [(1, 0), (2, 1)])
def test_a_crash_during_the_boot_is_shown_and_forgiven_once(no_lab, crashes, status):
    left, said = crashes, ""
    try:
        with subprocess.Popen([*LAB, "up"], stderr=subprocess.PIPE, text=True) as command:
            for line in command.stderr:
                said += line
                if left and line.startswith("lab: host-b: "):
                    left -= 1
                    with State().console("guest-a").open("a") as console:
                        console.write("Kernel panic - planted\n")
    finally:
        take_down()
    assert (command.returncode, said.count("planted"), said.count("once more")) == (status, crashes, 1)
