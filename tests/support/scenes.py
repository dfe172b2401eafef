# SPDX-License-Identifier: MIT
"""Generated captures with one thing wrong in them."""

from tests.support.scene import IN, OUT, QEMU, RECEIVE, SEND, VCPU, Scene, key
from timecapsule.analysis.formats.records import Name

HOG = 900


def delayed(point, by, legs=(SEND, OUT, IN, RECEIVE)):
    """The legs, with that point and all after it later by so many microseconds."""
    since = next(leg[point] for leg in legs if point in leg)
    return [{name: time + by * (time >= since) for name, time in leg.items()} for leg in legs]


def traffic(folder, special=lambda scene, number, at: None, count=200):
    """A packet each 2 ms. `special` may give a packet's legs."""
    scene = Scene(folder)
    scene.pings(100, 150_100, 300_100, 450_100)
    flow = scene.flow()
    for number in range(count):
        at = 1000 + 2000 * number
        scene.packet(at, flow, key(number), legs=special(scene, number, at) or (SEND, OUT, IN, RECEIVE))
    return scene


def hog(name):
    """Every tenth packet waits 1 ms for guest-b's vCPU while a task of that name runs."""

    def special(scene, number, at):
        if number % 10:
            return None
        scene.name(Name.TASK, VCPU, "CPU 0/KVM")
        scene.name(Name.TASK, HOG, name)
        scene.switch("host-b", at - 100, VCPU, HOG, slept=True)
        scene.wake("host-b", at + 22, VCPU)
        scene.switch("host-b", at + 1022, HOG, VCPU, process=QEMU)
        return delayed("driver.receive", 1000)

    return special
