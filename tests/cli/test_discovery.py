# SPDX-License-Identifier: MIT
"""Reading what libvirt, xl and QEMU say about guests."""

from pathlib import Path

import pytest

from timecapsule.cli.node.domains import Nic, parse_libvirt, parse_qemu, parse_threads, parse_xl
from timecapsule.errors import UserError

SAMPLES = Path(__file__).parents[3] / "shared" / "samples"
# The domain's type, id, machine and vCPUs; then each NIC's kind, device, bridge, lower, model and queues.
EXPECTED = {
    "kvm-bridge-sriov": (
        ("kvm", 5, 1),
        [("bridge", "vnet2", ";vdsmdummy;", None, "virtio", 1), ("hostdev", None, None, None, None, 1)],
    ),
    "kvm-macvtap": (
        ("kvm", 1, 1),
        [("direct", "macvtap0", None, "ma1", "e1000", 1), ("bridge", "macvtap1", "br0", None, "e1000", 1)],
    ),
    "qemu-multiqueue": (("qemu", None, 1), [("user", None, None, None, "virtio", 5)]),
    "xen-pv": (("xen", None, 4), [("bridge", None, "br0", None, None, 1)]),
    "xen-hvm": (("xen", None, 1), [("bridge", None, "testsuitebr0", None, "e1000", 1)]),
}


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_public_libvirt_files(name, saved):
    path = SAMPLES / f"libvirt-{name}.xml"
    if not path.exists():
        pytest.skip("the public samples are absent")
    domain = parse_libvirt(saved(path.read_text()))
    nics = [(nic.kind, nic.device, nic.bridge, nic.lower, nic.model, nic.queues) for nic in domain.nics]
    assert ((domain.kind, domain.id, domain.vcpus), nics) == EXPECTED[name]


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
