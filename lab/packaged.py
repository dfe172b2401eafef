# SPDX-License-Identifier: MIT
"""A kernel from the packages of another Debian release, with the compiler that its headers ask for."""

import shutil
import struct
import subprocess
from functools import partial
from pathlib import Path

from timecapsule.cache import cached, digest
from timecapsule.lab.debian import unpack
from timecapsule.lab.kernels import KERNELS, Named
from timecapsule.lab.progress import say
from timecapsule.lab.root import locate, relocate_headers
from timecapsule.lab.stage import call, modules_of, stage

TOOLS = ("make", "gcc", "dash", "bash", "coreutils", "sed", "grep", "mawk", "findutils", "diffutils")
UNUSED = (
    *(f"./usr/share/{part}" for part in ("doc", "man", "locale", "info")),
    "*/kernel/sound",
    "*/kernel/drivers/net/wireless",
    *(f"*/kernel/drivers/{part}" for part in ("gpu", "media", "infiniband", "staging", "scsi", "usb", "iio")),
)


def find_packaged(named: Named) -> Path:
    """A staged kernel, with the Debian release that builds its modules in `chroot`."""
    key = digest(*named.suites, named.flavour)
    return cached("lab/packaged", key, partial(_fetch, named), keep=len(KERNELS))


def _fetch(named: Named, folder: Path) -> None:
    say(f"fetching linux-image-{named.flavour} and a compiler from Debian's {named.suites[-1]}, once")
    chroot = folder / "chroot"
    chroot.mkdir()
    packages = [f"linux-image-{named.flavour}", f"linux-headers-{named.flavour}", "base-files", *TOOLS]
    unpack(named.suites, packages, chroot, [f"--exclude={path}" for path in UNUSED])
    (chroot / "usr/bin/awk").symlink_to("mawk")
    relocate_headers(chroot)

    (packaged,) = chroot.glob("lib/modules/*")
    release = packaged.name
    # Newer packages keep these two beside the modules.
    image, config = (
        packaged / name if (packaged / name).exists() else chroot / f"boot/{name}-{release}"
        for name in ("vmlinuz", "config")
    )
    _decompress(image, folder / "vmlinux")
    modules = modules_of(folder, release)
    modules.mkdir(parents=True)
    for path in (packaged / "kernel", *packaged.glob("modules.*")):
        shutil.move(path, modules)
    # Decompressing is slow under emulation.
    call("find", modules, "-name", "*.ko.xz", "-exec", locate("xz"), "-d", "{}", "+")
    stage(folder, release, config)


def _decompress(image: Path, vmlinux: Path) -> None:
    data = image.read_bytes()
    offset, length = struct.unpack_from("<II", data, 0x248)
    payload = data[(data[0x1F1] + 1) * 512 + offset :][: length - 4]
    program = locate("xz" if payload[1:5] == b"7zXZ" else "zstd")
    with vmlinux.open("wb") as out:
        subprocess.run([program, "-dc"], input=payload, stdout=out, check=True)
