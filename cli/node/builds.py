# SPDX-License-Identifier: MIT
"""The sources that this package carries, and the static programs built from them on this machine."""

import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from timecapsule.cli.node.shell import NODE_FILES
from timecapsule.errors import UserError
from timecapsule.sources import SOURCE

MODULE_FOLDERS = ("kmod", "guest", "hypervisor")
RECORDER = "timecapsule-recorder"
PROBE = "timecapsule-probe"
BUILD_PACKAGES = "gcc make libpcap-dev libbpf-dev libelf-dev zlib1g-dev libxxhash-dev"


def source_files(*folders: str) -> dict[str, bytes]:
    paths = [SOURCE / "Kbuild", *(path for folder in folders for path in (SOURCE / folder).rglob("*"))]
    return {
        str(path.relative_to(SOURCE)): path.read_bytes()
        for path in sorted(paths)
        if path.name in ("Kbuild", "Makefile")
        or (path.suffix in (".c", ".h", ".sh") and not path.name.endswith(".mod.c"))
    }


def cached(name: str, inputs: object, make: Callable[[Path], None]) -> Path:
    """The folder that `make` filled for these inputs, now or in an earlier run."""
    folder = cache_folder(name, inputs)
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            fresh = Path(scratch, "build")
            fresh.mkdir()
            make(fresh)
            try:
                fresh.rename(folder)
            except OSError:
                if not folder.exists():  # else another run was quicker
                    raise
    return folder


def cache_folder(name: str, inputs: object) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return (
        home / "timecapsule" / "builds" / f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"
    )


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
        return cached(name, inputs, make) / name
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
