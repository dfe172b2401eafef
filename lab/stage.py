# SPDX-License-Identifier: MIT
"""Makes a kernel that is not in the root ready to boot.

Its files go on a disk of their own, which each node lays over the root. Beside that disk are what is
needed before it can be mounted: `vmlinux`, and the modules in `early`.
"""

import shutil
import subprocess
from pathlib import Path

from timecapsule.lab.config import LabError
from timecapsule.lab.root import locate

EARLY_MODULES = ("virtio_pci", "virtio_blk", "xen-blkfront", "crc32c_generic", "erofs", "overlay")


def modules_of(folder: Path, release: str) -> Path:
    """Where `stage` expects the kernel's modules, uncompressed."""
    return folder / "disk/usr/lib/modules" / release


def stage(folder: Path, release: str, config: Path) -> None:
    """`folder` holds `vmlinux` and the modules."""
    disk = folder / "disk"
    (disk / "boot").mkdir()
    (disk / f"boot/vmlinux-{release}").hardlink_to(folder / "vmlinux")
    shutil.copy(shutil.copy(config, folder / "config"), disk / f"boot/config-{release}")
    (folder / "release").write_text(release)
    call("depmod", "-C", "/dev/null", "-b", disk / "usr", release)

    modprobe = [locate("modprobe"), "-C", "/dev/null", "-d", str(disk / "usr"), "-S", release]
    # It fails for those that this kernel has no need of, and lists the others all the same.
    listed = subprocess.run(
        [*modprobe, "-a", "--show-depends", *EARLY_MODULES], capture_output=True, text=True
    )
    paths = [
        line.removeprefix("insmod ") for line in listed.stdout.splitlines() if line.startswith("insmod ")
    ]
    early = folder / "early" / release
    early.mkdir(parents=True)
    for order, path in enumerate(dict.fromkeys(Path(path.strip()) for path in paths)):
        shutil.copy(path, early / f"{order:02}-{path.name}")

    for path in (disk, *disk.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    call("mkfs.erofs", "--quiet", "--all-root", "-x-1", "-Enoinline_data", folder / "disk.img", disk)
    shutil.rmtree(disk)


def call(program: str, *arguments: str | Path) -> None:
    done = subprocess.run([locate(program), *arguments], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise LabError(f"{program} failed on the kernel's files: {' '.join(done.stderr.split())[-300:]}")
