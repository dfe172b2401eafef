# SPDX-License-Identifier: MIT
"""Reading what libvirt, xl and QEMU say about guests."""

import ipaddress
import json
import os
import shutil
import subprocess

import pytest

from timecapsule.cli.node import addresses
from timecapsule.cli.node.domains import Domain, Nic, parse_libvirt, parse_qemu, parse_threads, parse_xl
from timecapsule.cli.node.environment import parse_environment, versions_script
from timecapsule.cli.node.shell import Shell
from timecapsule.cli.node.survey import Facts, Link, parse_survey
from timecapsule.errors import UserError

DOMAIN = """<domain type='{kind}'{id}>
  <name>web</name>
  <vcpu placement='static'{current}>4</vcpu>
  <devices>
    <disk type='file'><source file='/web.img'/><target dev='vda'/><driver queues='9'/></disk>
    {nics}
    <channel type='unix'><source mode='bind'/><target type='virtio'/></channel>
  </devices>
</domain>
"""
# Each NIC's type and elements; then its device, bridge, lower device, model and queues.
NICS = [
    (
        "bridge",
        "<source bridge=';odd;'/><target dev='vnet2'/><model type='virtio'/>",
        ("vnet2", ";odd;", None, "virtio", 1),
    ),
    ("bridge", '<source bridge="br0"/><script path="vif-bridge"/>', (None, "br0", None, None, 1)),
    ("hostdev", "<driver name='vfio'/><source><address type='pci'/></source>", (None, None, None, None, 1)),
    (
        "direct",
        "<source dev='eno1' mode='bridge'/><target dev='macvtap0'/><model type='e1000'/>",
        ("macvtap0", None, "eno1", "e1000", 1),
    ),
    ("user", "<model type='virtio'/><driver name='vhost' queues='5'/>", (None, None, None, "virtio", 5)),
]


@pytest.mark.parametrize(
    ("kind", "number", "current"), [("kvm", 5, 2), ("qemu", None, None), ("xen", -1, None)]
)
@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_libvirt(kind, number, current, saved):
    text = DOMAIN.format(
        kind=kind,
        id=f" id='{number}'" if number else "",
        current=f" current='{current}'" if current else "",
        nics="\n".join(f"<interface type='{kind}'>{inside}</interface>" for kind, inside, _ in NICS),
    )
    domain = parse_libvirt(saved(text))
    assert (domain.kind, domain.id, domain.vcpus) == (kind, 5 if kind == "kvm" else None, current or 4)
    nics = [(nic.kind, (nic.device, nic.bridge, nic.lower, nic.model, nic.queues)) for nic in domain.nics]
    assert nics == [(kind, expected) for kind, _, expected in NICS]


def test_a_running_xen_domain_gets_its_vif_names():
    nic = "<interface type='bridge'><mac address='00:16:3E:00:00:01'/></interface>"
    domain = parse_libvirt(f"<domain type='xen' id='7'><name>a</name><devices>{nic}{nic}</devices></domain>")
    assert [nic.device for nic in domain.nics] == ["vif7.0", "vif7.1"]
    assert domain.nics[0].mac == "00:16:3e:00:00:01"


def test_broken_xml_names_the_node():
    with pytest.raises(UserError, match=r"^host-a: not a domain's XML"):
        parse_libvirt("<domain", "host-a")


def test_xl():
    listing = (
        "Name            ID   Mem VCPUs\tState\tTime(s)\n"
        "Domain-0         0  1200     1     r-----      14.2\n"
        "web 1 2          3   512     2     -b----       5.0\n"
    )
    vifs = (
        '/local/domain/0/backend/vif/3/0/mac = "00:16:3e:00:00:01"\n'
        '/local/domain/0/backend/vif/3/0/bridge = "br0"\n'
        '/local/domain/0/backend/vif/3/1/vifname = "web"\n'
    )
    (domain,) = parse_xl(listing, vifs)
    assert (domain.name, domain.id, domain.vcpus) == ("web 1 2", 3, 2)
    assert domain.nics == [Nic("bridge", "00:16:3e:00:00:01", "vif3.0", "br0"), Nic("bridge", None, "web")]


@pytest.mark.parametrize(
    ("arguments", "taps"),
    [
        ("-netdev tap,id=n,ifname=tap7 -device virtio-net-pci,netdev=n,mac=52:54:00:00:00:0A", {}),
        ("--netdev tap,id=n,fds=9:10 --device e1000,netdev=n,mac=52:54:00:00:00:0a", {"8": "x", "9": "tap7"}),
        ("-nic bridge,br=br0,mac=52:54:00:00:00:0a", {"12": "tap7"}),
        (
            '-netdev {"type":"tap","fd":"9","id":"n"} -device {"netdev":"n","mac":"52:54:00:00:00:0a"}',
            {"9": "tap7"},
        ),
    ],
)
def test_qemu_without_libvirt(arguments, taps):
    domain = parse_qemu(40, ["qemu", "-name", "guest=a,,b,debug-threads=on", *arguments.split()], taps)
    assert (domain.name, domain.pid) == ("a,b", 40)
    assert [(nic.mac, nic.device) for nic in domain.nics] == [("52:54:00:00:00:0a", "tap7")]


def test_a_vpn_that_holds_a_tap_is_no_guest():
    assert parse_qemu(40, ["openvpn", "--dev", "tap0"], {"3": "tap0"}) is None


def test_threads():
    status = "".join(
        f"/proc/9/task/{number}/status:Name:\t{name}\n/proc/9/task/{number}/status:Cpus_allowed_list:\t2-3\n"
        for number, name in ((9, "qemu"), (10, "CPU 0/KVM"), (11, "vhost-9"))
    )
    assert [(thread.id, thread.cpus) for thread in parse_threads(status)] == [(10, "2-3"), (11, "2-3")]


def surveyed(*processes):
    """Each is its arguments, its tap, and its network namespace."""
    sections = dict.fromkeys(("drivers", "routes", "routes6", "descriptors", "arguments", "threads"), "")
    sections |= {"links": "[]", "namespaces": "/proc/self/ns/net:net:[1]\n"}
    for pid, (arguments, tap, namespace) in enumerate(processes, 10):
        sections["descriptors"] += f"/proc/{pid}/fd/9:/dev/net/tun\n/proc/{pid}/fdinfo/9:iff:\t{tap}\n"
        sections["arguments"] += "".join(f"/proc/{pid}/cmdline:{word}\n" for word in arguments.split())
        sections["threads"] += f"/proc/{pid}/task/{pid}1/status:Name:\tCPU 0/KVM\n"
        sections["threads"] += f"/proc/{pid}2/status:Name:\tvhost-{pid}\n"
        sections["namespaces"] += f"/proc/{pid}/ns/net:net:[{namespace}]\n"
    return parse_survey("host", "".join(f"\x1e{title}\n{body}" for title, body in sections.items()))


def test_proxmox_a_container_a_pod_and_another_vmm():
    proxmox = (
        "/usr/bin/kvm -id {0} -name web,debug-threads=on -smbios type=1,uuid=u{0} "
        "-netdev type=tap,id=net0,ifname=tap{0}i0 -device virtio-net-pci,mac=BC:24:11:00:00:01,netdev=net0"
    )
    libvirt = 'qemu -name guest={} -netdev {{"type":"tap","fd":"9","id":"n"}} -device {{"netdev":"n"}}'
    facts = surveyed(
        (proxmox.format(100), "tap100i0", 1),
        (proxmox.format(101), "tap101i0", 1),
        (libvirt.format("instance-1"), "tapa1", 1),
        (libvirt.format("default_vm"), "tap0", 2),
        ("/bin/firecracker --api-sock x", "fc0", 1),
    )
    assert [
        (each.name, each.proxmox_id, each.nics[0].device, each.nics[0].foreign) for each in facts.domains
    ] == [
        ("web-100", 100, "tap100i0", None),
        ("web-101", 101, "tap101i0", None),
        ("instance-1", None, "tapa1", None),
        ("default_vm", None, None, "tap0"),
    ]
    assert [thread.id for thread in facts.domains[1].threads] == [111, 112]
    assert facts.holders == [(14, "firecracker", ["fc0"])]


def test_a_guests_addresses_from_leases_neighbours_and_proxmoxs_agent():
    mac = "52:54:00:00:00:01"
    agent = [
        {
            "hardware-address": mac,
            "ip-addresses": [{"ip-address": a} for a in ("fe80::1", "fd00::1", "10.0.0.1")],
        },
        {"hardware-address": "02:42:00:00:00:01", "ip-addresses": [{"ip-address": "172.17.0.1"}]},
    ]
    tables = f" vnet0 {mac} ipv4 192.168.122.9/24\n10.0.0.7 dev br0 lladdr 52:54:00:00:00:07 STALE"
    output = f"\x1etables\n{tables}\n\x1eproxmox\n"
    assert addresses.parse_known(output + json.dumps(agent), [mac]) == [
        "10.0.0.1",
        "192.168.122.9",
        "fd00::1",
    ]
    assert addresses.parse_known(output + "[7]", [mac]) == ["192.168.122.9"]


def test_a_guest_is_looked_for_on_the_networks_of_its_bridge():
    """Proxmox's firewall puts a bridge and a veth pair before that one."""
    own = [ipaddress.ip_interface("10.1.77.2/16")]
    links = [
        Link("tap0", master="fwbr"),
        Link("fwbr"),
        Link("fwln", master="fwbr", lower="fwpr"),
        Link("fwpr", master="vmbr0", lower="fwln"),
        Link("vmbr0", addresses=own, has_link_local=True),
        Link("other", addresses=[ipaddress.ip_interface("192.0.2.1/24")]),
    ]
    facts, nic = (
        Facts({}, {link.name: link for link in links}, [], []),
        Nic("tap", "52:54:00:0a:0b:0c", "tap0"),
    )
    assert addresses.search_ranges(facts, nic) == ["10.1.64.0", "4096"]
    assert addresses.link_local(facts, nic) == "fe80::5054:ff:fe0a:b0c%vmbr0"


def test_both_halves_of_adaptive_coalescing():
    output = "\x1ecoalescing eth0\nAdaptive RX: on  TX: off\nrx-usecs: 3\ntx-usecs: n/a\n"
    assert parse_environment(output, []) == {"coalescing eth0": "Adaptive RX=on, Adaptive TX=off, rx-usecs=3"}


def test_a_devices_driver_rings_and_features():
    said = {
        "driver ens1": "driver: ice\nversion: 6.8.0\nfirmware-version: 4.20 0x8001 1.3\nbus-info: 0000:3b",
        "driver eth0": "driver: virtio_net\nversion: 1.0.0\nfirmware-version: \nbus-info: 0000:00:03.0",
        "rings ens1": "Pre-set maximums:\nRX:\t\t8160\nTX:\t\t8160\nCurrent hardware settings:\nRX:\t\t2048\n"
        "RX Mini:\tn/a\nTX:\t\t256\nRX Buf Len:\t2048",
        "speed (Mb/s) eth0": "-1",
        "virtio features eth0": "".join("01"[bit in (0, 15, 29, 34, 45, 63)] for bit in range(64)),
        "queues vnet0": "1",
    }
    nics = [Nic("tap", device="vnet0", vhost=False), Nic("tap", device="vnet1", vhost=True)]
    output = "".join(f"\x1e{title}\n{text}\n" for title, text in said.items())
    assert parse_environment(output, [Domain("vm", "kvm", nics=nics)]) == {
        "driver ens1": "ice 6.8.0, firmware 4.20 0x8001 1.3",
        "driver eth0": "virtio_net 1.0.0",
        "rings ens1": "RX 2048, TX 256",
        "virtio features eth0": "CSUM, MRG_RXBUF, EVENT_IDX, RING_PACKED, bit 45, SPEED_DUPLEX",
        "queues vnet0": "1",
        "vhost vnet0": "off",
    }


@pytest.mark.parametrize(
    ("backend", "vhost"),
    [
        ("tap,id=n,vhost=on", True),
        ("tap,id=n,fds=3:4,vhostfds=5:6", True),
        ('{"type":"tap","id":"n","fd":"3","vhost":true,"vhostfd":"4"}', True),
        ("tap,id=n", False),
    ],
)
def test_whether_vhost_is_on(backend, vhost):
    words = ["qemu", "-netdev", backend, "-device", "virtio-net-pci,netdev=n"]
    assert parse_qemu(1, words, {}).nics[0].vhost is vhost


def test_a_process_that_only_looks_like_qemu_is_not_run(tmp_path):
    program = shutil.copy(shutil.which("sleep"), tmp_path / "qemu-system-x86_64")
    with subprocess.Popen([program, "60"]) as process:
        said = Shell("node").run(versions_script([Domain("vm", "kvm", pid=process.pid)]))
        process.kill()
    found = parse_environment(said, [])
    assert found["QEMU"] == "not known, as it is not installed under /usr"
    assert os.uname().release in found["kernel build"]


def test_a_qdiscs_handle_that_the_kernel_chose_is_no_difference():
    said = "\x1eqdiscs\nqdisc tbf 1: dev eth0 root\nqdisc bfifo {}: dev eth0 parent 1: limit 8000b"
    one, other = (parse_environment(said.format(handle), []) for handle in ("8002", "80a3"))
    assert one == other and "tbf 1:" in one["qdiscs"] and "8000b" in one["qdiscs"]
