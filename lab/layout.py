# SPDX-License-Identifier: MIT
"""Where KVM keeps a vCPU's registers, from a kernel's BTF. node/watch.py reads them at a triple fault."""

import struct
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from timecapsule.cache import cached, digest
from timecapsule.lab.root import locate
from timecapsule.lab.supply import Kernel

STRUCT = 4
# By kind of type, the bytes that follow its header: so many in all, or so many for each member.
FIXED = {1: 4, 3: 12, 14: 4, 17: 4}
EACH = {4: 12, 5: 12, 6: 8, 13: 8, 15: 12, 19: 12}


def vcpu_layout(kernel: Kernel) -> str:
    """The size of `struct kvm_vcpu`, and the offsets of its number and registers. Empty without BTF."""
    return (cached("lab/layouts", digest(kernel.build), partial(_find, kernel), keep=16) / "vcpu").read_text()


def _find(kernel: Kernel, folder: Path) -> None:
    section = folder / "btf"
    copy = [locate("objcopy"), "-O", "binary", "--only-section=.BTF", str(kernel.vmlinux), str(section)]
    subprocess.run(copy, check=True, capture_output=True)
    found = dict(_structs(section.read_bytes(), (b"kvm_vcpu", b"kvm_vcpu_arch")))
    section.unlink()
    try:
        vcpu, arch = found[b"kvm_vcpu"], found[b"kvm_vcpu_arch"]
        layout = f"{vcpu[b'(size)']}:{vcpu[b'vcpu_id']}:{vcpu[b'arch'] + arch[b'regs']}"
    except KeyError:
        layout = ""
    (folder / "vcpu").write_text(layout)


def _structs(btf: bytes, wanted: tuple[bytes, ...]) -> Iterator[tuple[bytes, dict[bytes, int]]]:
    """Each with its members' offsets and its size, in bytes."""
    if not btf:
        return
    header, types, length, strings = struct.unpack_from("<4I", btf, 4)

    def text(offset: int) -> bytes:
        start = header + strings + offset
        return btf[start : btf.index(0, start)]

    at = header + types
    while at < header + types + length:
        name, info, size = struct.unpack_from("<3I", btf, at)
        kind, count = info >> 24 & 0x1F, info & 0xFFFF
        body, at = at + 12, at + 12 + FIXED.get(kind, 0) + EACH.get(kind, 0) * count
        if kind == STRUCT and text(name) in wanted:
            members = struct.iter_unpack("<3I", btf[body:at])
            offsets = {text(member): (bits & 0xFFFFFF) // 8 for member, _, bits in members}
            yield text(name), offsets | {b"(size)": size}
