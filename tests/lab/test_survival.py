# SPDX-License-Identifier: MIT
"""Whether our modules add to the guests that the emulator kills on a host with several CPUs.

A guest under traffic leaves for its host as often as it can, while another begins to boot again and again
and the host moves their memory about. In the arm `bare` that is all. In `ours` the recorders start and stop
meanwhile, and in `control` tracefs switches the same tracepoints and functions. The arms take turns until
each has had TIMECAPSULE_SURVIVAL_SECONDS. `pytest -s` shows each death, and the counts. Load the machine
meanwhile.
"""

import os
import time
from collections import Counter

import pytest
from scipy.stats import binom

from tests.support.tracing import FILTER, equip, program
from timecapsule.lab import LabConfig, LabError

CONFIG = LabConfig(hosts=1, host_cpus=2, vcpus=2, queues=2)
SECONDS = int(os.environ.get("TIMECAPSULE_SURVIVAL_SECONDS", 600))
TURN = 120
ARMS = ("bare", "control", "ours")
EVENTS = """net_dev_queue netif_receive_skb skb_copy_datagram_iovec net_dev_start_xmit net_dev_xmit
    consume_skb kfree_skb tcp_probe tcp_rcv_space_adjust sched_switch sched_waking suspend_resume cpu_idle
    softirq_exit kvm_entry kvm_apic_accept_irq kvm_vcpu_wakeup kvm_userspace_exit kvm_write_tsc_offset"""
FUNCTIONS = """udp_sendmsg udpv6_sendmsg raw_sendmsg rawv6_sendmsg ping_v4_sendmsg tcp_sendmsg tcp_data_ready
    tcp_push __tcp_push_pending_frames __udp_enqueue_schedule_skb skb_consume_udp icmp_rcv icmpv6_rcv
    __neigh_event_send __napi_schedule __napi_schedule_irqoff __napi_poll sock_def_readable throttle_cfs_rq
    unthrottle_cfs_rq vhost_poll_wakeup handle_tx_kick vhost_add_used_and_signal_n"""
CONTROL = f"""cd /sys/kernel/tracing
    for function in {" ".join(FUNCTIONS.split())}; do echo $function >>set_ftrace_filter; done 2>/dev/null
    grep -q udp_sendmsg set_ftrace_filter || exit
    events=$(for event in {" ".join(EVENTS.split())}; do ls events/*/$event/enable; done 2>/dev/null)
    set -e
    while :; do
        echo function >current_tracer; for event in $events; do echo 1 >$event; done
        echo nop >current_tracer; for event in $events; do echo 0 >$event; done
        echo cycle
    done"""
OURS = f"""set -e; case $(uname -n) in host-*) arm="--arm tap-a --arm eth0" ;; esac
    while :; do
        recorder --force -o /tmp/capture --daemon /tmp/recorder.pid $arm '{FILTER}' 2>/tmp/recorder.log
        kill $(cat /tmp/recorder.pid); while [ -e /tmp/recorder.pid ]; do sleep 0.02; done
        echo cycle
    done"""
TRAFFIC = """while PATIENCE_MS=120000 traffic udp,10.0.0.1,7000,100,64 tcp,10.0.0.1,7001,50,64 >/dev/null; do
    echo cycle; done"""
NEIGHBOUR = """set -e; while :; do
    lab-guest start guest-a2; sleep 4; echo 1 >/proc/sys/vm/compact_memory; lab-guest stop guest-a2
    echo cycle; done"""


def provoke_until(lab, arm, deadline, counts):
    """Returns what ended the lab, if anything did."""
    if arm == "ours":
        equip(lab)
        lab.load_modules()
    else:
        lab.each(lambda node: lab.push(node, program("traffic"), "/usr/bin/traffic"))
        assert "timecapsule" not in "".join(lab.each(lambda node: lab.run(node, "cat /proc/modules")))
    lab.run("host-a", "traffic serve")
    lab.push("guest-a", program("exits"), "/usr/bin/exits")
    loops = {
        "rounds of traffic": lab.start("guest-a", TRAFFIC),
        "thousands of exits": lab.start("guest-a", "exits & exits"),
        "starts of another guest": lab.start("host-a", NEIGHBOUR),
    }
    if script := {"ours": OURS, "control": CONTROL}.get(arm):
        loops |= {f"cycles on {node}": lab.start(node, script) for node in lab.nodes}
    try:
        while time.monotonic() < deadline:
            ended = [name for name, loop in loops.items() if loop.poll() is not None]
            time.sleep(1)
            lab.check()
            assert not ended, loops[ended[0]].stderr.read()
    except LabError as error:
        return error
    finally:
        for name, loop in loops.items():
            loop.kill()
            os.set_blocking(loop.stdout.fileno(), False)
            counts[name] += (loop.stdout.buffer.read() or b"").count(b"cycle")
    return None


@pytest.mark.soak
@pytest.mark.timeout(len(ARMS) * SECONDS + 1800)
def test_guests_die_no_more_often_with_our_modules(labs):
    counts = {arm: Counter() for arm in ARMS}
    left = dict.fromkeys(ARMS, float(SECONDS))
    while left[arm := max(left, key=left.get)] > 0:
        labs.discard()
        lab = labs.get(CONFIG)
        start = time.monotonic()
        if death := provoke_until(lab, arm, start + min(TURN, left[arm]), counts[arm]):
            print(f"{arm}: {death}\n")
            assert "[timecapsule" not in str(death), "our code is in the stack"
            counts[arm]["deaths"] += 1
        left[arm] -= time.monotonic() - start
    labs.discard()
    deaths = {arm: counts[arm].pop("deaths", 0) for arm in ARMS}
    for arm in ARMS:
        print(f"{arm}: {deaths[arm]} deaths in {SECONDS} s; {dict(counts[arm])}")
    assert all(min(done.values()) > 0 for done in counts.values())
    # The emulator kills guests in every arm. If we add nothing, each death is ours with a chance of a third.
    assert binom.sf(deaths["ours"] - 1, sum(deaths.values()), 1 / len(ARMS)) > 0.01
