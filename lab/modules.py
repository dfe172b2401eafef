# SPDX-License-Identifier: MIT
"""Builds our modules for the lab's kernels, on this machine: compiling under emulation takes minutes."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from .cache import cached, digest
from .config import Kernel, LabError
from .progress import say
from .root import Root, find_root, require

SOURCE = Path(__file__).parent.parent / "source"


def build_modules(kernels: Iterable[Kernel]) -> Path:
    """Return a folder with RELEASE/*.ko for each of the kernels, built from the sources as they are now."""
    root = find_root()
    sources = [path for part in ("kmod", "guest", "hypervisor") for path in (SOURCE / part).rglob("*")]
    key = digest(*(path.read_bytes() for path in (SOURCE / "Kbuild", *sorted(sources)) if path.is_file()))
    builds = {
        root.release(kernel): cached(
            "modules", digest(key, root.release(kernel)), partial(_build, root, kernel), keep=16
        )
        for kernel in sorted(kernels)
    }

    def gather(folder: Path) -> None:
        for release, build in builds.items():
            shutil.copytree(build, folder / release)

    return cached("module-sets", digest(key, *builds), gather, keep=16)


def _build(root: Root, kernel: Kernel, folder: Path) -> None:
    require("make", "gcc-12", "strip")
    say(f"building the modules for Linux {root.release(kernel)}")
    with tempfile.TemporaryDirectory() as build:
        command = ["make", "-s", f"-j{os.cpu_count()}", "-f", "kmod/Makefile"]
        command += [f"KDIR={root.headers(kernel)}", f"BUILD={build}"]
        done = subprocess.run(command, cwd=SOURCE, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise LabError(f"the modules do not build for Linux {kernel}:\n{done.stderr.strip()[-4000:]}")
        for module in Path(build).glob("*.ko"):
            subprocess.run(["strip", "--strip-debug", "-o", folder / module.name, module], check=True)
