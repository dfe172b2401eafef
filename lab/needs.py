# SPDX-License-Identifier: MIT
"""What the lab needs of a kernel's configuration."""

import re
from pathlib import Path

from timecapsule.lab.config import LabConfig

# To reach the first shell script, before any module can be loaded.
BUILT_IN = """X86_64 PVH PCI ACPI BLK_DEV_INITRD BINFMT_ELF BINFMT_SCRIPT DEVTMPFS TMPFS PROC_FS SYSFS
    SERIAL_8250_CONSOLE MODULES MODULE_UNLOAD CGROUPS DEBUG_FS DYNAMIC_FTRACE INET"""
EITHER_WAY = "VIRTIO_PCI VIRTIO_BLK VIRTIO_NET VIRTIO_CONSOLE EROFS_FS OVERLAY_FS UNIX PACKET IPV6 BRIDGE"
BY_HYPERVISOR = {
    "kvm": "KVM_AMD VHOST_NET TUN",
    "xen": """XEN_PV XEN_DOM0 HVC_XEN XENFS XEN_DEV_EVTCHN XEN_GNTDEV XEN_GRANT_DEV_ALLOC XEN_NETDEV_BACKEND
        XEN_NETDEV_FRONTEND XEN_BLKDEV_BACKEND XEN_BLKDEV_FRONTEND""",
}
BY_NIC = {"virtio": "", "e1000e": "E1000E", "igb": "IGB PTP_1588_CLOCK"}
# With the first our modules would be refused, and with the second they would not link.
HARMFUL = "MODULE_SIG_FORCE TRIM_UNUSED_KSYMS"


def read_options(config: Path) -> dict[str, str]:
    return dict(re.findall(r"^CONFIG_(\w+)=(.*)", config.read_text(errors="replace"), re.MULTILINE))


def unmet(options: dict[str, str], lab: LabConfig) -> list[str]:
    """The settings that a kernel with these options must be given to boot in this lab."""
    built_in = BUILT_IN.split() + ["SMP"] * (max(lab.host_cpus, lab.vcpus) > 1)
    either_way = f"{EITHER_WAY} {BY_HYPERVISOR[lab.hypervisor]} {BY_NIC[lab.nic]}".split()
    return [
        *(f"CONFIG_{name}=y" for name in built_in if options.get(name) != "y"),
        *(f"CONFIG_{name}=y" for name in either_way if name not in options),
        *(f"CONFIG_{name}=n" for name in HARMFUL.split() if name in options),
    ]
