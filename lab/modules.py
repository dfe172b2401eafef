# SPDX-License-Identifier: MIT
"""Builds our modules for the lab's kernels, on this machine: compiling under emulation takes minutes."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from timecapsule.cache import cached, digest
from timecapsule.lab.config import LabError
from timecapsule.lab.needs import read_options
from timecapsule.lab.progress import say
from timecapsule.lab.root import require
from timecapsule.lab.supply import Kernel
from timecapsule.sources import MODULE_FOLDERS, SOURCE, source_files

SHIM = Path(__file__).with_name("igb")
# In namespaces of its own, where any user may mount and change the root. $1 is the root, $2 becomes its /tmp.
ENTER = """root=$1; mount --bind "$2" "$root/tmp"; shift 2
    mount --rbind /dev "$root/dev"; mount --rbind /proc "$root/proc"
    exec unshare --root="$root" --wd=/tmp /usr/bin/env -i PATH=/usr/bin:/bin "$@" """


def build_modules(kernels: Iterable[Kernel]) -> Path:
    """Return a folder with RELEASE/*.ko for each of the kernels, built from the sources as they are now."""
    key = digest(source_files(*MODULE_FOLDERS))
    builds = {
        kernel.release: cached("lab/modules", digest(key, kernel.build), partial(_build, kernel), keep=16)
        for kernel in sorted(kernels, key=lambda kernel: kernel.release)
    }

    def gather(folder: Path) -> None:
        for release, build in builds.items():
            shutil.copytree(build, folder / release)

    return cached("lab/module-sets", digest(*(build.name for build in builds.values())), gather, keep=16)


def compile_modules(kernel: Kernel, folder: Path, *settings: str) -> list[Path]:
    """Build in an empty folder, with these settings for `make`. Returns the modules."""
    for part in MODULE_FOLDERS:
        shutil.copytree(SOURCE / part, folder / part)
    shutil.copy(SOURCE / "Kbuild", folder)
    make_modules(kernel, folder, "-f", "kmod/Makefile", "BUILD=build", *settings)
    return sorted(folder.glob("build/*.ko"))


def build_shim(kernel: Kernel) -> Path:
    """The module that makes the emulated igb stamp all that it receives."""

    def build(folder: Path) -> None:
        shutil.copytree(SHIM, folder, dirs_exist_ok=True)
        make_modules(kernel, folder)

    sources = (path.read_bytes() for path in sorted(SHIM.iterdir()))
    return cached("lab/shim", digest(kernel.build, *sources), build, keep=8) / "shim.ko"


def make_modules(kernel: Kernel, folder: Path, *words: str) -> None:
    """Run the folder's Makefile with KDIR set, and with the kernel's own compiler."""
    if kernel.root:
        chroot = kernel.root.unpacked()
        kernel = replace(kernel, chroot=chroot, headers=chroot / "usr/src" / kernel.headers.name)
    require("make", "unshare" if kernel.chroot else "gcc")
    command = ["make", "-s", f"-j{os.cpu_count()}", *words]
    if kernel.chroot:
        enter = ["unshare", "--map-root-user", "--mount", "sh", "-ec", ENTER, "sh", str(kernel.chroot)]
        command = [*enter, str(folder), *command, f"KDIR=/{kernel.headers.relative_to(kernel.chroot)}"]
    else:
        command += [f"KDIR={kernel.headers}", *_toolchain(kernel)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    said = done.stderr.strip()
    if done.returncode and said.startswith(("unshare:", "mount:")):
        cause = said.splitlines()[0]
        raise LabError(f"cannot enter the compiler's folder ({cause}); allow user namespaces on this machine")
    if done.returncode:
        raise LabError(f"the modules do not build for Linux {kernel.release}:\n{said[-4000:]}")


def _toolchain(kernel: Kernel) -> list[str]:
    options = read_options(kernel.config)
    return ["LLVM=1"] if "LD_IS_LLD" in options else ["CC=clang"] if "CC_IS_CLANG" in options else []


def _build(kernel: Kernel, folder: Path) -> None:
    require("strip")
    say(f"building the modules for Linux {kernel.release}")
    with tempfile.TemporaryDirectory() as build:
        for module in compile_modules(kernel, Path(build)):
            subprocess.run(["strip", "--strip-debug", "-o", folder / module.name, module], check=True)
