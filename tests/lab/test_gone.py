# SPDX-License-Identifier: MIT
"""A guest that ends unasked fails the lab, with the reason. One that is stopped on purpose does not."""

import re
import time

import pytest

from tests.support.cli import timecapsule
from tests.support.lab import KVM, LIBVIRT, XEN, on
from timecapsule.lab.config import GuestGone

# Linux's last resort for a reboot: it loads an empty table of interrupts, and runs int3.
TRIPLE_FAULT = "echo triple >/sys/kernel/reboot/type; echo b >/proc/sysrq-trigger"


def why_gone(lab, node, command):
    lab.check()
    with lab.start(node, command) as started:
        try:
            with pytest.raises(GuestGone) as gone:
                for _ in range(600):
                    lab.check()
                    time.sleep(0.1)
        finally:
            started.kill()
    return str(gone.value)


@pytest.mark.kills_a_node
def test_a_killed_qemu(scratch_lab):
    why = why_gone(scratch_lab, "host-b", "kill -KILL $(cat /run/lab/guest-b.pid)")
    assert why.startswith("guest-b is gone") and "ended by signal 9" in why
    assert "guest-b is gone" in timecapsule("lab", "status", status=1).stderr


@pytest.mark.kills_a_node
@on(soak=(KVM, LIBVIRT))
def test_a_triple_fault(scratch_lab):
    symbols = scratch_lab.run("guest-a", "grep -A 1 ' native_machine_emergency_restart$' /proc/kallsyms")
    start, end = (int(line.split()[0], 16) for line in symbols.splitlines())
    why = why_gone(scratch_lab, "guest-a", TRIPLE_FAULT)
    assert why.startswith("guest-a is gone") and "vCPU 0 had a triple fault" in why
    assert start <= int(re.search(r"\brip=(\w+)", why)[1], 16) < end
    assert " idt_limit=0x0 " in why.replace("\n", " ")
    if not scratch_lab.config.libvirt:
        assert "guest-reset" in why and "CPU#0" in why and "rip is mapped" in why


@pytest.mark.soak
@pytest.mark.kills_a_node
def test_a_segfault_that_the_console_hides(scratch_lab):
    scratch_lab.run("host-a", "python3 -c 'import ctypes; ctypes.string_at(0)'", check=False)
    why = why_gone(scratch_lab, "host-a", "kill -SEGV $(cat /run/lab/guest-a.pid)")
    assert "ended by signal 11" in why and "segfault at 0" in why


@pytest.mark.soak
@pytest.mark.kills_a_node
@pytest.mark.parametrize(
    ("lab_config", "node", "command", "words"),
    [
        (XEN, "host-a", "xl destroy guest-a", "Xen no longer has its domain|has been destroyed"),
        (XEN, "guest-a", "echo b >/proc/sysrq-trigger", "(?s)has shut down.*rip:"),
        (LIBVIRT, "host-a", "kill -KILL $(cat /run/libvirt/qemu/guest-a.pid)", r"shut off \(crashed\)"),
    ],
    ids=["xen-destroyed", "xen-rebooted", "libvirt-killed"],
)
def test_under_other_managers(scratch_lab, node, command, words):
    why = why_gone(scratch_lab, node, command)
    assert why.startswith("guest-a is gone") and re.search(words, why), why


@pytest.mark.kills_a_node
@on(soak=(KVM, XEN, LIBVIRT))
def test_an_end_on_purpose_is_no_fault_and_the_watch_goes_on(scratch_lab):
    lab = scratch_lab
    for action in ("pause", "resume", "save", "restore"):
        lab.guest("guest-a", action)
    lab.stop_guest("guest-b")
    assert lab.run("guest-a", "echo alive") == "alive\n"
    assert why_gone(lab, "guest-a", "echo b >/proc/sysrq-trigger").startswith("guest-a is gone")


@pytest.mark.soak
def test_the_watcher_sleeps(lab):
    switches = "grep ctxt_switches /proc/$(cat /run/lab/guest-a.watch)/status"
    before = lab.run("host-a", switches)
    lab.run("guest-a", f"ping -c 3 {lab.address('guest-b')}")
    assert lab.run("host-a", switches) == before
