# SPDX-License-Identifier: MIT
"""UDP keeps its order and its journeys through every kind of GRO. tests/lab/test_paths.py has the paths."""

import tomllib
from pathlib import Path

import pytest

import timecapsule
from tests.support.lab import KVM, NODES, XEN, assert_whole, on, run_in
from tests.support.tracing import (
    NEWEST,
    armed,
    everywhere,
    hold_in_gro,
    misordered,
    recording,
    start_recorder,
    status,
    stop_recorder,
)

CASES = Path(__file__).with_name("cases")
SERVERS = ("10.0.0.12", "fd00::12")
SERVER = SERVERS[0]
PROMISE = " ".join(f"--lifted-to {address}" for address in SERVERS)
# Where GRO holds datagrams, the device's feature that makes it, and the server's port.
KINDS = (
    ("guest-b", None, 7030),
    ("guest-b", "rx-gro-list", 7029),
    ("host-b", "rx-gro-list", 7029),
    ("host-b", "rx-udp-gro-forwarding", 7029),
)


@pytest.fixture
def ready(equipped_lab):
    equipped_lab.run("guest-b", "order serve")
    equipped_lab.run("guest-a", "; ".join(f"ping -c 1 {address}" for address in SERVERS))
    return equipped_lab


def through_each_kind(lab, sizes=(1400, 1400, 100, 1400, 100)):
    """What was wrong under each kind of GRO, over IPv4 and IPv6.

    A poll ends by releasing what GRO has held since an earlier jiffy. On a slow machine that can be both
    of two long datagrams, before the short one comes. A single one is still there to be overtaken.
    """
    found = []
    for node, feature, port in KINDS:
        hold_in_gro(lab, node)
        lab.run(node, f"ethtool -K eth0 {feature} on" if feature else ":")
        found += [misordered(lab, "guest-a", address, port, sizes=sizes) for address in SERVERS]
        lab.run(node, f"ethtool -K eth0 {feature} off" if feature else ":")
        hold_in_gro(lab, node, 0)
    return found


@on(KVM, soak=(NEWEST,))
def test_receivers_without_modules(ready):
    lab = ready
    lab.load_modules(["guest-a"])
    start_recorder(lab, "guest-a")
    assert not any(through_each_kind(lab))
    hold_in_gro(lab, "guest-b", 2000)
    assert not misordered(lab, "guest-a", SERVER)
    assert status(lab, "guest-a")["keyed_order"] >= 90
    stop_recorder(lab, "guest-a")

    hold_in_gro(lab, "guest-b", 0)
    start_recorder(lab, "guest-a", "--sample 4")
    assert not any(through_each_kind(lab, sizes=(100, 100, 100)))
    stop_recorder(lab, "guest-a")

    # A false promise takes the rule out, and shows that each kind does hold datagrams.
    start_recorder(lab, "guest-a", PROMISE)
    faults = through_each_kind(lab)
    assert all(found and " 0 overtaken" not in found for found in faults), faults


@pytest.mark.soak
def test_a_flow_that_is_under_way_when_recording_starts(ready):
    lab = ready
    lab.load_modules(["guest-a"])
    hold_in_gro(lab, "guest-b", 500)
    with lab.start("guest-a", f"order connected {SERVER} 7030 400 100") as client:
        lab.run("guest-a", "until ss -u | grep -q :7030; do sleep 0.05; done")
        start_recorder(lab, "guest-a")
        assert client.communicate(timeout=120)[0] == "400 received, 0 overtaken, 0 damaged\n"
    counters = status(lab, "guest-a")
    assert counters["keyed_order"] > 0
    assert counters["capsules_sent"] == 0


@on(soak=(KVM, NEWEST))
def test_nodes_that_lift_before_gro_keep_their_capsules(ready, tmp_path):
    lab = ready
    lab.load_modules(parameters="always_lift=1")
    with recording(lab, tmp_path, everywhere(lab, f"--sample 4 {PROMISE}"), "dst portrange 7029-7030") as run:
        assert not any(through_each_kind(lab, sizes=(100, 100, 100)))
    run.assert_complete()
    assert run.counters("guest-a")["capsules_sent"] == run.counters("guest-a")["legs"] > 30
    assert run.counters("guest-b")["lifted_early"] > 0

    # The receivers' recorders have ended, and the sender still relies on them.
    start_recorder(lab, "guest-a", PROMISE)
    assert not any(through_each_kind(lab))
    assert status(lab, "guest-a")["keyed_order"] == 0
    assert status(lab, "host-a")["capsules_lifted"] - run.counters("host-a")["capsules_lifted"] >= 80


@pytest.mark.soak
def test_merged_datagrams_are_joined_by_key_whatever_their_ids(ready, tmp_path):
    lab = ready
    lab.load_modules()
    hold_in_gro(lab, "guest-b")
    with recording(lab, tmp_path, everywhere(lab, "--carry none"), "dst port 7030") as run:
        for how, size in (("unconnected", 1200), ("unconnected", 16), ("connected", 16), ("gso", 1200)):
            assert not misordered(lab, "guest-a", SERVER, how=how, sizes=(size,) * 3)
    assert run.counters("guest-b")["legs"] < 100, "GRO merged too little to tell"
    assert len(run.journeys) == 4 * 32
    run.assert_complete()


@pytest.mark.soak
@on(XEN)
def test_xen(ready, tmp_path):
    lab = ready
    lab.load_modules(["guest-a", "host-a", "host-b"])
    hold_in_gro(lab, "guest-b")
    with recording(lab, tmp_path, {node: armed(lab, node) for node in ("guest-a", "host-a", "host-b")}):
        assert not misordered(lab, "guest-a", SERVER)
        assert not misordered(lab, "guest-a", SERVER, sizes=(1400, 1400, 40))


def case(name):
    return tomllib.loads((CASES / f"{name}.toml").read_text())


BARE_SERVER = {"nodes": NODES | {"guest-b": NODES["guest-b"] | {"trace": False}}}


@pytest.mark.soak
@pytest.mark.parametrize("keys", [{}, {"sample": 4}, BARE_SERVER], ids=["all", "sampled", "bare-server"])
def test_a_run_keeps_the_order(lab, tmp_path, keys):
    run = run_in(lab, tmp_path / "run", **case("udp-gro-order") | keys)
    assert (run / "workload/client.txt").read_text() == "received 120, overtaken 0\n"
    sender = timecapsule.load(run).nodes["guest-a"].counters
    # The first of 121 datagrams has no room for a capsule. Toward a bare server, the rest then go without.
    assert sender["keyed_order"] == (120 if keys is BARE_SERVER else 0)


@pytest.mark.soak
def test_udp_gso_does_not_fill_the_table(lab, tmp_path):
    trace = timecapsule.load(run_in(lab, tmp_path / "run", **case("udp-gso-table")))
    assert_whole(trace, 11111, at_least=2400)
    assert not any(node.counters["table_full"] + node.counters["displaced"] for node in trace.nodes.values())
