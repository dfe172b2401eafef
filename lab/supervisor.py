# SPDX-License-Identifier: MIT
"""The one process that owns a running lab: the parent of its QEMUs, and the relay between them.

Nothing outlives its owner. The supervisor stops when its standard input closes, which happens however
the program that started it ends, unless it was told to `keep` running. The kernel kills the QEMUs if
the supervisor dies. All of them hold the lab's lock, so a free lock means that they are all gone.

Usage: python -m timecapsule.lab.supervisor LOCK_FD, with a Plan as a line of JSON on standard input.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypedDict

from timecapsule.lab.relay import Link, Wire
from timecapsule.lab.state import State


class Plan(TypedDict):
    commands: dict[str, list[str]]  # by host
    links: int


class Supervisor:
    def __init__(self, plan: Plan, lock: int) -> None:
        self.state = State()
        self.links = [Link() for _ in range(plan["links"])]
        self.ends: dict[tuple[int, int], socket.socket] = {}
        self.readers: dict[int, Callable[[], None]] = {sys.stdin.fileno(): sys.exit}
        self.children: list[subprocess.Popen[bytes]] = []
        self.plan, self.lock = plan, lock

    def start(self) -> None:
        self.listen(str(self.state.control), self.serve)
        for side, (host, command) in enumerate(self.plan["commands"].items()):
            for link in range(len(self.links)):
                self.listen(str(self.state.link(host, link)), partial(self.plug, link, side))
            with self.state.console(host).open("ab") as console:
                child = subprocess.Popen(
                    ["setpriv", "--pdeathsig", "KILL", *command],
                    stdin=subprocess.DEVNULL,
                    stdout=console,
                    stderr=console,
                    pass_fds=[self.lock],
                )
            self.children.append(child)
            self.state.pid(host).write_text(f"{child.pid}\n")
            exited = os.pidfd_open(child.pid)
            self.readers[exited] = partial(self.mourn, host, child, exited)

    def listen(self, path: str, accepted: Callable[[socket.socket], None]) -> None:
        listener = socket.create_server(path, family=socket.AF_UNIX)
        self.readers[listener.fileno()] = lambda: accepted(listener.accept()[0])

    def mourn(self, host: str, child: subprocess.Popen[bytes], exited: int) -> None:
        del self.readers[exited]
        with self.state.console(host).open("a") as console:
            console.write(f"\nlab: QEMU exited with status {child.wait()}\n")

    def plug(self, link: int, side: int, end: socket.socket) -> None:
        end.setblocking(False)
        self.ends[link, side] = end
        self.readers[end.fileno()] = partial(self.receive, link, side)

    def receive(self, link: int, side: int) -> None:
        try:
            data = self.ends[link, side].recv(1 << 18)
        except ConnectionError:
            data = b""
        if data:
            self.links[link].receive(side, data, time.monotonic())
        else:
            del self.readers[self.ends.pop((link, side)).fileno()]

    def serve(self, client: socket.socket) -> None:
        client.settimeout(1)
        try:
            with client, client.makefile() as lines:
                client.sendall(json.dumps(self.answer(json.loads(lines.readline()))).encode() + b"\n")
        except (OSError, ValueError):
            pass  # a client that was interrupted is no reason to end the lab

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        if request["do"] == "stop":
            sys.exit()
        if request["do"] == "keep":
            self.readers.pop(sys.stdin.fileno(), None)
            return {}
        try:
            return self.links[request["link"]].configure(Wire(**request["wire"]))
        except OSError as error:
            return {"error": f"{error.filename}: {error.strerror}; choose another file"}

    def transmit(self) -> list[int]:
        """Send what is due. Return the sockets that were full."""
        full = []
        for (link, side), end in self.ends.items():
            due = self.links[link].directions[1 - side].due
            try:
                if due:
                    del due[: end.send(due)]
            except BlockingIOError:
                pass
            except ConnectionError:
                due.clear()
            if due:
                full.append(end.fileno())
        return full

    def run(self) -> None:
        while True:
            now = time.monotonic()
            waits = [when - now for link in self.links if (when := link.release(now)) is not None]
            # Unlike poll and epoll, select takes a timeout finer than a millisecond.
            ready, _, _ = select.select(self.readers, self.transmit(), [], min(waits, default=None))
            for descriptor in ready:
                if descriptor in self.readers:
                    self.readers[descriptor]()


def main() -> None:
    # A new session is a scheduling group of its own, to which even a niced build elsewhere does not yield,
    # and every wait for a CPU shows as latency in the nodes. Only root may ask for more than an equal share.
    with suppress(OSError), open("/proc/self/autogroup", "w") as group:
        group.write("-10")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    supervisor = Supervisor(json.loads(sys.stdin.readline()), int(sys.argv[1]))
    try:
        supervisor.start()
        supervisor.run()
    finally:
        for child in supervisor.children:
            child.kill()
            child.wait()


if __name__ == "__main__":
    main()
