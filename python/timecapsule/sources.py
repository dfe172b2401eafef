# SPDX-License-Identifier: MIT
"""Where the C sources are, in a checkout and in an installed package alike."""

from pathlib import Path

SOURCE = Path(__file__).with_name("source")
PROGRAMS = Path(__file__).with_name("programs")  # built from them by setup.py
MODULE_FOLDERS = ("kmod", "guest", "hypervisor")


def source_files(*folders: str) -> dict[str, bytes]:
    """What a build needs from these folders, by path."""
    paths = [SOURCE / "Kbuild", *(path for folder in folders for path in (SOURCE / folder).rglob("*"))]
    return {
        str(path.relative_to(SOURCE)): path.read_bytes()
        for path in sorted(paths)
        if path.name in ("Kbuild", "Makefile")
        or (path.suffix in (".c", ".h", ".sh") and not path.name.endswith(".mod.c"))
    }
