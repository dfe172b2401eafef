# SPDX-License-Identifier: MIT
"""Finds a kernel by its name or folder, and makes whatever of it the cache does not have yet."""

from dataclasses import dataclass
from pathlib import Path

from timecapsule.lab.config import LabConfig, LabError
from timecapsule.lab.debug import find_debug_tree
from timecapsule.lab.kernels import KERNELS
from timecapsule.lab.needs import read_options, unmet
from timecapsule.lab.packaged import find_packaged
from timecapsule.lab.root import Root, find_root
from timecapsule.lab.tree import config_of, find_built


@dataclass(frozen=True)
class Kernel:
    release: str
    build: str  # differs between two builds of one release
    vmlinux: Path
    config: Path
    headers: Path  # a KDIR
    early_modules: Path  # holds RELEASE/*.ko
    disk: Path | None = None  # with its modules, unless the root has them
    chroot: Path | None = None  # with its compiler and its headers, unless this machine's compiler will do
    root: Root | None = None  # to be unpacked as that, when modules are first built


def find_kernel(name: str, lab: LabConfig | None = None) -> Kernel:
    """With `lab`, a build tree that could not boot there is refused."""
    named = KERNELS.get(name)
    if named and named.origin == "root":
        root = find_root(lab.suite if lab else "bookworm")
        release = root.release(name)
        vmlinux, config = (root.boot / f"{file}-{release}" for file in ("vmlinux", "config"))
        newer = root if lab and lab.suite != "bookworm" else None
        return Kernel(release, release, vmlinux, config, root.headers(name), root.early_modules, root=newer)
    if named and named.origin == "packages":
        folder = find_packaged(named)
        (headers,) = folder.glob(f"chroot/usr/src/linux-headers-*-{named.flavour}")
        return _staged(folder, headers, folder / "chroot")
    if named and lab and lab.hypervisor == "xen":
        raise LabError(f"the {name} kernel cannot run on Xen, whose PV guests have no KASAN; choose another")
    tree = find_debug_tree(named) if named else Path(name)
    options = read_options(config_of(tree))
    if lab and (settings := unmet(options, lab)):
        raise LabError(f"{tree}: the lab cannot boot this kernel; build it with {' '.join(settings)}")
    return _staged(find_built(tree), tree)


def _staged(folder: Path, headers: Path, chroot: Path | None = None) -> Kernel:
    release = (folder / "release").read_text()
    files = (folder / "vmlinux", folder / "config", headers, folder / "early", folder / "disk.img")
    return Kernel(release, f"{release} {folder.name}", *files, chroot)


def find_kernels(lab: LabConfig) -> dict[str, Kernel]:
    """Those of a lab, by side."""
    kernels = {host.side: find_kernel(lab.kernel_of(host), lab) for host in lab.host_nodes}
    if len({kernel.release for kernel in kernels.values()}) < len(
        {kernel.build for kernel in kernels.values()}
    ):
        raise LabError(
            f"{lab.kernel} and {lab.kernel_b} are both Linux {kernels['a'].release}, and modules are found by"
            " that name; build one with another CONFIG_LOCALVERSION"
        )
    return {str(side): kernel for side, kernel in kernels.items()}
