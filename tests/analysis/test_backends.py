# SPDX-License-Identifier: MIT
"""A tap's traffic is never put down to another VM."""

import pytest

from timecapsule.analysis.formats.backends import Backends

FIRST, SECOND = 2**31, 2**31 + 1


def tap(netns, name="tap0", **more):
    return {"ifindex": 2, "name": name, "kind": "tap", "netns": netns} | more


def vm(name, netns, holds="tap0"):
    return {"name": name, "netns": netns, "taps": [holds]}


PODS = [tap(11, number=FIRST), tap(12, number=SECOND)]


@pytest.mark.parametrize(
    ("devices", "vms", "names"),
    [
        (PODS, [vm("db", 12), vm("web", 11)], {FIRST: "web", SECOND: "db"}),
        (PODS, [vm("db", 12)], {FIRST: "tap0 in namespace 11", SECOND: "db"}),
        ([tap(1), *PODS], [vm("web", 11), vm("old", 1)], {2: "old", FIRST: "web"}),
        ([tap(11, number=FIRST)], [vm("outside", 1)], {FIRST: "outside"}),
        ([tap(1), tap(11, "eth0", kind="virtual")], [vm("web", 1)], {2: "web", 3: "device 3"}),
        ([tap(11), tap(12, "tap1")], [vm("web", 11), vm("db", 12, "tap1")], {2: "taps with ifindex 2"}),
        ([tap(1, "vif7.0", kind="vif")], [], {2: "domain 7"}),
    ],
)
@pytest.mark.parametrize("descriptions", [1, 2])
def test_the_name_behind_a_device(devices, vms, names, descriptions):
    backends = Backends(devices * descriptions, vms * descriptions)
    assert {number: backends.name(number) for number in names} == names
