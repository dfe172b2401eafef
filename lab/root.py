# SPDX-License-Identifier: MIT
"""The root file system that all nodes share, built once from Debian's packages."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from timecapsule.cache import cache_folder, cached, digest
from timecapsule.lab.config import LabError
from timecapsule.lab.progress import say

RECIPE = Path(__file__).with_name("build-root.sh")


def locate(program: str) -> str:
    """Also where only root's PATH would look."""
    if found := shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin"):
        return found
    raise LabError(f"{program}: not installed, and the lab needs it; run scripts/setup")


def require(*programs: str) -> None:
    for program in programs:
        locate(program)


@dataclass(frozen=True)
class Root:
    folder: Path

    @property
    def image(self) -> Path:
        return self.folder / "root.img"

    @property
    def boot(self) -> Path:
        return self.folder / "tree/boot"

    @property
    def early_modules(self) -> Path:
        return self.folder / "tree/early"

    def release(self, kernel: str) -> str:
        """The `uname -r` that Debian's meta-package stood for when the root was built."""
        return next(self.early_modules.glob(f"{kernel}.*")).name

    def headers(self, kernel: str) -> Path:
        """A KDIR for building modules outside the lab."""
        return self.folder / f"tree/usr/src/linux-headers-{self.release(kernel)}"

    def unpacked(self) -> Path:
        """All its files, for a compiler that this machine may not have."""

        def extract(folder: Path) -> None:
            command = [
                locate("fsck.erofs"),
                f"--extract={folder}/root",
                "--no-preserve-owner",
                str(self.image),
            ]
            subprocess.run(command, check=True)

        return cached("lab/unpacked", self.folder.name, extract, keep=1) / "root"


def find_root(suite: str = "bookworm") -> Root:
    return Root(cached("lab/root", digest(suite, RECIPE.read_bytes()), partial(_build, suite), keep=4))


def _build(suite: str, folder: Path) -> None:
    require("mmdebstrap", "mkfs.erofs", "xz")
    log = cache_folder("lab") / "root.log"
    say(f"building the root from Debian's {suite}, once; this takes a few minutes (log: {log})")
    with (
        log.open("w") as lines,
        subprocess.Popen(
            ["sh", RECIPE, suite, folder], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as build,
    ):
        assert build.stdout
        for line in build.stdout:
            lines.write(line)
            if line.startswith("I: ") and line.endswith("...\n"):
                say(f"root: {line[3:-4]}")
    if build.returncode:
        errors = re.findall(r"^E: (.*)", log.read_text(), re.MULTILINE)
        raise LabError(f"the lab's root could not be built: {errors[0] if errors else 'failed'}; see {log}")
    relocate_headers(folder / "tree")


def relocate_headers(tree: Path) -> None:
    """Debian's headers name /usr/src and /usr/lib outright; make them work where they are."""
    for headers in tree.glob("usr/src/linux-headers-*"):
        for link in headers.iterdir():
            if link.is_symlink() and (target := link.readlink()).is_absolute():
                link.unlink()
                link.symlink_to(os.path.relpath(tree / target.relative_to("/"), headers))
        if headers.name.endswith("-amd64"):
            makefile = headers / "Makefile"
            here = "$(realpath $(dir $(lastword $(MAKEFILE_LIST)))..)/"
            makefile.write_text(makefile.read_text().replace("/usr/src/", here))
