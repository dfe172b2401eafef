# SPDX-License-Identifier: MIT
"""Kernel code that only tests load: the modules with an edit, an unusual NIC, and stalls."""

import shutil
import subprocess
from pathlib import Path

from tests.support.tracing import PROGRAMS
from timecapsule.cache import cached, digest
from timecapsule.lab.config import find_node
from timecapsule.lab.modules import SHIM, make_modules
from timecapsule.lab.supply import find_kernel
from timecapsule.sources import MODULE_FOLDERS, source_files

ROOT = Path(__file__).parents[2]


def _load(lab, node, names, files, make_arguments, parameters=""):
    kernel = find_kernel(lab.config.kernel_of(find_node(node)))

    def build(folder):
        source = folder / "source"
        for path, content in files.items():
            (source / path).parent.mkdir(parents=True, exist_ok=True)
            (source / path).write_bytes(content)
        make_modules(kernel, source, *make_arguments)
        for name in names:
            subprocess.run(["strip", "-g", "-o", folder / name, next(source.rglob(name))], check=True)
        shutil.rmtree(source)

    built = cached("lab/test-modules", digest(files, kernel.build, names), build, keep=32)
    for name in names:
        lab.push(node, built / name, f"/tmp/{name}")
        lab.run(node, f"insmod /tmp/{name} {parameters}")


def edited(path, *edits):
    """A source file with each (old, new) replaced. The old text must stand there once."""
    source = (ROOT / path).read_text()
    for old, new in edits:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return {path: source.encode()}


def load_core(lab, node, changed, *roles):
    """Load the core, and the modules of any roles, built with these files in place of their own."""
    files = source_files(*MODULE_FOLDERS) | changed
    names = ["timecapsule.ko", *(f"timecapsule_{role}.ko" for role in roles)]
    _load(lab, node, names, files, ["-f", "kmod/Makefile"])


def load_program(lab, node, name, parameters=""):
    """The module programs/NAME.c."""
    files = {f"{name}.c": (PROGRAMS / f"{name}.c").read_bytes(), "Kbuild": f"obj-m := {name}.o\n".encode()}
    files["Makefile"] = (SHIM / "Makefile").read_bytes()
    _load(lab, node, [f"{name}.ko"], files, [], parameters)


def load_nic(lab, node, parameters=""):
    """programs/nic.c, with its sending end as `near` here, and its other as `far` in the namespace `box`."""
    load_program(lab, node, "nic", parameters)
    lab.run(
        node,
        """set -e; ip netns add box; ip link set far netns box up; ip link set near up; ip link set upper up
        ip address add 10.7.0.1/24 dev near; ip -n box address add 10.7.0.2/24 dev far
        ip address add 10.8.0.1/24 dev upper; ip neighbour add 10.8.0.2 lladdr 2:0:0:0:0:9 dev upper
        ping -c 1 10.7.0.2""",
    )
