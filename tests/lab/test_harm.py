# SPDX-License-Identifier: MIT
"""Each way in which a trailer can do harm: there is none with our rule, and there is with the rule taken out.

One build of the core has a switch in front of every rule. With no switch set it is the product's code.
"""

from contextlib import contextmanager

import pytest

from tests.support.lab import KVM, XEN, on
from tests.support.tracing import (
    SINK,
    checksum_errors,
    equip,
    everywhere,
    recording,
    start_recorder,
    status,
)
from tests.support.variants import edited, load_core
from timecapsule.analysis.formats.records import Flag, Type
from timecapsule.lab import LabConfig, LabError

SERVER = "10.0.0.12"

# The text of each rule in kmod/capsule.c, and the same with the switch OFF.
RULES = {
    "seal": ("\t/* Shapers charge", "\tif (OFF)\n\t\tcapsule->seal = 0;\n\t/* Shapers charge"),
    "checksum": (
        "if (skb->ip_summed == CHECKSUM_PARTIAL) {",
        "if (!OFF && skb->ip_summed == CHECKSUM_PARTIAL) {",
    ),
    "path_mtu": ("tc_settings.path_mtu);", "OFF ? 65535U : tc_settings.path_mtu);"),
    "retransmit": ("flight->flags & TC_LEG_RETRANSMIT", "(!OFF && flight->flags & TC_LEG_RETRANSMIT)"),
    "gso": ("if (skb_is_gso(skb)) {", "if (!OFF && skb_is_gso(skb)) {"),
    "push": ("!packet->push", "(!OFF && !packet->push)"),
    "unshare": ("|| skb_cloned(skb))", "|| (!OFF && skb_cloned(skb)))"),
    "timestamp": ("if (skb_shinfo(skb)->tx_flags", "if (!OFF && skb_shinfo(skb)->tx_flags"),
    "zerocopy": ("&& skb_zcopy(skb))", "&& !OFF && skb_zcopy(skb))"),
    "shaper": ("pkt_len += size;", "pkt_len += OFF ? 0 : size;"),
    "frame_limit": ("if (skb->len <= device->frame_limit)", "if (!OFF && skb->len <= device->frame_limit)"),
    "read_only": (
        "\tif (verdict == TC_CAPSULE_ABSENT)",
        "\tif (OFF)\n\t\tskb_store_bits(skb, packet->end, capsule, size);\n"
        "\tif (verdict == TC_CAPSULE_ABSENT)",
    ),
}


def switched_source():
    include = '#include "order.h"\n'
    switches = [
        (rule, switched.replace("OFF", f"(without & {1 << bit})"))
        for bit, (rule, switched) in enumerate(RULES.values())
    ]
    parameter = (include, f"{include}static int without;\nmodule_param(without, int, 0600);\n")
    return edited("kmod/capsule.c", *switches, parameter)


def load_switched(lab, node):
    load_core(lab, node, switched_source())
    lab.load_modules([node])


@contextmanager
def without(lab, node, *rules):
    switches = "/sys/module/timecapsule/parameters/without"
    lab.run(node, f"echo {sum(1 << list(RULES).index(rule) for rule in rules)} >{switches}")
    yield
    lab.run(node, f"echo 0 >{switches}")


def lone_sender(lab):
    """guest-a appends capsules, and no other node knows of them."""
    load_switched(lab, "guest-a")
    lab.run("guest-b", "traffic serve")
    start_recorder(lab, "guest-a")


def outcome(lab, case, patience=20, server=SERVER):
    """What went wrong with a case of `traffic`, or an empty string."""
    kind, rest = case.split(",", 1)
    command = f"PATIENCE_MS={patience}000 traffic {kind},{server},{rest} 2>&1 >/dev/null"
    return lab.run("guest-a", command, check=False).rpartition(": ")[2].strip()


def sent(lab):
    return status(lab, "guest-a")["capsules_sent"]


def test_every_rule_is_where_the_switches_expect():
    assert switched_source()["kmod/capsule.c"].count(b"(without & ") == len(RULES)


@pytest.mark.soak
def test_a_shaper_is_charged_for_the_capsule(equipped_lab):
    lab = equipped_lab
    lone_sender(lab)
    lab.run("guest-a", "tc qdisc replace dev eth0 root tbf rate 1gbit burst 100k limit 100k")
    # The two counters cannot be read at once, so a reading stands only if nothing was sent during it.
    script = f"""driver() {{ cat /sys/class/net/eth0/statistics/tx_bytes; }}
        gap() {{
            until bytes=$(driver); shaper=$(tc -s qdisc show dev eth0 | awk '/Sent/ {{ print $2 }}')
                [ $bytes = $(driver) ]; do :; done
            echo $((bytes - shaper))
        }}
        before=$(gap); traffic udp,{SERVER},7000,50,64; echo $(($(gap) - before))"""

    # The driver counts a packet once it is completed. A stray ARP or ND packet is worth less than this.
    assert abs(int(lab.run("guest-a", script))) < 200
    assert sent(lab) == 50
    with without(lab, "guest-a", "shaper"):
        assert int(lab.run("guest-a", script)) > 1000
    assert sent(lab) == 100


def test_rules_of_the_sender(equipped_lab):
    lab = equipped_lab
    lone_sender(lab)
    errors = checksum_errors(lab)

    # The host finishes the checksum, over the trailer too.
    with without(lab, "guest-a", "checksum"):
        assert not outcome(lab, "udp,7000,5,64")
    assert sent(lab) == 5
    assert checksum_errors(lab) == errors
    with without(lab, "guest-a", "checksum", "seal"):
        assert outcome(lab, "udp,7000,1,64", patience=1) == "timed out"
    assert checksum_errors(lab) > errors

    assert not outcome(lab, "stamps,7000,3,64")
    with without(lab, "guest-a", "timestamp"):
        assert outcome(lab, "stamps,7000,3,64") == "wrong bytes in the error queue"

    assert not outcome(lab, "zerocopy,7005,3,1000")
    with without(lab, "guest-a", "zerocopy"):
        assert outcome(lab, "zerocopy,7005,3,1000") == "the data was copied"

    # A small segment size makes a GSO skb that is short enough for a capsule. host-a segments it for a
    # container, which trusts the checksum.
    lab.run(
        "host-a",
        """ip netns add box; ip link add veth type veth peer name eth0 netns box; ethtool -K veth tso off
        ip link set veth master br0 up; ip -n box link set eth0 up
        ip -n box address add 10.0.0.77/24 dev eth0
        ip -n box route add 10.0.0.11 dev eth0 advmss 400""",
    )

    def delivered(port):
        reader = f"ip netns exec box socat -u -T 2 TCP-LISTEN:{port} - | wc -c"
        listening = f"until ip netns exec box ss -ltn | grep -q :{port}; do sleep 0.1; done"
        server = lab.start("host-a", reader)
        lab.run("host-a", listening)
        outcome(lab, f"tcp,{port},1,700", patience=1, server="10.0.0.77")
        return int(server.communicate(timeout=30)[0])

    assert delivered(7001) == 700
    # The kernel warns if asked to finish a GSO skb's checksum, so that rule goes too.
    with without(lab, "guest-a", "gso", "checksum"):
        assert delivered(7002) > 700

    # The fault in GRO that this rule avoids is mended in the lab's kernels, so only the rule shows.
    before = status(lab, "guest-a")
    assert not outcome(lab, "more,7004,1,500")
    after = status(lab, "guest-a")
    assert after["keyed_tcp"] - before["keyed_tcp"] >= 4
    with without(lab, "guest-a", "push"):
        assert not outcome(lab, "more,7004,1,500")
    assert sent(lab) - after["capsules_sent"] >= 5

    lab.wire(mtu=1400)
    assert not outcome(lab, "udp,7000,3,1372")
    with without(lab, "guest-a", "path_mtu"):
        assert outcome(lab, "udp,7000,1,1372", patience=1) == "timed out"
        # Even with a wrong budget, TCP gets through at its second try.
        assert not outcome(lab, "tcp,7003,2,1348")
    with without(lab, "guest-a", "path_mtu", "retransmit"):
        assert outcome(lab, "tcp,7003,1,1348", patience=3) == "timed out"


@pytest.mark.soak
@on(LabConfig(nic="e1000e"))
def test_an_offload_engine_that_sums_to_the_end_of_the_frame(equipped_lab):
    lab = equipped_lab
    lone_sender(lab)
    assert not outcome(lab, "udp,7000,5,64")
    assert not outcome(lab, "tcp,7000,5,64")
    assert sent(lab) == 10
    with without(lab, "guest-a", "checksum"):
        assert outcome(lab, "udp,7000,1,64", patience=2) == "timed out"


@pytest.mark.soak
def test_flooded_copies_get_capsules_of_their_own(equipped_lab, tmp_path):
    lab = equipped_lab
    load_switched(lab, "host-a")
    lab.load_modules(["guest-a", "host-b"])
    # The delay keeps the first copy in the host until the second has been written.
    lab.run("host-a", "for link in eth0 tap-a; do tc qdisc replace dev $link root netem delay 20ms; done")

    def capsules_as_sent(name):
        nodes = {"host-a": "--arm eth0 --arm tap-a", "guest-a": "", "host-b": ""}
        with recording(lab, tmp_path / name, nodes, "dst 10.0.0.255") as run:
            lab.run("host-a", "ping -qb -c 5 -i 0.1 -W 0.3 10.0.0.255", check=False)
        flags = {}
        for node in ("guest-a", "host-b"):
            records, _ = run.records(node)
            flags[node] = [
                each & (Flag.CAPSULE | Flag.FULL)
                for each in records["a"][records["type"] == Type.BEGIN].tolist()
                if not each & Flag.FORK
            ]
        return flags == {"guest-a": [Flag.CAPSULE | Flag.FULL] * 5, "host-b": [Flag.CAPSULE] * 5}

    assert capsules_as_sent("with")
    with without(lab, "host-a", "unshare"):
        assert not capsules_as_sent("without")


@pytest.mark.soak
@on(XEN)
@pytest.mark.kills_a_node
def test_rules_for_xen(scratch_lab):
    lab = scratch_lab
    equip(lab)
    lone_sender(lab)

    def frames(size):
        script = (
            "count() { cat /sys/class/net/eth0/statistics/tx_bytes; };"
            f"before=$(count); traffic flood,{SERVER},{SINK},500,{size}; sleep 1; echo $(($(count) - before))"
        )
        return int(lab.run("guest-a", script)) // 500

    assert not outcome(lab, "udp,7000,1,64")
    assert [frames(64), frames(80)] == [128, 122]
    with without(lab, "guest-a", "frame_limit"):
        assert frames(64) > 128

    load_switched(lab, "host-a")
    start_recorder(lab, "host-a", "--arm eth0")
    assert not outcome(lab, "udp,7000,5,1000")
    assert status(lab, "host-a")["capsules_lifted"] == 5
    lab.check()
    with pytest.raises(LabError, match=r"page fault|skb_store_bits"), without(lab, "host-a", "read_only"):
        outcome(lab, "udp,7000,5,1000", patience=3)


@pytest.mark.soak
@on(KVM)
def test_other_kinds_of_tcp_and_ipsec_pass_unharmed(equipped_lab, tmp_path):
    lab = equipped_lab
    lab.load_modules()
    errors = checksum_errors(lab)
    lab.run("guest-b", "traffic serve mptcp")
    lab.run("guest-a", "traffic serve md5")
    lab.run("host-b", "traffic serve")
    with recording(lab, tmp_path, everywhere(lab), "net 10.0.0.0/24 or net fd00::/64"):
        for node, kind, server in (
            ("guest-a", "mptcp", SERVER),
            ("guest-b", "md5", "fd00::11"),
            ("guest-a", "sendfile", "10.0.0.2"),
            ("guest-a", "zerocopy", "10.0.0.2"),
        ):
            before = status(lab, node)["capsules_sent"]
            lab.run(node, f"traffic {kind},{server},7000,4,1,64,1000 {kind},{server},7001,1,200000")
            carried = status(lab, node)["capsules_sent"] - before
            assert carried == 0 if kind == "zerocopy" else carried >= 12, kind
        assert "MPTcpExtMPCapableACKRX 2" in " ".join(lab.run("guest-b", "nstat -as").split())

        keys = f"enc cbc(aes) 0x{'7' * 32} auth hmac(sha1) 0x{'7' * 40}"
        for node, own, other in (("guest-a", "10.0.0.11", "10.0.0.2"), ("host-b", "10.0.0.2", "10.0.0.11")):
            lines = [
                line
                for way, source, target in (("out", own, other), ("in", other, own))
                for line in (
                    f"xfrm state add src {source} dst {target} proto esp spi 300 {keys}",
                    f"xfrm policy add src {source} dst {target} dir {way} tmpl proto esp",
                )
            ]
            lab.run(node, "ip -batch -", input="\n".join(lines).encode(), timeout=120)
        lab.run("guest-a", "traffic udp,10.0.0.2,7002,4,1,64,1000 tcp,10.0.0.2,7002,2,1,64,100000")
        assert "oseq 0x0," not in lab.run("guest-a", "ip xfrm state list dst 10.0.0.2")
    lab.each(lambda node: lab.run(node, "ip xfrm policy flush; ip xfrm state flush"), ["guest-a", "host-b"])
    assert checksum_errors(lab) == errors
