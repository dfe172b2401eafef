# SPDX-License-Identifier: MIT
"""Waits agree with the kernels' own accounts, and a guest's clock survives a save and restore."""

import json

import pytest

from tests.support.accounts import (
    assert_agrees_with_schedstat,
    assert_agrees_with_stolen_time,
    assert_new_epoch,
)
from tests.support.lab import KVM, XEN, on
from tests.support.tracing import equip, everywhere, recording

pytestmark = pytest.mark.soak


def ping(lab, count):
    lab.run("guest-a", f"ping -q -i 0.05 -c {count} {lab.address('guest-b')}", check=False)


def ping_past_a_busy_host(lab):
    """A real-time task makes waits that dwarf the scheduler's own work. A busy guest's vCPU waits too."""
    busy = [
        lab.start("host-b", "chrt --fifo 2 timeout 7 chrt --fifo 1 lab-fault spin 200 400 greedy"),
        lab.start("guest-b", "timeout 7 chrt --idle 0 sh -c 'while :; do :; done'"),
    ]
    ping(lab, 120)
    for each in busy:
        each.wait(60)


def save_and_restore(lab):
    lab.guest("guest-b", "save")
    lab.guest("guest-b", "restore")
    ping(lab, 30)


def schedstat(lab, reader):
    """Nanoseconds that host-b's vCPU and vhost threads were runnable, read by a task with this name.

    Nothing can preempt it, so no wait ends between its switch in the trace and its reading.
    """
    script = f"""cp /bin/grep /tmp/{reader}
        chrt --fifo 99 /tmp/{reader} -H . $(ps -eLo tid=,comm= |
            awk '/KVM|vhost-/ && !/awk/ {{ print "/proc/" $1 "/task/" $1 "/schedstat" }}')"""
    return {line.split("/")[2]: int(line.split()[1]) for line in lab.run("host-b", script).splitlines()}


@on(KVM)
def test_kvm(scratch_lab, tmp_path):
    lab = scratch_lab
    equip(lab)
    lab.load_modules()
    with recording(lab, tmp_path, everywhere(lab)) as run:
        before = schedstat(lab, "read-before")
        ping_past_a_busy_host(lab)
        (tmp_path / "schedstat.json").write_text(json.dumps([before, schedstat(lab, "read-after")]))
        save_and_restore(lab)
    for ours, theirs in assert_agrees_with_schedstat(run.trace, "greedy"):
        print(f"runnable for {ours / 1e6:.1f} ms, and {theirs / 1e6:.1f} ms by schedstat")
        assert theirs > 1e9
        assert ours == pytest.approx(theirs, rel=0.05)
    assert_new_epoch(run.trace)


@on(XEN)
def test_xen(scratch_lab, tmp_path):
    lab = scratch_lab
    equip(lab)
    lab.load_modules()
    # With this weight dom0 gets the CPU whenever its task spins, so the guest is kept waiting half the time.
    lab.run("host-b", "xl sched-credit -d 0 -w 8192")
    with recording(lab, tmp_path, everywhere(lab)) as run:
        tracer = lab.start("host-b", "xentrace -D -e 0x23000 -T 10 /tmp/xentrace")
        ping_past_a_busy_host(lab)
        tracer.wait(60)
        lab.pull("host-b", "/tmp/xentrace", run.path("host-b").with_suffix(".xentrace"))
        save_and_restore(lab)
    ours, theirs = assert_agrees_with_stolen_time(run.trace)
    print(f"runnable for {ours / 1e6:.1f} ms, and {theirs / 1e6:.1f} ms by stolen time")
    assert theirs > 1e9
    assert ours == pytest.approx(theirs, rel=0.05)
    assert_new_epoch(run.trace)
