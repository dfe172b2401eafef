# SPDX-License-Identifier: MIT
"""The initramfs that a kernel's nodes boot: busybox, the drivers for the root, our scripts and keys."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from timecapsule.cache import cached, digest
from timecapsule.lab.root import Root
from timecapsule.lab.supply import Kernel

SCRIPTS = Path(__file__).with_name("node")


def find_keys() -> Path:
    """A folder with the SSH key pairs `client`, `user` and `server`, which open nothing but the lab."""

    def make(folder: Path) -> None:
        for name in ("client", "user", "server"):
            command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f", str(folder / name)]
            subprocess.run(command, check=True)

    return cached("lab/keys", "client-user-server", make, keep=1)


def find_initramfs(root: Root, kernel: Kernel) -> Path:
    keys = find_keys()
    files = [
        *sorted(SCRIPTS.glob("*.sh")),
        *sorted(SCRIPTS.glob("*.py")),
        keys / "client.pub",
        keys / "user.pub",
        keys / "server",
    ]

    def make(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as temporary, open(folder / "initramfs", "wb") as archive:
            top = Path(temporary)
            shutil.copytree(kernel.early_modules / kernel.release, top / "early")
            shutil.copy(root.boot / "busybox", top)
            (top / "lab").mkdir()
            for file in files:
                script = file.parent == SCRIPTS
                copy = Path(shutil.copy(file, top / "lab" / (file.stem if script else file.name)))
                copy.chmod(0o755 if script else 0o644)
            (top / "lab/init").rename(top / "init")
            names = "".join(f"{path.relative_to(top)}\n" for path in sorted(top.rglob("*")))
            command = [str(root.boot / "busybox"), "cpio", "-o", "-H", "newc"]
            subprocess.run(command, input=names.encode(), stdout=archive, cwd=top, check=True)

    key = digest(root.folder.name, kernel.build, *(file.read_bytes() for file in files))
    return cached("lab/initramfs", key, make, keep=24) / "initramfs"
