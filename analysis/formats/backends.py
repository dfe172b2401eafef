# SPDX-License-Identifier: MIT
"""Which VM a host's tap or vif leads to. Devices in different namespaces may share a name and an ifindex."""

import re
from collections import defaultdict
from collections.abc import Sequence

from timecapsule.analysis.formats.header import Device, Vm


def number_of(device: Device) -> int:
    """What stands for it in stamps and histograms."""
    return device.get("number", device["ifindex"])


class Backends:
    def __init__(self, devices: Sequence[Device], vms: Sequence[Vm]) -> None:
        self._vms = vms
        self._devices = {number_of(each): each for each in devices}
        self._namespaces = defaultdict[str, set[int | None]](set)
        """Of the backends, by their name."""
        by_number = defaultdict[int, list[Device]](list)
        for each in devices:
            if each.get("kind") in ("tap", "macvtap", "vif"):
                self._namespaces[each["name"]].add(each.get("netns"))
                by_number[number_of(each)].append(each)
        for number, backends in by_number.items():
            # Without numbers of their own, the taps of several namespaces cannot be told apart.
            if len({each.get("netns") for each in backends}) > 1:
                self._devices[number] = {"ifindex": number, "name": f"taps with ifindex {number}"}
            else:
                self._devices[number] = backends[-1]

    def _device(self, number: int) -> Device:
        return self._devices.get(number, {"ifindex": number, "name": f"device {number}"})

    def _has_namesake(self, device: Device) -> bool:
        return len(self._namespaces.get(device["name"], ())) > 1

    def domain(self, number: int) -> int | None:
        vif = re.match(r"vif(\d{1,5})\.", self._device(number)["name"])
        return int(vif[1]) if vif else None

    def vms(self, number: int) -> list[Vm]:
        """Each description of the VM. A tap whose name is unique need not be in its VM's namespace."""
        device = self._device(number)
        holders = [vm for vm in self._vms if device["name"] in vm.get("taps", ())]
        if self._has_namesake(device):
            return [vm for vm in holders if vm.get("netns") == device.get("netns")]
        return holders

    def name(self, number: int) -> str:
        """The VM's, or else the best that we have."""
        if (domain := self.domain(number)) is not None:
            return f"domain {domain}"
        device = self._device(number)
        where = f" in namespace {device.get('netns')}" * self._has_namesake(device)
        return next((vm.get("name") for vm in self.vms(number)), None) or device["name"] + where
