# SPDX-License-Identifier: MIT
"""Things come and go under traffic. The fixtures fail a test on any warning from a kernel."""

import pytest

from tests.support.lab import KVM, on
from tests.support.tracing import (
    DEBUG,
    KASAN,
    SINK,
    equip,
    our_allocations,
    start_recorder,
    status,
    stop_recorder,
)
from tests.support.variants import edited, load_core
from timecapsule.analysis.formats.capture import read_capture
from timecapsule.lab import LabError

HOST = "host-a"
ARM = "--arm tap-a --arm eth0"
LOAD = "insmod /tmp/timecapsule.ko {}; insmod /tmp/timecapsule_kvm.ko"
UNLOAD = "rmmod timecapsule_kvm timecapsule"
DEVICES = """ip netns add churn; ip link add churn0 type veth peer name churn1
    ip link set churn0 master br0 up; ip link set churn1 netns churn up
    ip -n churn address add 10.0.0.77/24 dev churn1; ip netns exec churn ping -c 1 -W 1 10.0.0.11
    ip tuntap add churn2 mode tap; ip link set churn2 master br0 up; ip link del churn2
    ip link del churn0; ip netns del churn; modprobe openvswitch; rmmod openvswitch"""
# Loading Open vSwitch turns connection tracking on, and unloading it off. Fragments from either side of that
# moment are never reassembled, with or without our modules. This keeps it on.
TRACK = "nft 'table inet keep { chain c { type filter hook input priority 0; ct state new accept; }; }'"


@pytest.fixture
def busy_lab(equipped_lab):
    """guest-a, recording, exchanges checked traffic with host-a for the whole test."""
    lab = equipped_lab
    lab.run(HOST, TRACK)
    lab.load_modules([HOST, "guest-a"])
    lab.each(lambda node: lab.run(node, "traffic serve"), [HOST, "guest-a"])
    start_recorder(lab, "guest-a", "--window 1s")
    cases = "udp,10.0.0.1,7000,5,64,3000 tcp,10.0.0.1,7001,2,64,20000"
    loop = f"until [ -e /tmp/enough ]; do PATIENCE_MS=60000 traffic {cases} || exit; sleep 0.3; done"
    client = lab.start("guest-a", loop)
    yield lab
    lab.run("guest-a", "touch /tmp/enough")
    errors = client.communicate(timeout=120)[1]
    counters = "nstat -as | grep -i 'udp\\|reasm\\|frag\\|err\\|disc'; ip -s link; ip neighbour"
    assert client.returncode == 0, "\n".join(
        [errors, *lab.each(lambda n: lab.run(n, counters), [HOST, "guest-a"])]
    )


def pulled(lab, tmp_path, source="/tmp/capture"):
    return read_capture(lab.pull(HOST, source, tmp_path / "capture.tcap"))


@pytest.mark.parametrize(
    ("lab_config", "cycles"),
    [pytest.param(KVM, 6, id="short"), pytest.param(DEBUG, 200, id="debug", marks=pytest.mark.soak)],
)
@pytest.mark.timeout(3600)
def test_loading_and_unloading(busy_lab, cycles):
    lab = busy_lab
    before = our_allocations(lab, HOST)
    assert before > 0
    churn = lab.start(HOST, f"until [ -e /tmp/enough ]; do {DEVICES}; sleep 3; done >/dev/null")
    # Every fifth cycle has a recorder, from under which the modules are then pulled.
    script = f"""set -e; trap 'dmesg | grep -v "br0\\|churn\\|openvswitch" | tail -n 20 >&2' EXIT
        for cycle in $(seq {cycles}); do
        [ $((cycle % 5)) != 1 ] || {{ recorder --force -o /tmp/capture --daemon /tmp/recorder.pid {ARM} \
            --points $([ $((cycle % 20)) = 1 ] && echo fine || echo default); sleep 0.2; }}
        {UNLOAD}; {LOAD.format("ring_kib=256")}; done; {UNLOAD}; {LOAD.format("")}; touch /tmp/enough"""
    lab.run(HOST, script, timeout=3000)
    churn.communicate(timeout=120)
    held = (
        "grep -h -A3 'timecapsule\\| 0xffffffffc' /sys/kernel/debug/slab/kmalloc-*/alloc_traces | head -n 60"
    )
    assert our_allocations(lab, HOST) == before, lab.run(HOST, held)


@on(soak=(KVM, DEBUG))
def test_recorders_that_end_badly(busy_lab, tmp_path):
    lab = busy_lab
    hooked = "cat /sys/kernel/tracing/enabled_functions"

    start_recorder(lab, HOST, ARM)
    assert "udp_sendmsg" in lab.run(HOST, hooked)
    second = lab.run(HOST, "recorder -o /tmp/second 2>&1; ls /tmp/second 2>&1", check=False)
    assert "another recorder" in second
    assert "No such file" in second
    lab.run(HOST, "sleep 2; kill -KILL $(cat /tmp/recorder.pid)")
    lab.run(HOST, "until grep -q '^recording 0' /proc/timecapsule/status; do sleep 0.1; done")
    assert lab.run(HOST, hooked) == ""
    capture = pulled(lab, tmp_path)
    assert capture.records
    assert not capture.finished

    lab.run(HOST, "mkdir /tmp/small; mount -t tmpfs -o size=48k small /tmp/small")
    said = lab.run(HOST, f"recorder -o /tmp/small/capture {ARM} 2>&1; echo status $?", timeout=120)
    assert "the disk is full" in said
    assert "status 1" in said
    assert lab.run(HOST, hooked) == ""
    assert pulled(lab, tmp_path, "/tmp/small/capture").records

    lab.run(HOST, f"{UNLOAD}; {LOAD.format('ring_kib=16')}")
    start_recorder(lab, HOST, ARM)
    lab.run(HOST, "kill -STOP $(cat /tmp/recorder.pid)")
    lab.run(HOST, f"traffic udp,10.0.0.11,7002,100,64 flood,10.0.0.11,{SINK},500,64", timeout=120)
    lab.run(HOST, "kill -CONT $(cat /tmp/recorder.pid)")
    stop_recorder(lab, HOST)
    capture = pulled(lab, tmp_path)
    final = capture.statuses[-1]
    assert final["records"]["lost"] > 1000
    assert capture.records + final["records"]["lost"] == final["records"]["made"]
    # The points count their hits apart from the rings, and begins are counted as legs.
    assert final["records"]["made"] >= sum(final["hits"].values()) + final["counters"]["legs"]
    # The guest's replies find the ring crowded.
    counters = status(lab, HOST)
    assert counters["legs"] + counters["throttled"] >= 700


@on(soak=(DEBUG, KASAN))
@pytest.mark.timeout(7200)
def test_guests_come_and_go(busy_lab, tmp_path):
    lab = busy_lab
    start_recorder(lab, HOST, f"{ARM} --no-sched")
    lab.start_guest("guest-a2")
    lab.run("guest-a2", "ping -c 3 10.0.0.11")
    flood = lab.start(HOST, "ping -qf -w 20 10.0.0.21")
    while status(lab, HOST)["icmp.receive"] < 10:  # or the guest may be gone before the flood begins
        assert flood.poll() is None, flood.communicate()
    lab.stop_guest("guest-a2")
    flood.communicate(timeout=60)
    stop_recorder(lab, HOST)
    capture = pulled(lab, tmp_path)
    assert capture.finished
    assert capture.statuses[-1]["hits"]["icmp.receive"] > 0


@on(soak=(KASAN,))
@pytest.mark.timeout(7200)
def test_devices_and_cpus_come_and_go(busy_lab, tmp_path):
    lab = busy_lab
    cpu = "/sys/devices/system/cpu/cpu1/online"
    replug = f"set -e; for round in 1 2 3 4; do echo 0 >{cpu}; sleep 1; echo 1 >{cpu}; sleep 1; done"
    for mode in ("--always-on 1us --histograms 1s", f"{ARM} --points fine"):
        start_recorder(lab, HOST, mode)
        with lab.start(HOST, f"for round in 1 2 3 4; do {DEVICES}; done >/dev/null") as churn:
            lab.run(HOST, replug, timeout=600)
            churn.communicate(timeout=600)
        stop_recorder(lab, HOST)
        capture = pulled(lab, tmp_path)
        assert capture.finished
        assert {block.cpu for block in capture.blocks} == {0, 1}
        assert capture.statuses[-1]["hits"]["vhost.dequeue"] > 0
    # A CPU that is away as a recording starts has a ring when it comes back.
    lab.run(HOST, f"{UNLOAD}; echo 0 >{cpu}; {LOAD.format('always_lift=1')}")
    start_recorder(lab, HOST, ARM)
    lab.run(HOST, f"echo 1 >{cpu}; taskset 2 traffic udp,10.0.0.11,7002,5,64; {UNLOAD}", timeout=300)
    assert 1 in {block.cpu for block in pulled(lab, tmp_path).blocks}


@on(soak=(KASAN,))
@pytest.mark.timeout(7200)
@pytest.mark.kills_a_node
def test_handlers_that_can_be_preempted_make_the_kernel_warn(scratch_lab):
    lab = scratch_lab
    equip(lab, [HOST])
    bare = (("preempt_disable_notrace();", ""), ("preempt_enable_notrace();", ""))
    load_core(lab, HOST, edited("kmod/hook.h", *bare), "kvm")
    with pytest.raises(LabError, match=r"in preemptible .* code|suspicious RCU usage"):
        start_recorder(lab, HOST, ARM)
        lab.run(HOST, "ping -c 3 10.0.0.11")  # vhost reads the tap, and the handler looks that device up
