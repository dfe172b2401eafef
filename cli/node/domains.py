# SPDX-License-Identifier: MIT
"""The guests that a host runs, as libvirt, xl and QEMU's own command line describe them."""

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from xml.etree import ElementTree

from timecapsule.errors import UserError

BLIND_KINDS = {"hostdev": "SR-IOV", "vhostuser": "vhost-user", "vdpa": "vDPA", "user": "user-mode networking"}


@dataclass
class Nic:
    kind: str
    mac: str | None = None
    device: str | None = None  # the tap, macvtap or vif
    bridge: str | None = None
    lower: str | None = None
    mode: str | None = None
    model: str | None = None
    driver: str | None = None
    queues: int = 1
    vhost: bool | None = None  # as QEMU's arguments have it
    foreign: str | None = (
        None  # in place of `device`, for a tap in another network namespace, such as a pod's
    )

    @property
    def blind(self) -> str | None:
        """The name of the path, if it bypasses the host's kernel."""
        return BLIND_KINDS.get(self.kind)


@dataclass
class Thread:
    id: int
    name: str
    cpus: str = ""


@dataclass
class Domain:
    name: str
    kind: str  # kvm, qemu or xen
    id: int | None = None
    uuid: str | None = None
    machine: str | None = None
    vcpus: int | None = None
    nics: list[Nic] = field(default_factory=list)
    uri: str | None = None
    pid: int | None = None
    proxmox_id: int | None = None
    threads: list[Thread] = field(default_factory=list)


class Holder(NamedTuple):
    """A process that holds taps and is no QEMU that we understand."""

    pid: int
    program: str
    taps: list[str]


def _attribute(parent: ElementTree.Element, tag: str, name: str) -> str | None:
    child = parent.find(tag)
    return None if child is None else child.get(name)


def _libvirt_nic(element: ElementTree.Element) -> Nic:
    kind = element.get("type", "")
    return Nic(
        kind=kind,
        mac=(_attribute(element, "mac", "address") or "").lower() or None,
        device=_attribute(element, "target", "dev"),
        bridge=_attribute(element, "source", "bridge"),
        lower=_attribute(element, "source", "dev") if kind == "direct" else None,
        mode=_attribute(element, "source", "mode"),
        model=_attribute(element, "model", "type"),
        driver=_attribute(element, "driver", "name"),
        queues=int(_attribute(element, "driver", "queues") or 1),
    )


def parse_libvirt(xml: str, source: str = "libvirt") -> Domain:
    """Read the output of `virsh dumpxml`."""
    try:
        root = ElementTree.fromstring(xml.lstrip("\ufeff \r\n"))
        number = int(root.get("id", -1))
        domain = Domain(
            name=root.findtext("name", ""),
            kind=root.get("type", ""),
            id=number if number >= 0 else None,
            uuid=root.findtext("uuid"),
            machine=_attribute(root, "os/type", "machine"),
            vcpus=int(_attribute(root, "vcpu", "current") or root.findtext("vcpu", "1")),
            nics=[_libvirt_nic(element) for element in root.iterfind("devices/interface")],
        )
    except (ElementTree.ParseError, ValueError) as error:
        raise UserError(f"{source}: not a domain's XML ({error}); check `virsh dumpxml`") from None
    if domain.kind == "xen" and domain.id is not None:
        for index, nic in enumerate(domain.nics):
            nic.device = nic.device or f"vif{domain.id}.{index}"
    return domain


def parse_xl(listing: str, vifs: str) -> list[Domain]:
    """Read `xl list`, and the vif back ends in xenstore."""
    rows = re.finditer(r"^(.*?) +(\d+) +\d+ +(\d+) +[-a-z]{6} +[\d.]+\s*$", listing, re.MULTILINE)
    domains = {int(row[2]): Domain(row[1], "xen", int(row[2]), vcpus=int(row[3])) for row in rows}
    keys: dict[tuple[int, int], dict[str, str]] = {}
    for entry in re.finditer(r'/vif/(\d+)/(\d+)/([-\w]+) = "(.*)"', vifs):
        keys.setdefault((int(entry[1]), int(entry[2])), {})[entry[3]] = entry[4]
    for (number, index), vif in sorted(keys.items()):
        if number in domains:
            device = vif.get("vifname") or f"vif{number}.{index}"
            domains[number].nics.append(Nic("bridge", vif.get("mac"), device, vif.get("bridge")))
    return [domain for number, domain in domains.items() if number != 0]


def _qemu_options(words: list[str], *flags: str) -> list[dict[str, str]]:
    """The values of a flag as dictionaries; a leading word without '=' is under the empty key."""
    found = []
    for flag, value in itertools.pairwise(words):
        if flag.startswith("-") and flag.lstrip("-") in flags:
            if value.startswith("{"):
                found.append(dict(re.findall(r'"([-\w]+)":\s*"([^"]*)"', value)))
            else:
                parts = [part.replace("\0", ",") for part in value.replace(",,", "\0").split(",")]
                found.append(dict((part if "=" in part else f"={part}").split("=", 1) for part in parts))
    return found


def parse_threads(status: str) -> list[Thread]:
    """Pick the vCPU and vhost threads from grep's lines of /proc/PID/status."""
    threads: dict[int, Thread] = {}
    for number, key, value in re.findall(r"/(\d+)/status:(\w+):\s*(.*)", status):
        if key == "Name":
            threads[int(number)] = Thread(int(number), value)
        elif int(number) in threads:
            threads[int(number)].cpus = value
    return [thread for thread in threads.values() if re.match(r"CPU \d+/|vhost-", thread.name)]


def parse_qemu(pid: int, words: list[str], taps: dict[str, str]) -> Domain | None:
    """Read a QEMU's arguments. `taps` gives the device behind each of its file descriptors."""
    backends = {options.get("id"): options for options in _qemu_options(words, "netdev")}
    pairs = [
        (device, backends[device["netdev"]])
        for device in _qemu_options(words, "device")
        if device.get("netdev", "") in backends
    ]
    pairs += [({"": nic.get("model", ""), **nic, "type": ""}, nic) for nic in _qemu_options(words, "nic")]
    if not pairs:
        return None
    nics = []
    for index, (device, backend) in enumerate(pairs):
        kind = backend.get("type") or backend.get("", "")
        descriptor = (backend.get("fd") or backend.get("fds", "")).split(":")[0]
        nics.append(
            Nic(
                kind={"vhost-user": "vhostuser", "vhost-vdpa": "vdpa"}.get(kind, kind),
                mac=device.get("mac", f"52:54:00:12:34:{0x56 + index:02x}").lower(),
                device=backend.get("ifname") or taps.get(descriptor),
                model=device.get("driver") or device.get(""),
                vhost=backend.get("vhost") == "on" or bool({"vhostfd", "vhostfds"} & set(backend)),
            )
        )
    # QEMU or its helper named the tap: that leaves no doubt only where there is just one.
    unnamed = [nic for nic in nics if nic.kind in ("tap", "bridge") and not nic.device]
    spare = set(taps.values()) - {nic.device for nic in nics}
    if len(unnamed) == len(spare) == 1:
        unnamed[0].device = spare.pop()
    names = [options.get("guest") or options.get("") for options in _qemu_options(words, "name")]
    uuids = [options.get("") for options in _qemu_options(words, "uuid")]
    name = next(filter(None, names), f"qemu-{pid}")
    uuids += [options["uuid"] for options in _qemu_options(words, "smbios") if "uuid" in options]
    domain = Domain(name, "kvm", uuid=uuids[0] if uuids else None, nics=nics, pid=pid)
    for options in _qemu_options(words, "id"):  # only Proxmox's QEMU has this option
        domain.proxmox_id = int(options[""]) if options.get("", "").isdecimal() else None
    return domain


def _by_process(lines: str) -> dict[str, list[tuple[str, str]]]:
    """From lines of the form /proc/PID/PATH:TEXT."""
    found = defaultdict(list)
    for pid, path, text in re.findall(r"^/proc/(\w+)/([^:\n]*):(.*)", lines, re.MULTILINE):
        found[pid].append((path, text))
    return found


def parse_processes(
    sections: Mapping[str, str], macvtaps: Mapping[str, str]
) -> tuple[list[Domain], list[Holder]]:
    """The processes that hold taps: those that are a guest's QEMU, and the others."""
    descriptors, arguments, threads, namespaces = (
        _by_process(sections.get(title, ""))
        for title in ("descriptors", "arguments", "threads", "namespaces")
    )
    statuses = {
        pid: "".join(f"/{pid}/{path}:{text}\n" for path, text in lines) for pid, lines in threads.items()
    }
    workers = defaultdict(list)
    for pid, lines in threads.items():
        if lines[0][0] == "status":
            workers[lines[0][1].rpartition("-")[2]].append(pid)
    domains, others = [], []
    for pid, lines in arguments.items():
        words = [word for _, word in lines]
        taps = {
            path.rpartition("/")[2]: macvtaps.get(text) or text.removeprefix("iff:").strip()
            for path, text in descriptors[pid]
            if text != "/dev/net/tun"
        }
        if "-xen-domid" in words:
            continue
        if not (domain := parse_qemu(int(pid), words, taps)):
            others.append(Holder(int(pid), words[0].rpartition("/")[2], sorted(set(taps.values()))))
            continue
        domain.threads = parse_threads("".join(statuses.get(each, "") for each in (pid, *workers[pid])))
        # There a tap may have the name of an unrelated device here.
        for nic in domain.nics if namespaces[pid] not in ([], namespaces["self"]) else ():
            nic.device, nic.foreign = None, nic.device
        domains.append(domain)
    return domains, others
