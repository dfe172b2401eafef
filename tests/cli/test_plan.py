# SPDX-License-Identifier: MIT
"""From nodes' facts to a plan, a first file and a doctor's verdict, on clusters that the lab is not."""

import ipaddress
import tomllib

import pytest

from timecapsule.cli.experiment.file import parse_experiment
from timecapsule.cli.experiment.firstfile import first_file, passed_over, unnamed_guests
from timecapsule.cli.experiment.plan import make_plan
from timecapsule.cli.experiment.topology import link_nodes
from timecapsule.cli.node.domains import Domain, Holder, Nic
from timecapsule.cli.node.health import OPTIONS, examine
from timecapsule.cli.node.survey import TOOLS, Facts, Link
from timecapsule.cli.run import portcheck, verdict
from timecapsule.cli.run.pathprobe import judge, merging_in_hardware, probe_sizes
from timecapsule.cli.run.steps import xentrace_mask
from timecapsule.errors import UserError


def facts(links, routes, domains=(), **sections):
    sections = {
        "release": "6.1.0-x",
        "machine": "x86_64",
        "tools": f"{TOOLS} gcc",
        "headers": "yes",
    } | sections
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
        ({"machine": "aarch64"}, "guest-b: aarch64 has no TSC"),
        ({"release": "6.8.12-4-pve"}, "install proxmox-headers-6.8.12-4-pve"),
        ({"release": "6.8.0-y", "headers": "yes", "compiler": "gcc-12"}, "no compiler; install gcc-12"),
        ({"ftrace": "0"}, "guest-b: function tracing is off"),
        ({"lockdown": "[confidentiality]"}, "guest-b: it forbids tracing"),
        ({"work-dir": ""}, "guest-b: no program can be put in the work folder and run there; set 'work_dir'"),
        ({"run": "/var/tmp/timecapsule.0"}, "guest-b: another run is using this node"),
        ({"tools": "tar setsid insmod"}, "guest-b: sockperf is not there; install sockperf"),
    ],
)
def test_a_node_that_lacks_something_is_named(cluster, sections, message):
    cluster["guest-b"].sections |= sections
    with pytest.raises(UserError, match=message):
        plan_for(cluster)


def hosts_and_guests(cluster):
    hosts = {name: cluster[name] for name in ("host-a", "host-b")}
    nodes = link_nodes(parse_experiment({"nodes": {n: n for n in hosts}}).nodes, hosts)
    return nodes, unnamed_guests(nodes)


def test_a_first_file_keeps_odd_domain_names_and_takes_a_tool_that_is_there(cluster):
    nodes, guests = hosts_and_guests(cluster)
    guests[0].facts, guests[1].facts, guests[1].user = guest(1), guest(2), "debian"
    guests[1].facts.sections["tools"] = "netserver ping"
    text = first_file(nodes, guests, None)
    experiment = parse_experiment(tomllib.loads(text))
    server = experiment.nodes[experiment.workload.server]
    assert (server.domain, server.user, experiment.workload.tool) == ('vm "2"\n', "debian", "netperf")
    assert len(text.splitlines()) <= 15


def test_a_first_file_leaves_out_guests_without_a_login_and_says_what_it_passed_over(cluster):
    cluster["host-a"].links |= {"fc0": Link("fc0", mac="m"), "tun0": Link("tun0")}
    cluster["host-a"].holders = [Holder(7, "firecracker", ["fc0"]), Holder(8, "openvpn", ["tun0"])]
    nodes, guests = hosts_and_guests(cluster)
    assert list(parse_experiment(tomllib.loads(first_file(nodes, guests, None))).nodes) == list(nodes)
    (line,) = passed_over(nodes)
    assert line.startswith("host-a: passed over firecracker (pid 7), which holds fc0")


def link(name, *addresses, **more):
    return Link(name, addresses=[ipaddress.ip_interface(address) for address in addresses], **more)


def vm(number, address, *more):
    nic = link("eth0", address, mac=f"d{number}", driver="virtio_net")
    found = facts([nic, *more], {"0.0.0.0/0": "eth0"})
    found.ssh_address = address.partition("/")[0]
    return found


def holding(number, links, route, **nic):
    domain = Domain("vm", "kvm", nics=[Nic("bridge", f"d{number}", **{"device": "tap0"} | nic)])
    return facts(links, {"0.0.0.0/0": route}, [domain])


def test_the_servers_address_is_not_dockers():
    cluster = {"a": vm(1, "10.1.0.5/24"), "b": vm(2, "10.2.0.5/24", link("docker0", "172.17.0.1/16"))}
    assert plan_for(cluster).workload.address == "10.2.0.5"


def test_libvirts_nat_network_is_not_taken_for_one_that_two_hosts_share():
    def nat(n):
        links = [link("eno1", f"10.0.0.{n}/24", driver="ixgbe"), link("virbr0", "192.168.122.1/24")]
        return holding(n, [*links, link("tap0", master="virbr0")], "eno1")

    cluster = {"h1": nat(1), "h2": nat(2), "a": vm(1, "192.168.122.10/24"), "b": vm(2, "192.168.122.20/24")}
    plan = plan_for(cluster)
    assert plan.notes[0].startswith("192.168.122.20 is behind h2's NAT, where a cannot reach it")
    assert "NAT" in portcheck.explain(plan, "udp", 11111, "No route to host", arrived=False)
    assert plan_for(cluster, workload={"client": "h2", "server": "b"}).notes == []
    cluster["b"].links["eth1"] = link("eth1", "10.9.0.2/24", mac="other", driver="iavf")
    assert (plan_for(cluster).workload.address, plan_for(cluster).notes) == ("10.9.0.2", [])


def test_an_overlay_may_leave_by_a_nic_outside_the_datapath():
    def ovn(n):
        ports = [
            link("tap0", master="ovs-system"),
            link("genev_sys_6081", master="ovs-system", kind="geneve"),
        ]
        nics = [
            link("provider", master="ovs-system", driver="ice"),
            link("under", f"10.0.0.{n}/24", driver="ice"),
        ]
        return holding(n, [link("ovs-system"), *ports, *nics], "under")

    plan = plan_for({"h1": ovn(1), "h2": ovn(2), "a": vm(1, "172.16.0.1/24"), "b": vm(2, "172.16.0.2/24")})
    assert plan.nodes["h1"].uplinks == plan.nodes["h2"].uplinks == ["provider", "under"]


def test_a_tap_in_a_pod_is_not_armed_and_an_internal_port_leads_to_its_nic():
    def pods(n):
        links = [link("ovs-system"), link("eno1", master="ovs-system", driver="ice"), link("tap0")]
        external = link("br-ex", f"10.0.0.{n}/24", kind="openvswitch")
        return holding(n, [*links, external], "br-ex", device=None, foreign="tap0")

    plan = plan_for({"h1": pods(1), "h2": pods(2), "a": vm(1, "10.128.2.2/23"), "b": vm(2, "10.128.0.9/23")})
    assert (plan.nodes["h1"].taps, plan.nodes["h1"].uplinks, plan.path_probe) == ([], ["eno1"], True)
    assert plan.nodes["b"].host.name == "h2" and "another network namespace" in plan.notes[1]


def test_ssh_is_not_traced_on_any_port(cluster):
    cluster["guest-b"].ssh_port = 2222
    assert plan_for(cluster, workload={"tool": "none"}, clock_probes=False).filter == (
        "host 10.0.0.2 and not tcp port 22 and not tcp port 2222"
    )


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({}, "under-load -i 10.0.0.2 -p 11111 -t 10 -m 64 --mps 100 --reply-every 1 --full-rtt"),
        ({"mode": "under-load"}, "under-load -i 10.0.0.2 -p 11111 -t 10 -m 64 --full-rtt"),
        ({"protocol": "tcp"}, "ping-pong -i 10.0.0.2 -p 11111 --tcp -t 10 -m 64 --mps 1000 --full-rtt"),
    ],
)
def test_the_default_workload_does_not_wait_for_a_lost_datagram(cluster, keys, words):
    assert words in " ".join(plan_for(cluster, workload=keys).workload.command)


@pytest.mark.parametrize(
    ("sections", "mask"),
    [
        ({"xl-pools": "Pool-0 4 credit2 y 2"}, "0x23000"),
        ({"xl-pools": "Pool-0 4 null y 2"}, "0x21000"),
        ({"xl-pools": "Pool-0 2 rtds y 1\nold 2 credit y 1"}, "0x23000"),
        ({"xen-guest-type": "PVH"}, None),
    ],
)
def test_xentrace_records_only_what_can_be_read(cluster, sections, mask):
    cluster["host-a"].sections |= {"xen-capabilities": "control_d"} | sections
    plan = plan_for(cluster)
    dom0 = plan.nodes["host-a"]
    assert (xentrace_mask(dom0.facts) if plan.records_xen(dom0) else None) == mask
    assert any("PVH" in note for note in plan.notes) == (mask is None)


@pytest.mark.parametrize(
    ("tool", "output", "failed"),
    [
        ("sockperf", "sockperf: Test ended\nsockperf: No messages were received from the server.\n", True),
        ("sockperf", "sockperf: ERROR: Can`t connect socket (errno=111)\n", True),
        ("sockperf", "sockperf: [Total Run] RunTime=1 sec; SentMessages=9; ReceivedMessages=8\n", False),
        ("netperf", "THROUGHPUT=0.00\nTHROUGHPUT_UNITS=Trans/s\n", True),
        ("netperf", "THROUGHPUT=9.00\nTHROUGHPUT_UNITS=Trans/s\n", False),
    ],
)
def test_a_benchmark_that_measured_nothing_has_failed(cluster, tmp_path, tool, output, failed):
    (tmp_path / "workload").mkdir()
    (tmp_path / "workload/client.txt").write_text(output)
    failure = verdict.failure(plan_for(cluster, workload={"tool": tool}).workload, tmp_path)
    assert ("against 10.0.0.2 port 11111" in (failure or "")) == failed


def test_the_probe_blames_capsules_only_for_what_passes_without():
    plain = "udp 64\nudp 1200\ntcp 64\ntcp 1200\n"
    assert judge(plain, plain, "") is None
    assert "from 1200 bytes" in judge(plain.replace("udp 1200\n", ""), plain, "")
    assert "TCP" in judge(plain.replace("tcp", "tcp-again"), plain, "")
    assert "from 10.0.0.2 port 7" in judge("", "", "10.0.0.2 port 7")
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
        ({"secure-boot": "1", "lockdown": "none [integrity]"}, {("warn", "signing")}),
        ({"debugfs": ""}, {("warn", "debugfs")}),
        ({"compiler": "gcc-12"}, {("fail", "compiler")}),
        ({"ftrace": "0", "config": ""}, {("fail", "ftrace"), ("warn", "options")}),
        ({"work-dir": ""}, {("fail", "work folder")}),
        ({"recording": "recording 1"}, {("warn", "busy")}),
        ({"lockdown": "none [confidentiality]"}, {("fail", "lockdown")}),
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


def crossed(plan):
    return " ".join(f"{node}:{device}" for node, device in plan.devices)


def test_only_the_devices_on_the_path_are_listed_and_in_order(cluster):
    cluster["host-a"].links["vnet7"] = Link("vnet7", master="br0")
    assert crossed(plan_for(cluster)) == (
        "guest-a:eth0 host-a:vnet0 host-a:br0 host-a:bond0.5 host-a:bond0 host-a:ens1 host-a:ens2 "
        "host-b:ens2 host-b:ens1 host-b:bond0 host-b:bond0.5 host-b:br0 host-b:vnet0 guest-b:eth0"
    )


def test_the_path_between_guests_of_one_host_has_no_nic(cluster):
    del cluster["host-b"]
    cluster["host-a"].links["vnet7"] = Link("vnet7", master="br0")
    cluster["host-a"].domains.append(Domain("other", "kvm", nics=[Nic("bridge", "d2", "vnet7")]))
    assert crossed(plan_for(cluster)) == "guest-a:eth0 host-a:vnet0 host-a:br0 host-a:vnet7 guest-b:eth0"


def test_hardware_stamps_are_asked_of_the_uplinks_alone(cluster):
    plan = plan_for(cluster, hardware_stamps=True)
    asked = {name: " ".join(plan.recorder_args(node, [])) for name, node in plan.nodes.items()}
    assert "--hardware-stamps ens1 --hardware-stamps ens2 --" in asked["host-a"]
    assert "hardware" not in asked["guest-a"] + plan_for(cluster).describe()


@pytest.mark.parametrize(
    ("clock", "modes", "filters", "finding"),
    [
        (
            "PTP Hardware Clock: 0",
            "\n\toff\n\ton",
            "\n\tnone\n\tall",
            "what it sends and all that it receives",
        ),
        (
            "Hardware timestamp provider index: 1",
            "\n\ton",
            "\n\tnone\n\tptpv2-event",
            "what it sends, and no more",
        ),
        (
            "PTP Hardware Clock: 2",
            " none",
            "\n\tall      (HWTSTAMP_FILTER_ALL)",
            "all that it receives, and no more",
        ),
        ("PTP Hardware Clock: none", " none", " none", "nothing"),
    ],
)
def test_doctor_says_what_a_nic_can_stamp(clock, modes, filters, finding):
    said = f"{clock}\nHardware Transmit Timestamp Modes:{modes}\nHardware Receive Filter Modes:{filters}"
    node = facts([Link("ens1", driver="ice")], {}, **{"stamps ens1": said})
    assert [c.finding for c in examine(node) if c.topic == "NIC stamps"] == [f"ens1 (ice) stamps {finding}"]
