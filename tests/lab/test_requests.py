# SPDX-License-Identifier: MIT
"""Connections and requests on real kernels. tests/support/requests.py has the table of scenarios."""

from pathlib import Path

import pytest

import timecapsule
from tests.lab.programs import connections as ports
from tests.support.faults import findings_of
from tests.support.lab import HOST_NODES, KVM, KVM_612, XEN, on, run_in
from tests.support.requests import CASES, objection
from tests.support.tracing import end_orphans
from timecapsule.analysis.report.model import build
from timecapsule.analysis.summary.selection import Selection
from timecapsule.cli.run.scenarios import find_scenario, run_scenario
from timecapsule.lab import LabConfig

RUNS = 10
PARTS = ["connect_ns", "request_ns", "server_ns", "reply_ns"]


def dropping(node, hook, port):
    chain = f"chain c {{ type filter hook {hook} priority 0; tcp dport {port} drop; }}"
    return {"node": node, "command": f"nft 'table inet t {{ {chain}; }}'", "undo": "nft delete table inet t"}


@on(KVM, soak=(KVM_612, *(LabConfig(kernel=name) for name in ("5.10", "newest", "debug"))))
def test_how_connections_begin_and_end(lab, tmp_path):
    """Each once over IPv4, to a listener of both families, and once over IPv6."""
    program = ["python3", "-ISc", Path(ports.__file__).read_text()]
    addresses = [lab.address("host-b", ipv6) for ipv6 in (False, True)]
    workload = {"client": "host-a", "server": "host-b", "protocol": "tcp", "port": ports.HALF_CLOSED}
    workload |= {"command": [*program, "ask", *addresses], "server_command": [*program, "serve"]}
    prepare = [
        dropping("host-b", "input", ports.INPUT_DROPS),
        dropping("host-a", "output", ports.OUTPUT_DROPS),
    ]
    run = run_in(
        lab,
        tmp_path,
        nodes=HOST_NODES,
        workload=workload,
        prepare=prepare,
        filter="tcp portrange 12001-12010",
    )
    trace = timecapsule.load(run)
    requests, report = trace.requests, build(trace, Selection())
    by_port = dict(list(requests.groupby(trace.flows.dport[requests.flow].to_numpy())))
    old = lab.config.kernel == "5.10"  # it gives no reasons, so a packet that it never sends is not seen
    assert (requests[PARTS].sum(axis=1) == requests.total_ns).all()

    def facts(port, *columns):
        return by_port[port][list(columns)].astype(object).fillna("").to_numpy().tolist()

    assert facts(ports.HALF_CLOSED, "answered", "request_bytes", "reply_bytes") == [[True, 30, 40]] * 2
    assert facts(ports.THREADS, "answered", "request_bytes", "reply_bytes") == [[True, 30, 40]] * 40
    assert facts(ports.GREETS, "answered", "request_ns") == [[True, 0]] * 2
    assert facts(ports.STALLS, "answered", "request_bytes") == [[True, ports.LARGE]] * 2
    assert facts(ports.RESETS, "answered", "last_point") == [[False, "socket.read"]] * 2
    assert facts(ports.REFUSED, "answered", "last_node", "last_point") == [[False, "host-b", "drop"]] * 6
    assert facts(ports.INPUT_DROPS, "answered", "last_node") == [[False, "host-b"]] * 6
    assert old or facts(ports.OUTPUT_DROPS, "answered", "last_node") == [[False, "host-a"]] * 6
    assert facts(ports.FULL, "answered", "drop_reason") == [[False, "TCP_LISTEN_OVERFLOW"]] * 2
    assert by_port[ports.INPUT_DROPS].connect_ns.min() >= 400e6
    assert ports.PIPELINED not in by_port and report.summary.requests.unpaired["overlapping"] == 22

    tcp = report.as_json()["tcp"]
    listeners = {each["port"]: each for each in tcp["listeners"]}
    assert (listeners[ports.FULL]["backlog"], listeners[ports.FULL]["refused"]) == (0, 2)
    # The debug kernel has no security hooks, by which an accept is seen.
    assert lab.config.kernel == "debug" or listeners[ports.GREETS]["waits"]["min_ns"] >= 300e6
    assert tcp["zero_windows"] >= 2 and tcp["resets"] >= 8
    assert "receive window" in set(trace.tcp_states.limit)
    assert trace.nodes["host-b"].network["TcpExtListenOverflows"] == 2
    shakes = trace.journeys[trace.journeys.kind != "data"]
    assert "capsule" not in set(shakes.joined) and "capsule" in set(trace.journeys.joined)
    said = {(f.node, f.culprit): " ".join(f.evidence) for f in report.findings if f.cause == "drops"}
    assert "INPUT hook" in said["host-b", "NETFILTER_DROP"] and ("host-b", "NO_SOCKET") in said
    assert old or "OUTPUT hook" in said["host-a", "NETFILTER_DROP"]


@pytest.mark.soak
def test_a_full_conntrack_table_is_told_from_a_rule(scratch_lab, tmp_path):
    rules = """table ip t {
        chain i { type filter hook prerouting priority raw; tcp dport != 12007 notrack; }
        chain o { type filter hook output priority raw; tcp sport != 12007 notrack; }
        chain c { type filter hook input priority 0; ct state invalid counter; }
    }"""
    prepare = [{"node": "host-b", "command": f"nft '{rules}' && sysctl net.netfilter.nf_conntrack_max=3"}]
    address = scratch_lab.address("host-b")
    client = f"for n in $(seq 9); do sleep 2 | timeout 2 socat - TCP:{address}:12007 & done; wait"
    workload = {"client": "host-a", "server": "host-b", "protocol": "tcp", "port": 12007, "command": client}
    workload["server_command"] = "exec socat TCP-LISTEN:12007,fork PIPE"
    first = findings_of(run_in(scratch_lab, tmp_path, nodes=HOST_NODES, workload=workload, prepare=prepare))[
        0
    ]
    assert (first.cause, first.node, first.culprit) == ("drops", "host-b", "NETFILTER_DROP")
    assert "PREROUTING hook. It was conntrack, as its table was full" in " ".join(first.evidence)


@on(KVM, soak=(XEN,))
def test_a_real_server_under_a_real_client(lab, tmp_path):
    run_scenario(lab, find_scenario("nginx-backlog"), tmp_path, report=False)
    assert not objection("nginx-backlog", tmp_path)


@pytest.mark.soak
@on(XEN)
def test_a_dom0_that_waits_for_its_own_guest_is_not_the_wire(lab, tmp_path):
    weight = "xl sched-credit -d 0 -w {}"
    prepare = [{"node": "host-b", "command": weight.format(16), "undo": weight.format(256)}]
    busy = [{"client": "guest-b", "server": "guest-a", "command": "exec chrt --idle 0 md5sum /dev/zero"}]
    workload = {"tool": "sockperf", "duration": "5s", "rate": 23}
    run = run_in(lab, tmp_path, workload=workload, prepare=prepare, background=busy, path_probe=False)
    first = findings_of(run)[0]
    assert (first.cause, first.node, first.layer) == ("vcpu-wait", "host-b", "wire")
    (run / "captures/host-b.xentrace").unlink()
    assert findings_of(run)[0].cause == "untraced"


@pytest.mark.soak
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("name", CASES)
def test_ten_runs_in_ten_are_right(lab, tmp_path, name):
    wrong = {}
    for number in range(RUNS):
        end_orphans(lab)
        run_scenario(lab, find_scenario(name), tmp_path / str(number), report=False)
        wrong[number] = objection(name, tmp_path / str(number))
    assert not any(wrong.values()), wrong
