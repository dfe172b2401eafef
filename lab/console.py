# SPDX-License-Identifier: MIT
"""Reads the nodes' consoles. A kernel's complaint or a guest's end fails whatever the lab was doing."""

import re
import time

from timecapsule.lab.config import NODES, GuestGone, LabHang, NodeFailed
from timecapsule.lab.state import State

FAULT = re.compile(
    r"(^|\] )WARNING: |\bUBSAN: |Invalid wait context|register non-static key"
    r"|\bBUG[: ]|\bOops\b|Kernel panic|general protection fault"
    r"|rcu.*detected (expedited )?stall|blocked for more than|unregister_netdevice: waiting"
    r"|hw csum failure|Out of memory: Kill|\(XEN\) .*(Panic|crashed|Xen WARN)"
    r"|lab: QEMU exited|lab: \S+ could not start",
    re.MULTILINE,
)
GONE = re.compile(r"lab: (guest-\w+) is gone: ")  # by node/watch.py, on the host's console
LINES_BEFORE, LINES_AFTER = 5, 70


def read_console(state: State, node: str) -> str:
    path = state.console(node)
    return path.read_text(errors="replace") if path.exists() else ""


def excerpt(text: str) -> str | None:
    """The first fault in a console's text, with the lines around it."""
    lines = [line for line in text.splitlines() if line.strip()]
    for index, line in enumerate(lines):
        if FAULT.search(line):
            return "\n".join(lines[max(0, index - LINES_BEFORE) : index + LINES_AFTER])
    return None


def _settled(state: State, node: str) -> str:
    """The console once it has stopped growing: an emulated serial port takes seconds over an oops."""
    text = read_console(state, node)
    for _ in range(20):
        time.sleep(0.5)
        before, text = text, read_console(state, node)
        if text == before:
            break
    return text


def check_consoles(state: State) -> None:
    for node in NODES:
        if FAULT.search(read_console(state, node)):
            fault = excerpt(_settled(state, node))
            raise NodeFailed(f"{node} failed; its console is in {state.console(node)}:\n{fault}")
    for node in NODES:
        if gone := GONE.search(read_console(state, node)):
            lines = _settled(state, node)[gone.end() :].splitlines()
            why = "\n".join([line for line in lines if line.strip()][: 2 * LINES_AFTER])
            raise GuestGone(f"{gone[1]} is gone, as {state.console(node)} has it: {why}")


def hang(state: State, node: str, what: str) -> LabHang:
    """The error for a node that does not answer. A fault on any console is the likelier cause."""
    check_consoles(state)
    tail = "\n".join(read_console(state, node).splitlines()[-20:])
    return LabHang(f"{node} hangs: {what}; its console is in {state.console(node)}:\n{tail}")
