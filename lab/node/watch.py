#!/usr/bin/python3 -IS
# SPDX-License-Identifier: MIT
"""Watches a guest from its host. If the guest ends, says so on the host's console, with what is known of why.

watch qemu GUEST        first starts it, with the command on standard input, each word ended by a NUL
watch xl|libvirt GUEST

It returns once the guest is watched, and leaves a process that sleeps until the hypervisor has news.
lab-guest ends that process before it stops a guest on purpose.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

TRACING = "/sys/kernel/tracing"
INSTANCE = f"{TRACING}/instances/lab"
GENERAL = ("rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", *(f"r{number}" for number in range(8, 16)))
# Offsets in AMD's control block for a virtual machine, which the architecture fixes.
VMCB = {"rip": 0x578, "rflags": 0x570, "cs": 0x410, "cr0": 0x558, "cr2": 0x640, "cr3": 0x550, "cr4": 0x548}
VMCB |= {"efer": 0x4D0, "idt": 0x488, "idt_limit": 0x484, "gdt": 0x468, "tr": 0x498, "exit_event": 0x88}
VMCB |= {"nested_control": 0x90, "nested_cr3": 0xB0}
FRAME, PRESENT, LARGE = 0xFFFFFFFFFF000, 0x1, 0x80  # in an entry of a page table
WIDTHS = {"cs": 16, "idt_limit": 32}
REGISTER_LINES = ("CPU#", "RAX", "RSI", "R8 ", "R12", "RIP", "EAX", "ESI", "EIP", "CS ", "IDT", "CR0")
DEAD = ("shutdown", "internal-error", "guest-panicked", "io-error")

Ready = Callable[[], None]


def output(command: str) -> list[str]:
    done = subprocess.run(command, shell=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return [line for line in done.stdout.decode(errors="replace").splitlines() if line.strip()]


def append(path: str, text: str) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOCTTY)
    try:
        data = text.encode()
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)


def probe_triple_faults(layout: str) -> None:
    """KVM resets a vCPU that has triple-faulted before QEMU hears of it. A probe reads it just before."""
    if not layout or os.path.exists(INSTANCE):
        return
    size, number, registers = map(int, layout.split(":"))
    fields = [f"vcpu=+{number}(%di):u32"]
    fields += [f"{name}=+{at}(+{size}(%di)):x{WIDTHS.get(name, 64)}" for name, at in VMCB.items()]
    fields += [f"{name}=+{registers + 8 * index}(%di):x64" for index, name in enumerate(GENERAL)]
    # Just behind the call to ftrace, which is left to those who trace. An endbr64 may come before that.
    for offset in (5, 9):
        with suppress(OSError):
            place = f"kvm_amd:shutdown_interception+{offset}"
            place = place if os.path.exists("/sys/module/kvm_amd/initstate") else place.partition(":")[2]
            append(f"{TRACING}/kprobe_events", f"p:lab/triple_fault {place} {' '.join(fields)}\n")
            os.mkdir(INSTANCE)
            append(f"{INSTANCE}/buffer_size_kb", "8")
            append(f"{INSTANCE}/trace_options", "norecord-cmd")  # which would hook every switch of tasks
            append(f"{INSTANCE}/events/lab/triple_fault/enable", "1")
            return


def triple_faults() -> list[str]:
    """Those since the last call."""
    lines = []
    with suppress(OSError):
        with open(f"{INSTANCE}/trace") as trace:
            faults = [line.partition("vcpu=")[2].split() for line in trace if "vcpu=" in line]
        for vcpu, *registers in faults:
            lines.append(f"vCPU {vcpu} had a triple fault, after which KVM reset it. Its registers then:")
            lines += [" ".join(registers[at : at + 4]) for at in range(0, len(registers), 4)]
        open(f"{INSTANCE}/trace", "w").close()
    return lines


def kernel_notes() -> list[str]:
    """What the host's kernel said too quietly for the console."""
    return output("dmesg | grep -E 'segfault|traps:|Code:|] (kvm|SVM).*(vcpu|VMCB|exit)' | tail -n 8")


class Monitor:
    """A QMP connection that keeps the events which arrive between answers."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self.lines = connection, connection.makefile()
        self.pending: list[dict] = []

    def read(self) -> dict:
        if line := self.lines.readline():
            return json.loads(line)
        raise ConnectionError

    def ask(self, command: str, **arguments: str) -> Any:
        self.connection.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
        while "return" not in (message := self.read()) and "error" not in message:
            self.pending.append(message)
        return message.get("return", str(message))

    def human(self, command: str) -> str:
        return self.ask("human-monitor-command", **{"command-line": command})

    def events(self) -> Iterator[dict]:
        while True:
            yield self.pending.pop(0) if self.pending else self.read()


def page_walks(monitor: Monitor, fault: list[str]) -> Iterator[str]:
    """Whether the guest's memory explains a triple fault: its page tables' entries for two addresses."""
    registers = dict(word.split("=") for line in fault for word in line.split() if "=" in word)
    for name in ("rip", "cr2") if registers else ():
        address, entries = int(registers[name], 16), [int(registers["cr3"], 16)]
        for shift in (39, 30, 21, 12):
            at = (entries[-1] & FRAME) + 8 * (address >> shift & 511)
            read = monitor.human(f"xp /1gx {at:#x}").partition(": 0x")[2]
            entries.append(int(read or "0", 16))
            if not entries[-1] & PRESENT or entries[-1] & LARGE:
                break
        verdict = "mapped" if entries[-1] & PRESENT else "not mapped"
        yield f"{name} is {verdict} in the guest's memory now: {' '.join(map(hex, entries))}"


def watch_qemu(name: str, ready: Ready) -> list[str]:
    ours, theirs = socket.socketpair()
    command = sys.stdin.read().split("\0")[:-1]
    # Paused and not ended, it can still be asked for its registers.
    command += ["-action", "reboot=shutdown,shutdown=pause"]
    command += ["-chardev", f"socket,id=watch,fd={theirs.fileno()}", "-mon", "watch,mode=control"]
    messages = f"/run/lab/{name}.stderr"
    with theirs, open(messages, "w") as log:
        qemu = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[theirs.fileno()]
        )
    monitor, reason, started = Monitor(ours), "none given", False
    try:
        monitor.read()
        monitor.ask("qmp_capabilities")
        monitor.ask("query-status")  # answered only once the machine has been made
        ready()
        started = True
        for event in monitor.events():
            if event.get("event") == "SHUTDOWN":
                reason = event["data"]["reason"]
            if event.get("event") == "STOP" and (state := monitor.ask("query-status")["status"]) in DEAD:
                break
        fault, dump = triple_faults(), monitor.human("info registers -a").splitlines()
        registers = [*fault, *page_walks(monitor, fault)]
        registers += [line for line in dump if line.startswith(REGISTER_LINES)]
        what = f"its QEMU has stopped in the state {state}"
    except ConnectionError:
        status, registers = qemu.wait(), []
        what = f"its QEMU exited with status {status}"
        if status < 0:
            what = f"its QEMU was ended by signal {-status} ({signal.strsignal(-status)})"
    said = output(f"tail -n 30 {messages}")
    if not started:
        sys.exit("\n".join([f"{name}: {what}", *said]))
    return [
        f"{what}; reason for the shutdown: {reason}",
        *said,
        *kernel_notes(),
        *registers,
    ]


def news(*command: str) -> Iterator[str]:
    """The lines of a program that reports events. It ends with this process."""
    words = ["setpriv", "--pdeathsig", "KILL", "stdbuf", "-oL", *command]
    source = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert source.stdout
    yield from source.stdout
    source.wait()


def watch_xl(name: str, ready: Ready) -> list[str]:
    ready()
    for _ in news("xenstore-watch", "@releaseDomain"):
        listed = output(f"xl list -v {name} 2>/dev/null")
        if len(listed) < 2:
            return ["Xen no longer has its domain", *output(f"tail -n 10 /var/log/xen/xl-{name}.log")]
        _, domain, _, _, state, *_ = listed[1].split()
        if set(state) & set("scd"):
            what = "crashed" if "c" in state else "shut down" if "s" in state else "been destroyed"
            return [f"its domain has {what}", *listed, *output(f"xenctx -C {domain} | head -n 50")]
    return ["xenstore no longer tells of it"]


def watch_libvirt(name: str, ready: Ready) -> list[str]:
    ready()
    for event in news("virsh", "-k", "0", "event", name, "--event", "lifecycle", "--loop"):
        state = " ".join(output(f"virsh domstate --reason {name}"))
        if not state.startswith("running") and state != "paused (user)":
            log = output(f"cat /var/log/libvirt/*/{name}.log | grep -v '\\\\$' | tail -n 30")
            return [f"libvirt says {state}", event.strip(), *log, *triple_faults(), *kernel_notes()]
    return ["libvirt no longer tells of it"]


def main(kind: str, name: str) -> None:
    probe_triple_faults(os.environ.get("lab_vcpu_layout", ""))  # noqa: SIM112
    waiting, done = os.pipe()
    if os.fork():
        os.close(done)
        sys.exit(0 if os.read(waiting, 1) else 1)
    os.setsid()
    os.chdir("/")
    own = f"/run/lab/{name}.watch"

    def ready() -> None:
        with open(own, "w") as pid:
            print(os.getpid(), file=pid)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        for stream in (1, 2):
            os.dup2(os.open("/dev/console", os.O_WRONLY | os.O_NOCTTY), stream)
        os.write(done, b"!")

    first, *more = {"qemu": watch_qemu, "xl": watch_xl, "libvirt": watch_libvirt}[kind](name, ready)
    os.unlink(own)
    append("/dev/console", "\n".join([f"\nlab: {name} is gone: {first}", *more, ""]))


if __name__ == "__main__":
    main(*sys.argv[1:])
