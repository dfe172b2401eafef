# SPDX-License-Identifier: MIT
"""A guest is not trusted: not with the host, its memory, or other guests' journeys."""

import pytest

from tests.support.lab import KVM, on
from tests.support.tracing import DEBUG, KASAN, armed, our_allocations, program, recording


def forger(lab):
    lab.push("guest-a", program("forge"), "/usr/bin/forge")


@on(KVM, soak=(DEBUG, KASAN))
@pytest.mark.timeout(7200)
def test_broken_and_forged_capsules_do_the_host_no_harm(equipped_lab, tmp_path):
    lab = equipped_lab
    lab.load_modules(["host-a"])
    forger(lab)
    # What survives the damage is sent back to the guest, through the code that appends.
    lab.run("host-a", "ip link set eth0 nomaster; bridge link set dev tap-a hairpin on")
    lab.run("host-a", "ip link set br0 address 52:54:00:00:05:05")
    with recording(lab, tmp_path, {"host-a": "--arm tap-a --points fine --no-sched"}, "") as run:
        before = our_allocations(lab, "host-a")
        assert int(lab.run("guest-a", "forge broken 6000", timeout=300)) > 4000
        assert our_allocations(lab, "host-a") <= before
    lab.check()
    counters = run.counters("host-a")
    assert min(counters["capsules_invalid"], counters["capsules_lifted"], counters["capsules_sent"]) > 100
    assert len(run.journeys) > 500


@pytest.mark.soak
def test_a_flood_does_not_push_out_another_guests_journeys(equipped_lab, tmp_path):
    lab = equipped_lab
    lab.load_modules(["host-a", "host-b", "guest-b"])
    forger(lab)
    nodes = {node: f"{armed(lab, node)} --no-sched" for node in ("host-a", "host-b", "guest-b")}
    with recording(lab, tmp_path, nodes) as run:
        # With its reader stopped, the flood's records would fill the ring twice over.
        lab.run("host-a", "kill -STOP $(cat /tmp/recorder.pid)")
        assert lab.run("guest-a", "forge sound 14000", timeout=300).strip() == "14000"
        lab.run("guest-b", "ping -qA -c 50 10.0.0.1")
        lab.run("host-a", "kill -CONT $(cat /tmp/recorder.pid)")
    assert run.counters("host-a")["throttled"] > 0
    pings = run.journeys[run.journeys.protocol == "icmp"]
    assert len(pings) >= 100
    run.assert_complete(pings)


@pytest.mark.soak
def test_an_untraced_guest_never_gets_a_capsule(equipped_lab, tmp_path):
    lab = equipped_lab
    lab.load_modules()
    lab.run("guest-b", "traffic serve")
    # guest-b records only to count what reaches it. host-b's filter matches none of the second flow.
    nodes = {"guest-a": "", "host-a": armed(lab, "host-a"), "host-b": "not port 7001 and", "guest-b": ""}
    with recording(lab, tmp_path, nodes, "portrange 7000-7001") as run:
        lab.run(
            "guest-a", "traffic udp,10.0.0.12,7000,10,64 tcp,10.0.0.12,7000,10,64 udp,10.0.0.12,7001,10,64"
        )
    assert run.counters("host-a")["capsules_sent"] >= 30
    assert run.counters("host-b")["capsules_foreign"] == 20
    assert run.counters("guest-b")["legs"] >= 60
    assert run.counters("guest-b")["capsules_lifted"] + run.counters("guest-b")["capsules_invalid"] == 0
