# SPDX-License-Identifier: MIT
"""Which modules a node needs, where they come from, and the scripts that load them."""

import contextlib
import os
import re
import shlex
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from timecapsule.cache import cached, digest, entry
from timecapsule.cli.node.shell import NodeLost, Shell, new_folder
from timecapsule.cli.node.signing import sign
from timecapsule.cli.node.survey import Facts
from timecapsule.cli.node.workspace import Workspace, add_undo
from timecapsule.errors import UserError
from timecapsule.sources import MODULE_FOLDERS, source_files

CORE = "timecapsule"
KERNELS_KEPT = 100  # in the cache: more than a cluster has, and a few MB each
PROGRESS_SECONDS = 15
UNLOAD_ORDER = ("timecapsule_xen", "timecapsule_kvm", "timecapsule_guest", CORE)
LOAD_MENDS = {
    "Key was rejected": "it takes only signed modules: give a key that it trusts (docs/install.md)",
    "Required key": "it takes only signed modules: give a key that it trusts (docs/install.md)",
    "Permission denied": "SELinux may forbid it: see `ausearch -m avc`, or install them by DKMS",
    "Invalid module format": "they were built for another kernel: build them against this one's headers",
}


@dataclass
class Supply:
    """Where the modules that a node still lacks come from."""

    names: list[str]
    origin: Literal["loaded", "folder", "installed", "build"]
    folder: Path | None = None
    builder: str | None = None  # a node; None is this machine

    def describe(self) -> str:
        return {
            "loaded": "use the modules that are loaded, and leave them",
            "folder": f"load {' and '.join(self.names)} from {self.folder}",
            "installed": f"load the installed {' and '.join(self.names)}",
            "build": f"load {' and '.join(self.names)}, built on {self.builder or 'this machine'}",
        }[self.origin]


def modules_for(role: str, hypervisor: str | None) -> list[str]:
    return [CORE, *{"guest": [f"{CORE}_guest"], "host": [f"{CORE}_{hypervisor}"], "machine": []}[role]]


def headers_mend(release: str) -> str:
    if release.endswith("-pve"):
        return f"install proxmox-headers-{release} (pve-headers-{release} before Proxmox 8)"
    return f"install linux-headers-{release} (kernel-devel-{release} on RHEL)"


def _can_build(facts: Facts) -> bool:
    return bool(facts.text("headers")) and facts.can_compile


def build_key(facts: Facts) -> str:
    """The cache's key for today's sources on this node's kernel."""
    return digest(facts.release, facts.text("build"), source_files(*MODULE_FOLDERS))


def find_supply(name: str, wanted: list[str], cluster: Mapping[str, Facts], given: Path | None) -> Supply:
    facts = cluster[name]
    if facts.text("machine") != "x86_64":
        raise UserError(f"{name}: it is {facts.text('machine')}, and only x86-64 can be traced")
    names = [module for module in wanted if module not in facts.words("modules")]
    if not names:
        return Supply([], "loaded")
    for folder in (given / facts.release, given) if given else ():
        if all((folder / f"{module}.ko").is_file() for module in names):
            return Supply(names, "folder", folder)
    if all(f"/{module}.ko" in facts.text("installed") for module in names):
        return Supply(names, "installed")
    if (cache := entry("builds/modules", build_key(facts))).exists():
        return Supply(names, "folder", cache)
    # One build serves all nodes with the same kernel, so a guest needs no compiler if its host has one.
    for other, theirs in cluster.items():
        if _can_build(theirs) and all(theirs.text(key) == facts.text(key) for key in ("release", "build")):
            return Supply(names, "build", builder=other)
    if os.path.exists(f"/lib/modules/{facts.release}/build/Makefile"):
        return Supply(names, "build")
    if facts.text("headers"):
        cause, mend = "no compiler", f"install {facts.compiler} and make"
    else:
        cause, mend = f"no headers for Linux {facts.release}", headers_mend(facts.release)
    raise UserError(f"{name}: {cause}; {mend}, or give 'modules', a folder with {facts.release}/*.ko")


@contextlib.contextmanager
def _progress(shell: Shell, scratch: str, say: Callable[[str], None]) -> Iterator[None]:
    done, began = threading.Event(), time.monotonic()

    def report() -> None:
        while not done.wait(PROGRESS_SECONDS):
            with contextlib.suppress(UserError):
                steps = re.findall(
                    r"^  ([A-Z]+) .*?(\S+)$", shell.run(f"cat {shlex.quote(scratch)}/log"), re.M
                )
                step = (
                    f"{steps[-1][0]} {steps[-1][1].rpartition('/')[2]}"
                    if steps
                    else "trying the kernel's features"
                )
                say(f"{shell.name}: still building after {time.monotonic() - began:.0f} s ({step})")

    reporter = threading.Thread(target=report)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()


def build(shell: Shell, facts: Facts, work_dir: str, say: Callable[[str], None]) -> Path:
    """Build all modules for the kernel that `facts` describes, through a shell that has its headers."""
    say(f"building the modules for Linux {facts.release} on {shell.name}")

    def make(folder: Path) -> None:
        scratch = new_folder(work_dir)
        headers = facts.text("headers") or f"/lib/modules/{facts.release}/build"
        shell.upload(scratch, source_files(*MODULE_FOLDERS))
        script = f"""
            cd {shlex.quote(scratch)} || exit
            trap 'rm -rf "$PWD"' EXIT
            make -j"$(nproc)" -f kmod/Makefile BUILD="$PWD/build" KCFLAGS=-g0 \
                KDIR={shlex.quote(headers)} >log 2>&1 ||
                {{ grep -m 1 -i error log || tail -n 1 log; exit 1; }} >&2
            (cd build && tar -cf - ./*.ko)"""
        try:
            with _progress(shell, scratch, say):
                shell.download(script, lambda name: folder / Path(name).name)
        except NodeLost:
            raise
        except UserError as error:
            raise UserError(f"{error}; the modules do not build for Linux {facts.release}") from None

    return cached("builds/modules", build_key(facts), make, keep=KERNELS_KEPT)


def module_files(supply: Supply, key: Path | None, certificate: Path | None) -> dict[str, bytes]:
    if supply.folder is None:
        return {}
    files = {f"{name}.ko": (supply.folder / f"{name}.ko").read_bytes() for name in supply.names}
    if key and certificate:
        return {name: sign(module, key, certificate) for name, module in files.items()}
    return files


def unload_command(module: str) -> str:
    return f"[ ! -d /sys/module/{module} ] || rmmod {module}"


def lift_until_undone() -> list[str]:
    """Scripts that have capsules taken off incoming packets whether or not the node's recorder runs."""
    switch = f"/sys/module/{CORE}/parameters/always_lift"
    old = "the loaded modules are of another release; run `timecapsule unload`"
    return [
        f"[ -e {switch} ] || fail {shlex.quote(old)}",
        f'read -r lifting <{switch}; echo "[ ! -e {switch} ] || echo $lifting >{switch}" >undo/05-lifting',
        f"echo Y >{switch}",
    ]


def load(space: Workspace, supply: Supply, first: str = "") -> None:
    """Run a script, and load the modules, whose files are in the workspace, with the steps that undo it."""
    scripts = [first]
    for order, name in enumerate(supply.names):
        scripts.append(add_undo(f"0{order}-{name}", unload_command(name)))
        scripts.append(f"modprobe {name}" if supply.origin == "installed" else f"insmod ./{name}.ko")
    try:
        space.run(*scripts)
    except NodeLost:
        raise
    except UserError as error:
        if not re.search("insmod|modprobe", str(error)):
            raise
        mends = (mend for message, mend in LOAD_MENDS.items() if message in str(error))
        raise UserError(f"{error}; {next(mends, 'see `dmesg` and `timecapsule doctor` there')}") from None
