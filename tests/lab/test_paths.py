# SPDX-License-Identifier: MIT
"""Every kind of traffic over every path, with default offloads. tests/support/paths.py has the table."""

import pytest

from tests.support.paths import DOCUMENT, ROUTES, TRAFFIC, document
from tests.support.tracing import (
    KASAN,
    armed,
    checksum_errors,
    counted,
    equip,
    hold_in_gro,
    misordered,
    recording,
)
from timecapsule.lab.console import FAULT

PINGS = 5


def port_of(index, family):
    return 7000 + 2 * index + family


def send_all(lab, route):
    cases = []
    for family, address in enumerate(route.addresses):
        for index, traffic in enumerate(TRAFFIC):
            sizes = ",".join(str(size or route.mtu - (28, 48)[family]) for size in traffic.sizes)
            cases.append(f"{traffic.kind},{address},{port_of(index, family)},{traffic.count},{sizes}")
    pings = [f"{route.inside} ping -qA -c {PINGS} -w 20 {address}" for address in route.addresses]
    lab.run(route.nodes[0], " && ".join([*pings, f"{route.inside} traffic {' '.join(cases)}"]), timeout=900)


def assert_order(lab, route):
    """Bare datagrams and short ones, in turn, to a server for which GRO holds them."""
    client, server = route.nodes[0], route.nodes[-1]
    hold_in_gro(lab, server)
    for address in route.addresses:
        # Open vSwitch lets packets overtake those that wait for its upcall, so one goes ahead alone.
        assert not misordered(lab, client, address, sizes=(100,), bursts=1, inside=route.inside)
        assert not misordered(lab, client, address, sizes=(1380, 1380, 100), bursts=6, inside=route.inside)
    hold_in_gro(lab, server, 0)


def assert_carriage(route, journeys):
    request = journeys.src_node == route.nodes[0]
    for index, traffic in enumerate(TRAFFIC):
        for family in (0, 1):
            rows = journeys.port == port_of(index, family)
            for mine, way in ((rows & request, route.out), (rows & ~request, route.back)):
                these = journeys[mine & ~journeys.retransmit]
                assert len(these) >= traffic.count * len(traffic.sizes), (traffic.name, family)
                if traffic.small:
                    carried = way == "capsule" or (way != "key" and traffic.kind != "tcp")
                    assert set(these.joined) == {"capsule" if carried else "key"}, (traffic.name, family)
                elif traffic.kind == "tcp":
                    # The guest itself cuts up what its NIC cannot take, and the last piece ends the journey.
                    last_piece = (these.length - 1) % (route.mtu - (52, 72)[family]) + 1
                    sent = these.length.where(these.length <= 65536, last_piece)
                    assert set(these.joined[sent > 1280]) == {"key"}, (traffic.name, family)
                elif traffic.kind == "udp":
                    assert set(these.joined) == {"key"}, (traffic.name, family)
    pings = journeys[journeys.protocol == "icmp"]
    assert len(pings) >= 4 * PINGS - 1
    assert set(pings.joined) == {route.out}


def spend_the_switch_s_warnings(lab, route):
    """DEBUG_NET warns, once for each family, when Open vSwitch cuts up a packet again for a tunnel.

    Here that happens off the console, before our modules are loaded, so that any later warning counts.
    """
    assert "timecapsule" not in lab.run("host-a", "cat /proc/modules")
    lab.run("host-a", "dmesg -C; dmesg -n 1")
    for address in route.addresses:
        lab.run("guest-a", f"until ping -c 1 -W 2 -s 4000 {address}; do :; done")
    faults = [line for line in lab.run("host-a", "dmesg -n 5; dmesg").splitlines() if FAULT.search(line)]
    print(*faults, sep="\n")
    assert all(" at ovs_fragment+" in line for line in faults)


def row(route):
    return pytest.param(route.config, route, id=route.name, marks=() if route.daily else pytest.mark.soak)


def checked_row(route):
    return pytest.param(
        KASAN, route, id=f"{route.name}-debug", marks=[pytest.mark.soak, pytest.mark.timeout(7200)]
    )


@pytest.mark.parametrize(("lab_config", "route"), [*map(row, ROUTES), *map(checked_row, ROUTES)])
def test_path(equipped_lab, labs, route, tmp_path):
    lab, client, server = equipped_lab, route.nodes[0], route.nodes[-1]
    traced = [node for node in route.nodes if node != route.bare]
    route.set_up(lab)
    equip(lab, [node for node in route.nodes if node not in lab.nodes])
    if (route.name, lab.config) == ("cloud", KASAN):
        spend_the_switch_s_warnings(lab, route)
    lab.load_modules(traced)
    errors = checksum_errors(lab, route.nodes)
    lab.run(server, f"{route.inside} traffic serve; {route.inside} order serve")
    for address in route.addresses:
        lab.run(client, f"until {route.inside} ping -c 1 -W 1 {address}; do sleep 0.1; done")

    def arguments(node):
        devices = [device.replace("$s", node[-1]) for device in route.arm]
        if route.bare and node == "host-b":
            devices.pop(0)
        return f"{armed(lab, node, devices)} {route.arguments}"

    resent = counted(lab, "TcpRetransSegs", (client, server))
    with recording(lab, tmp_path / "all", {node: arguments(node) for node in traced}) as run:
        send_all(lab, route)
        assert_order(lab, route)
    resent = counted(lab, "TcpRetransSegs", (client, server)) - resent

    journeys, stamps = run.journeys, run.trace.stamps.groupby("journey")
    assert run.refused.sum() <= resent, "more segments were refused than the senders' kernels sent again"
    if route.bare:
        ends = stamps.point.agg(lambda points: {"tap.receive", "vhost.dequeue"} <= set(points))
    else:
        run.assert_complete()
        ends = (journeys.status == "complete") | run.refused
    whole = journeys.loc[ends & (stamps.node.nunique() == len(traced))]
    assert len(whole) >= 0.99 * len(journeys)
    assert_carriage(route, whole[~run.refused[whole.index]])
    assert set(route.points) <= set(run.trace.stamps.point)
    if route.name == "big-tcp":
        assert whole.length.max() > 65536
    if route.name == "carry-none":
        assert not any(run.counters(node)["capsules_sent"] for node in traced)

    senders = traced[:2] if len(traced) > 3 or route.name == "one-host" else traced[:1]
    lab.unload_modules([node for node in traced if node not in senders])
    with recording(lab, tmp_path / "senders", {node: arguments(node) for node in senders}) as run:
        send_all(lab, route)
        assert_order(lab, route)
    assert run.counters(senders[-1])["capsules_sent"] or route.name == "carry-none"
    assert checksum_errors(lab, route.nodes) == errors
    if route.lasting:
        lab.check()
        labs.discard()


def test_the_document_is_the_table():
    assert DOCUMENT.read_text() == document(), "run python -m tests.support.paths"
