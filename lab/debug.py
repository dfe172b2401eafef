# SPDX-License-Identifier: MIT
"""Builds the `debug` kernel from Debian's source package, with the options of debug.config."""

import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

from timecapsule.cache import cache_folder, cached, digest
from timecapsule.lab.config import LabError
from timecapsule.lab.debian import unpack
from timecapsule.lab.kernels import Named
from timecapsule.lab.progress import say
from timecapsule.lab.root import require

OPTIONS = Path(__file__).with_name("debug.config")


def find_debug_tree(named: Named) -> Path:
    wanted = [line for line in OPTIONS.read_text().splitlines() if line.startswith("CONFIG_")]
    return cached(
        "lab/debug-tree", digest(*named.suites, *sorted(wanted)), partial(_build, named, wanted), keep=1
    )


def _build(named: Named, wanted: list[str], tree: Path) -> None:
    require("make", "gcc", "flex", "bison", "bc", "pahole", "xz")
    log = cache_folder("lab") / "debug.log"
    say(f"building the debug kernel, once; this takes half an hour on two CPUs (log: {log})")
    log.write_text("")

    def run(*command: str | Path) -> None:
        with log.open("a") as lines:
            if subprocess.run(command, cwd=tree, stdout=lines, stderr=lines).returncode:
                raise LabError(f"the debug kernel could not be built: {command[0]} failed; see {log}")

    package = tree / "package"
    package.mkdir()
    unpack(named.suites, ["linux-source"], package, ["./usr/src"])
    (source,) = package.glob("usr/src/linux-source-*.tar.xz")
    run("tar", "-xf", source, "--strip-components=1", "--no-same-owner")
    shutil.rmtree(package)
    run("make", f"KCONFIG_ALLCONFIG={OPTIONS}", "allnoconfig")
    if lost := sorted(set(wanted) - set((tree / ".config").read_text().splitlines())):
        raise LabError(f"{source.name} does not take {', '.join(lost)}; mend {OPTIONS}")
    run("make", f"-j{os.cpu_count()}", "vmlinux", "modules")
