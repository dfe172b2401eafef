# SPDX-License-Identifier: MIT
"""From nodes' facts to a plan, a first file and a doctor's verdict, on clusters that the lab is not."""

import ipaddress
import tomllib

import pytest

from timecapsule.cli.experiment.file import parse_experiment
from timecapsule.cli.experiment.plan import make_plan
from timecapsule.cli.experiment.template import first_file
from timecapsule.cli.experiment.topology import link_nodes
from timecapsule.cli.node.domains import Domain, Nic
from timecapsule.cli.node.health import OPTIONS, examine
from timecapsule.cli.node.survey import TOOLS, Facts, Link
from timecapsule.cli.run.pathprobe import judge, merging_in_hardware, probe_sizes
from timecapsule.errors import UserError


def facts(links, routes, domains=(), **sections):
    sections = {"release": "6.1.0-x", "machine": "x86_64", "tools": TOOLS, "headers": "yes"} | sections
    routes = [{"dst": network, "dev": device} for network, device in routes.items()]
    return Facts(sections, {link.name: link for link in links}, routes, list(domains))


def guest(number):
    def nic(name, mac, address):
        return Link(name, mac=mac, driver="virtio_net", addresses=[ipaddress.ip_interface(address)])

    links = [
        nic("mgmt", f"m{number}", f"192.0.2.{number}/24"),
        nic("eth0", f"d{number}", f"10.0.0.{number}/24"),
    ]
    found = facts(links, {"0.0.0.0/0": "mgmt", "10.0.0.0/24": "eth0"}, headers="")
    found.ssh_address = f"192.0.2.{number}"
    return found


def host(number):
    """A bridge over a VLAN over a bond, and another for management."""
    links = [
        Link("vnet0", master="br0"),
        Link("vnet1", master="br1"),
        Link("br0"),
        Link("br1"),
        Link("bond0.5", master="br0", lower="bond0"),
        Link("bond0"),
        Link("ens1", master="bond0", driver="ice"),
        Link("ens2", master="bond0", driver="ice"),
        Link("eno1", master="br1", driver="igb"),
    ]
    nics = [Nic("bridge", f"m{number}", "vnet1"), Nic("bridge", f"d{number}", "vnet0")]
    return facts(links, {"0.0.0.0/0": "br1"}, [Domain(f'vm "{number}"\n', "kvm", nics=nics)])


@pytest.fixture
def cluster():
    return {"host-a": host(1), "guest-a": guest(1), "host-b": host(2), "guest-b": guest(2)}


def plan_for(cluster, nodes=None, **keys):
    return make_plan(parse_experiment({"nodes": {n: n for n in cluster} | (nodes or {}), **keys}), cluster)


def test_the_path_is_found_from_destinations_alone(cluster):
    plan = plan_for(cluster)
    load, host_a = plan.workload, plan.nodes["host-a"]
    assert (load.client, load.server, load.address) == ("guest-a", "guest-b", "10.0.0.2")
    assert plan.nodes["guest-b"].host.name == "host-b"
    assert (sorted(host_a.taps), host_a.uplinks) == (["vnet0", "vnet1"], ["ens1", "ens2"])
    assert plan.supplies["guest-b"].names == ["timecapsule", "timecapsule_guest"]
    assert plan.supplies["guest-b"].builder == "host-a"
    assert (plan.filter, plan.path_probe, plan.clock_probes) == ("udp port 11111", True, False)


def test_behind_nat_the_uplink_is_the_routes(cluster):
    del cluster["host-a"].links["bond0.5"]
    assert plan_for(cluster).nodes["host-a"].uplinks == ["eno1"]


def test_no_capsule_goes_to_an_untraced_guest(cluster):
    plan = plan_for(cluster, {"guest-b": {"ssh": "b", "trace": False}})
    assert plan.carry_args(plan.nodes["host-b"], []) == ["--carry", "auto"]


def test_a_guest_without_its_host_carries_only_after_the_probe(cluster):
    del cluster["host-b"]
    plan = plan_for(cluster)
    node = plan.nodes["guest-b"]
    assert node.uplinks == ["eth0"]
    assert plan.carry_args(node, []) == ["--carry", "none"]
    assert plan.carry_args(node, ["eth0"]) == ["--carry", "last", "--arm", "eth0=last"]


def test_capsules_are_said_to_be_lifted_only_where_every_kernel_on_the_way_is_traced(cluster):
    plan = plan_for(cluster)
    assert plan.lifted == ["10.0.0.2", "10.0.0.1"]
    assert " --lifted-to 10.0.0.2 " in " ".join(plan.recorder_args(plan.nodes["host-a"], []))
    for name in cluster:
        assert plan_for(cluster, {name: {"ssh": name, "trace": False}}).lifted == [], name
    assert plan_for({name: facts for name, facts in cluster.items() if name != "host-b"}).lifted == []
    assert plan_for(cluster, workload={"address": "10.0.0.99"}).lifted == []
    cluster["guest-a"].routes.append({"dst": "10.0.0.2", "dev": "eth0", "gateway": "10.0.0.254"})
    assert plan_for(cluster).lifted == []


@pytest.mark.parametrize(
    ("offloads", "doubt"),
    [
        ("generic-receive-offload, rx-gro-list", ""),
        ("generic-receive-offload, large-receive-offload", "ethtool -K ens2 lro off"),
        ("rx-gro-hw", "ethtool -K ens2 rx-gro-hw off"),
        (None, "no ethtool"),
    ],
)
def test_a_nic_that_merges_packets_itself_gets_no_capsule(cluster, offloads, doubt):
    environment = {"offloads ens1": "rx-checksumming"} | ({"offloads ens2": offloads} if offloads else {})
    found = merging_in_hardware(plan_for(cluster).nodes["host-b"], environment)
    assert doubt in found if doubt else found is None


@pytest.mark.parametrize(
    ("release", "level"),
    [
        ("4.18.0-240.22.1.el8_3.x86_64", "fail"),
        ("4.18.0-305.el8.x86_64", "ok"),
        ("4.18.0-553.16.1.el8_10.x86_64", "ok"),
        ("4.19.0+1", "fail"),
        ("5.4.0-200-generic", "fail"),
        ("5.10.0-46-amd64", "ok"),
    ],
)
def test_the_oldest_kernels(release, level):
    checks = examine(facts([], {}, release=release))
    assert [check.level for check in checks if check.topic == "kernel"] == [level]


def test_one_way_workloads_get_clock_probes(cluster):
    plan = plan_for(cluster, workload={"tool": "netperf", "mode": "TCP_STREAM"})
    assert plan.filter == "(tcp port 11111) or (udp port 11110)"


def test_twin_mac_addresses_are_not_guessed_between(cluster):
    cluster["host-b"] = host(1)
    with pytest.raises(UserError, match="give its 'host' and 'domain'"):
        plan_for(cluster)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"release": "5.14.0-y"}, "guest-b: no headers for Linux 5.14.0-y; install linux-headers-5.14.0-y"),
        ({"release": "5.14.0-y", "headers": "yes", "tools": "make"}, "guest-b: no compiler"),
        ({"machine": "aarch64"}, "guest-b: it is aarch64"),
        ({"tools": "tar setsid insmod"}, "guest-b: sockperf is not there; install sockperf"),
    ],
)
def test_a_node_that_lacks_something_is_named(cluster, sections, message):
    cluster["guest-b"].sections |= sections
    with pytest.raises(UserError, match=message):
        plan_for(cluster)


def test_a_first_file_keeps_odd_domain_names(cluster):
    hosts = {name: cluster[name] for name in ("host-a", "host-b")}
    text = first_file(link_nodes(parse_experiment({"nodes": {n: n for n in hosts}}).nodes, hosts), None)
    experiment = parse_experiment(tomllib.loads(text))
    assert experiment.nodes[experiment.workload.server].domain == 'vm "2"\n'
    assert len(text.splitlines()) <= 15


def test_the_probe_blames_capsules_only_for_what_passes_without():
    plain = "udp 64\nudp 1200\ntcp 64\ntcp 1200\n"
    assert judge(plain, plain) is None
    assert "from 1200 bytes" in judge(plain.replace("udp 1200\n", ""), plain)
    assert "TCP" in judge(plain.replace("tcp", "tcp-again"), plain)
    assert "firewalls" in judge("", "")
    assert (max(probe_sizes(1500, "10.0.0.1")), max(probe_sizes(1280, "fd00::1"))) == (1472, 1232)


HEALTHY = {
    "config": "\n".join(f"CONFIG_{name}=y" for name in OPTIONS),
    "cpu-flags": "constant_tsc nonstop_tsc",
    "clocksources": "tsc hpet",
    "modules": "kvm vhost_net",
    "lockdown": "[none] integrity confidentiality",
    "debugfs": "yes",
    "user": "0",
}


@pytest.mark.parametrize(
    ("sections", "expected"),
    [
        ({}, set()),
        ({"machine": "aarch64"}, {("fail", "architecture")}),
        ({"release": "4.18.0-240.el8"}, {("fail", "kernel")}),
        ({"headers": ""}, {("fail", "headers")}),
        ({"headers": "", "installed": "extra/timecapsule.ko"}, set()),
        ({"config": HEALTHY["config"].replace("DYNAMIC", "")}, {("fail", "options")}),
        ({"secure-boot": "1", "lockdown": "none [integrity]"}, {("warn", "signing"), ("warn", "debugfs")}),
        ({"lockdown": "none [confidentiality]"}, {("fail", "lockdown"), ("warn", "debugfs")}),
        ({"clocksources": "hpet"}, {("warn", "TSC")}),
        ({"modules": "kvm"}, {("warn", "vhost")}),
        ({"sriov": "ens1"}, {("warn", "paths")}),
    ],
)
def test_doctor(sections, expected):
    node = host(1)
    node.sections |= HEALTHY | sections
    problems = [check for check in examine(node) if check.level != "ok"]
    assert {(check.level, check.topic) for check in problems} == expected
    assert all(check.mend for check in problems)


def test_doctor_names_each_path_that_it_cannot_see():
    node = host(1)
    node.sections |= HEALTHY | {"tc-offload": "ens1"}
    node.domains[0].nics = [Nic("vhostuser"), Nic("hostdev"), Nic("vdpa")]
    node.links["ens2"].xdp = True
    found = [check.finding.split()[0] for check in examine(node) if check.topic == "paths"]
    assert found == ["vhost-user", "SR-IOV", "vDPA", "offloaded", "XDP"]
