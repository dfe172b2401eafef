#!/usr/bin/python3 -IS
# SPDX-License-Identifier: MIT
"""Faults that come and go, for the scenarios. Each lasts LENGTH_MS, and begins every PERIOD_MS.

lab-fault spin LENGTH_MS PERIOD_MS NAME               keep the CPU busy, as a task of this name
lab-fault stop LENGTH_MS PERIOD_MS PID [COMMAND]      stop that process, and meanwhile run the command
"""

import os
import signal
import sys
import time
from collections.abc import Iterator


def ends(length: float, period: float) -> Iterator[float]:
    """Waits for each fault's beginning, and gives its end."""
    while True:
        time.sleep(period - time.monotonic() % period)
        yield time.monotonic() + length


def spin(length: float, period: float, name: str) -> None:
    with open("/proc/self/comm", "w") as comm:
        comm.write(name)
    for end in ends(length, period):
        while time.monotonic() < end:
            pass


def stop(length: float, period: float, pid: str, command: str = "") -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    for end in ends(length, period):
        try:
            os.kill(int(pid), signal.SIGSTOP)
            if command:
                os.system(command)
            time.sleep(max(0, end - time.monotonic()))
        finally:
            os.kill(int(pid), signal.SIGCONT)


if __name__ == "__main__":
    if len(sys.argv) < 5 or sys.argv[1] not in ("spin", "stop"):
        sys.exit(__doc__)
    length, period = (float(word) / 1000 for word in sys.argv[2:4])
    (spin if sys.argv[1] == "spin" else stop)(length, period, *sys.argv[4:])
