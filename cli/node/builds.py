# SPDX-License-Identifier: MIT
"""The static programs that run on the nodes. A wheel carries them, and a checkout builds them."""

import functools
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from timecapsule.cache import cached, digest
from timecapsule.errors import UserError
from timecapsule.sources import PROGRAMS, SOURCE, source_files

RECORDER = "timecapsule-recorder"
PROBE = "timecapsule-probe"


def first_error(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    signs = ("error", "cannot find", "undefined reference", "no such file")
    errors = (line for line in lines if any(sign in line.lower() for sign in signs))
    return next(errors, lines[-1] if lines else "no message")


def _build(folder: Path) -> None:
    wheel = "install a wheel, which carries it (docs/install.md)"
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise UserError(f"this copy has no recorder, and only x86-64 Linux can build one; {wheel}")
    cause = "no make"
    if shutil.which("make"):
        command = ["make", "-j4", "-C", str((SOURCE / "recorder").resolve()), f"BUILD={folder}"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if not done.returncode:
            return
        cause = first_error(done.stderr)
    raise UserError(
        f"cannot build the recorder ({cause}); it needs gcc, make, libpcap-dev and libxxhash-dev, "
        f"or else {wheel}"
    )


@functools.cache
def _program(name: str) -> Path:
    if (PROGRAMS / name).is_file():
        return PROGRAMS / name
    try:
        return cached("builds/programs", digest(source_files("recorder", "kmod")), _build, keep=4) / name
    except UserError:
        if installed := shutil.which(name):
            return Path(installed)
        raise


def recorder_program(given: Path | None = None) -> Path:
    if given and not given.is_file():
        raise UserError(f"{given}: no such recorder; build one with `make -C recorder`, or drop the key")
    return given or _program(RECORDER)


def probe_program(recorder: Path | None = None) -> Path:
    """Our own if there is one, since one beside a given recorder may be of an older release."""
    try:
        return _program(PROBE)
    except UserError:
        if recorder and recorder.with_name(PROBE).is_file():
            return recorder.with_name(PROBE)
        raise
