# SPDX-License-Identifier: MIT
"""Which QEMU runs the hosts.

Debian 12's can keep a stale translation of code that another CPU has just patched, as Linux does to switch a
tracepoint, and the host then dies with `Oops: int3`. So hosts with several CPUs get Debian 13's, which is
unpacked into the cache and runs from there on its own libraries. Only that one has an igb.
"""

import subprocess
import tempfile
from pathlib import Path

from timecapsule.cache import cached
from timecapsule.lab.config import LabConfig, LabError
from timecapsule.lab.progress import say
from timecapsule.lab.root import require

QEMU = "qemu-system-x86_64"
SUITE = "trixie"
LIBRARIES = "usr/lib/x86_64-linux-gnu"
FIRMWARE = ("usr/share/qemu", "usr/share/seabios")


def find_emulator(config: LabConfig) -> list[str]:
    """The start of its command line."""
    if config.host_cpus == 1 and config.nic != "igb":
        require(QEMU)
        return [QEMU]
    folder = cached("lab/emulator", SUITE, _unpack, keep=1)
    libraries = folder / LIBRARIES
    command = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, folder / "usr/bin" / QEMU]
    return [*map(str, command), *(word for path in FIRMWARE for word in ("-L", str(folder / path)))]


def _unpack(folder: Path) -> None:
    require("mmdebstrap", "tar")
    say(f"fetching the QEMU of Debian's {SUITE}, once")
    with tempfile.NamedTemporaryFile(dir=folder) as archive:
        fetch = [
            "mmdebstrap",
            "--quiet",
            "--variant=extract",
            "--include=qemu-system-x86",
            "--format=tar",
            SUITE,
        ]
        done = subprocess.run(fetch, stdout=archive, stderr=subprocess.PIPE, text=True)
        if done.returncode:
            raise LabError(f"QEMU could not be fetched from Debian's mirror: {done.stderr.strip()[-500:]}")
        wanted = [f"./{path}" for path in (LIBRARIES, f"usr/bin/{QEMU}", *FIRMWARE)]
        subprocess.run(["tar", "-xf", archive.name, "-C", folder, *wanted], check=True)
