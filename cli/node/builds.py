# SPDX-License-Identifier: MIT
"""The static programs that run on the nodes, built on this machine from the sources in this package."""

import functools
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from timecapsule.cache import cached, digest
from timecapsule.cli.node.shell import NODE_FILES
from timecapsule.errors import UserError
from timecapsule.sources import SOURCE, source_files

RECORDER = "timecapsule-recorder"
PROBE = "timecapsule-probe"
BUILD_PACKAGES = "gcc make libpcap-dev libbpf-dev libelf-dev zlib1g-dev libxxhash-dev"


def first_error(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    errors = (line for line in lines if "error" in line.lower() or "cannot find" in line)
    return next(errors, lines[-1] if lines else "no message")


def _program(name: str, inputs: object, command: Callable[[Path], list[str]]) -> Path:
    def make(folder: Path) -> None:
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            cause = "this machine is not x86-64 Linux"
        elif not shutil.which(command(folder)[0]):
            cause = f"no {command(folder)[0]}"
        else:
            done = subprocess.run(command(folder), capture_output=True, text=True, errors="replace")
            if not done.returncode:
                return
            cause = first_error(done.stderr)
        raise UserError(f"cannot build {name} ({cause}); install {BUILD_PACKAGES}, or timecapsule-dkms")

    try:
        return cached(f"builds/{name}", digest(inputs), make, keep=4) / name
    except UserError:
        if installed := shutil.which(name):
            return Path(installed)
        raise


@functools.cache
def recorder_program(given: Path | None = None) -> Path:
    if given and not given.is_file():
        raise UserError(f"{given}: no such recorder; build one with `make -C recorder`, or drop the key")
    return given or _program(
        RECORDER,
        source_files("recorder", "kmod"),
        lambda folder: ["make", "-j4", "-C", str((SOURCE / "recorder").resolve()), f"BUILD={folder}"],
    )


@functools.cache
def probe_program(recorder: Path | None = None) -> Path:
    if recorder and recorder.with_name(PROBE).is_file():
        return recorder.with_name(PROBE)
    source = NODE_FILES / "probe.c"
    return _program(
        PROBE,
        source.read_bytes(),
        lambda folder: ["gcc", "-O2", "-static", "-s", "-o", str(folder / PROBE), str(source)],
    )
