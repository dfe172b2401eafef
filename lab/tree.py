# SPDX-License-Identifier: MIT
"""A kernel from a build tree: the folder in which `make` ran, or that `O=` named. The tree is only read."""

import shutil
from functools import partial
from pathlib import Path

from timecapsule.cache import cached, digest
from timecapsule.lab.config import LabError
from timecapsule.lab.progress import say
from timecapsule.lab.stage import call, modules_of, stage

RELEASE = "include/config/kernel.release"
PRODUCTS = ("vmlinux", RELEASE, "Module.symvers", "modules.order", "modules.builtin")


def config_of(tree: Path) -> Path:
    """The options with which it was last built, or else those with which it will be."""
    if not tree.is_dir():
        raise LabError(f"{tree}: no such folder; name the one in which the kernel was built")
    for config in (tree / "include/config/auto.conf", tree / ".config"):
        if config.is_file():
            return config
    raise LabError(f"{tree}: not a kernel's build tree, as it has no .config; name the folder with vmlinux")


def find_built(tree: Path) -> Path:
    """A staged kernel. Each build of the tree gets its own."""
    products = _built(tree, [tree / name for name in PRODUCTS])
    # The list has objects or modules, and may begin with where they are installed, by the kernel's age.
    listed = (tree / "modules.order").read_text().split()
    paths = [tree / (name if (tree / name).exists() else name.removeprefix("kernel/")) for name in listed]
    modules = _built(tree, [path.with_suffix(".ko") for path in paths])
    stamps = (f"{path} {path.stat().st_mtime_ns} {path.stat().st_size}" for path in (*products, *modules))
    return cached("lab/built", digest(*stamps), partial(_stage, tree, modules), keep=6)


def _built(tree: Path, paths: list[Path]) -> list[Path]:
    for path in paths:
        if not path.is_file():
            missing = path.relative_to(tree)
            raise LabError(f"{tree}: not a built kernel, as it has no {missing}; run `make vmlinux modules`")
    return paths


def _stage(tree: Path, modules: list[Path], folder: Path) -> None:
    release = (tree / RELEASE).read_text().strip()
    say(f"taking Linux {release} from {tree}")
    call("objcopy", "--strip-debug", tree / "vmlinux", folder / "vmlinux")
    target = modules_of(folder, release)
    target.mkdir(parents=True)
    names = [Path("kernel") / module.relative_to(tree) for module in modules]
    for module, name in zip(modules, names, strict=True):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        call("objcopy", "--strip-debug", module, target / name)
    (target / "modules.order").write_text("".join(f"{name}\n" for name in names))
    for builtin in tree.glob("modules.builtin*"):
        shutil.copy(builtin, target)
    stage(folder, release, tree / ".config")
