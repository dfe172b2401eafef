# SPDX-License-Identifier: MIT
"""How long a lab host takes to be logged in to and surveyed, with one guest's tap and with a hundred."""

import statistics
import time
from typing import Any

from timecapsule.cli.experiment.connect import reach
from timecapsule.cli.experiment.file import parse_experiment
from timecapsule.lab import Lab, LabConfig, using_lab

TAPS = 100
ROUNDS = 7
# Real QEMUs that never start their vCPU, so that the host has no more to do than before.
MORE_GUESTS = """
for n in $(seq 2 {taps}); do
    qemu-system-x86_64 -name vm$n -M microvm -m 8 -accel kvm -S -nodefaults -display none -daemonize \
        -netdev tap,id=n,ifname=vm$n,script=no,downscript=no -device virtio-net-device,netdev=n || exit
    ip link set vm$n master br0
done"""


def _seconds(lab: Lab, guests: int) -> float:
    experiment = parse_experiment({"nodes": {"host": "host-a"}, "ssh_config": lab.ssh_config})
    times = []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        with reach(experiment) as cluster:
            times.append(time.perf_counter() - began)
        assert sum(domain.nics[0].bridge == "br0" for domain in cluster.facts["host"].domains) == guests
    return statistics.median(times)


def measure() -> dict[str, Any]:
    with using_lab(LabConfig(hosts=1)) as lab:
        one = _seconds(lab, 1)
        try:
            lab.run("host-a", MORE_GUESTS.format(taps=TAPS), timeout=900)
            many = _seconds(lab, TAPS)
        finally:
            lab.run("host-a", "pkill -f '[-]M microvm'", check=False)
    return {"one_tap_s": round(one, 2), "hundred_taps_s": round(many, 2), "ratio": round(many / one, 2)}
