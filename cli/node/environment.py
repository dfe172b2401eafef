# SPDX-License-Identifier: MIT
"""What a run notes about a node for its report: versions, devices, and the settings that move latency."""

import re
import shlex

from timecapsule.cli.node.domains import Domain
from timecapsule.cli.node.shell import node_script
from timecapsule.cli.node.survey import split_sections

# By the first of each run of bits.
_FEATURES = {
    0: "CSUM GUEST_CSUM CTRL_GUEST_OFFLOADS MTU",
    5: "MAC GSO GUEST_TSO4 GUEST_TSO6 GUEST_ECN GUEST_UFO HOST_TSO4 HOST_TSO6 HOST_ECN HOST_UFO MRG_RXBUF",
    16: "STATUS CTRL_VQ CTRL_RX CTRL_VLAN CTRL_RX_EXTRA GUEST_ANNOUNCE MQ CTRL_MAC_ADDR NOTIFY_ON_EMPTY",
    27: "ANY_LAYOUT INDIRECT_DESC EVENT_IDX",
    32: "VERSION_1 ACCESS_PLATFORM RING_PACKED IN_ORDER ORDER_PLATFORM SR_IOV NOTIFICATION_DATA",
    39: "NOTIF_CONFIG_DATA RING_RESET ADMIN_VQ",
    50: "DEVICE_STATS",
    52: "VQ_NOTF_COAL NOTF_COAL GUEST_USO4 GUEST_USO6 HOST_USO HASH_REPORT",
    59: "GUEST_HDRLEN RSS RSC_EXT STANDBY SPEED_DUPLEX",
}
VIRTIO_FEATURES = {bit: name for at, names in _FEATURES.items() for bit, name in enumerate(names.split(), at)}


def versions_script(domains: list[Domain]) -> str:
    """What stays the same from run to run, with the versions of whatever runs these guests."""
    steps = [node_script("environment.sh"), "survey_versions"]
    steps += [f"survey_qemu {' '.join(str(domain.pid) for domain in domains if domain.pid)}"]
    steps += [f"survey_libvirt_version {uri}" for uri in {domain.uri for domain in domains} if uri]
    return "\n".join([node_script("survey.sh"), *steps])


def environment_script(devices: list[str], on_the_path: list[str]) -> str:
    steps = [f"survey_environment {shlex.join(devices)}", f"survey_devices {shlex.join(on_the_path)}"]
    return "\n".join([node_script("survey.sh"), node_script("environment.sh"), *steps])


def _driver(said: str) -> str:
    """From `ethtool -i`, and else from the driver's bare name."""
    found = {key: text for key, text in re.findall(r"^([-\w]+): (.+)", said, re.M) if text != "N/A"}
    name = " ".join(found[key] for key in ("driver", "version") if key in found)
    return name + (f", firmware {found['firmware-version']}" if "firmware-version" in found else "")


def parse_environment(output: str, domains: list[Domain]) -> dict[str, str]:
    """Settings as text, without what differs from one run to the next for no reason."""
    settings = split_sections(output)
    for line in settings.pop("sysctl", "").splitlines():
        path, _, value = line.partition(":")
        settings[path.replace("/", ".")] = value
    for title, body in settings.items():
        if title.startswith("offloads "):
            settings[title] = ", ".join(re.findall(r"^([-\w]+): on", body, re.MULTILINE))
        elif title.startswith("coalescing "):
            body = re.sub(r"(?m)^(Adaptive|CQE mode) (RX: \S+) +", r"\1 \2\n\1 ", body)
            settings[title] = ", ".join(map("=".join, re.findall(r"^([-\w ]+): (\d+|on|off)", body, re.M)))
        elif title.startswith("driver "):
            settings[title] = _driver(body)
        elif title.startswith("rings "):
            sizes = re.findall(r"^([RT]X):\s*(\d+)", body.partition("Current hardware settings")[2], re.M)
            settings[title] = ", ".join(map(" ".join, sizes))
        elif title.startswith("virtio features "):
            bits = (bit for bit, state in enumerate(body) if state == "1")
            settings[title] = ", ".join(VIRTIO_FEATURES.get(bit, f"bit {bit}") for bit in bits)
        elif title.startswith(("speed (Mb/s) ", "NUMA node ")) and body == "-1":
            settings[title] = ""
        elif title == "qdiscs":
            body = re.sub(r"\b[89a-f][0-9a-f]{3}:", "auto:", body)  # handles that the kernel chose
            lines = (re.sub(r" (refcnt|seed) \d+", "", line).strip() for line in body.splitlines())
            settings[title] = "\n".join(line for line in lines if not line.startswith("qdisc noqueue"))
        elif title == "Xen pinning":
            rows = re.findall(r"^(.*?) +\d+ +(\d+) +\S+ +\S{3} +[\d.]+ +(.*)$", body, re.MULTILINE)
            settings[title] = "\n".join(f"{name} vCPU {vcpu}: {cpus}" for name, vcpu, cpus in rows)
    for domain in domains:
        pins = (f"{re.sub(r'-[0-9]+$', '', thread.name)}: {thread.cpus}" for thread in domain.threads)
        settings[f"pinning {domain.name}"] = ", ".join(pins)
        for nic in domain.nics:
            if nic.vhost is not None and f"queues {nic.device}" in settings:
                settings[f"vhost {nic.device}"] = "on" if nic.vhost else "off"
    return {title: body for title, body in settings.items() if body}
