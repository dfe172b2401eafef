# SPDX-License-Identifier: MIT
"""Kernels that differ from what a hook expects: the checks, the self-test, and what newer ones changed."""

import json
import shutil

import pytest

from tests.support.cli import HOSTS, left_behind, manifest_of, reaching, run_words, timecapsule
from tests.support.lab import KVM, on
from tests.support.tracing import NEWEST, SINK, Recording, recording
from tests.support.variants import edited, load_core
from timecapsule.cache import cache_folder

HOST = "host-a"
TRAFFIC = "traffic udp,127.0.0.1,7000,5,64 tcp,127.0.0.1,7001,5,64"
HOOKED = "cat /sys/kernel/tracing/enabled_functions"


@pytest.fixture
def used_nodes():
    return [HOST]


def hooks(lab, state):
    rows = [line.split() for line in lab.run(HOST, "grep ^hook /proc/timecapsule/status").splitlines()]
    return {row[1] for row in rows if row[-1] == state}


def test_hooks_with_wrong_signatures_are_left_out(equipped_lab, tmp_path):
    lab = equipped_lab
    wrong = edited("kmod/tcp.c", ('"tcp_data_ready", "sock"', '"tcp_data_ready", "sk_buff"'))
    wrong |= edited("kmod/sched.c", ('"cpu_idle", "number"', '"cpu_idle", "number,number,task_struct"'))
    wrong |= edited("kmod/receive.c", ('"ovs_dp_upcall", "_,sk_buff"', '"ovs_dp_upcall", "sk_buff"'))
    load_core(lab, HOST, wrong)
    lab.run(HOST, "traffic serve; ! [ -d /sys/module/openvswitch ] || rmmod openvswitch")
    with recording(lab, tmp_path, {HOST: ""}) as run:
        lab.run(
            HOST, f"modprobe openvswitch; until {HOOKED} | grep -q ^ovs_execute_actions; do sleep 0.1; done"
        )
        assert hooks(lab, "refused") == {"tcp_data_ready", "cpu_idle", "ovs_dp_upcall"}
        assert not {"tcp_data_ready", "ovs_dp_upcall"} & set(lab.run(HOST, HOOKED).split())
        lab.run(HOST, TRAFFIC)
    assert list(run.journeys.status) == ["complete"] * 20
    assert run.trace.nodes[HOST].refused_hooks == {
        "tcp_data_ready": "its argument 1 is no sk_buff in this kernel",
        "ovs_dp_upcall": "its argument 1 is no sk_buff in this kernel",
        "cpu_idle": "its argument 3 is no task_struct in this kernel",
    }
    assert sum("was left out" in warning for warning in run.trace.warnings) == 3
    assert lab.run(HOST, "cat /tmp/recorder.log").count("is left out") == 3


@pytest.mark.soak
def test_an_unknown_kernel_without_btf_gets_the_hooks_that_its_headers_declare(equipped_lab, tmp_path):
    lab = equipped_lab
    lab.load_modules([HOST])
    record = (
        f"setarch --uname-2.6 recorder --force -o /tmp/capture --points fine portrange 7000-7001 -- {TRAFFIC}"
    )
    lab.run(HOST, f"traffic serve; unshare --mount sh -ec 'mount -t tmpfs none /sys/kernel/btf; {record}'")
    (tmp_path / "captures").mkdir()
    run = Recording(tmp_path)
    lab.pull(HOST, "/tmp/capture", run.path(HOST))
    assert list(run.journeys.status) == ["complete"] * 20
    refused = set(run.trace.nodes[HOST].refused_hooks)
    assert {"kvm_entry", "ip_rcv_core", "br_handle_frame"} <= refused
    assert not {"tcp_sendmsg", "sched_switch", "handle_tx_kick"} & refused


@on(NEWEST, soak=(KVM,))
def test_every_hook_fits_and_the_self_test_passes(equipped_lab, tmp_path):
    lab = equipped_lab
    said = timecapsule("doctor", "--self-test", "--json", "--ssh", HOST, *reaching(lab)).stdout
    assert [check["level"] for check in json.loads(said)["checks"] if check["topic"] == "self-test"] == ["ok"]
    assert not left_behind(lab, [HOST])

    lab.load_modules([HOST])
    lab.run(HOST, "modprobe -a openvswitch macvtap")
    with recording(lab, tmp_path, {HOST: "--points fine"}):
        assert not hooks(lab, "refused") | hooks(lab, "unchecked")
        assert hooks(lab, "missing") <= {"qdisc_drop", "tcp_sendpage"}


def test_a_run_stops_at_a_kernel_whose_points_do_not_fire(scratch_lab, tmp_path, monkeypatch):
    lab = scratch_lab
    words = run_words(lab, tmp_path, f"path_probe = false\n{HOSTS}[workload]\ntool = 'ping'\nduration = 1")
    forgotten = shutil.ignore_patterns("self-tests")
    shutil.copytree(cache_folder("builds"), tmp_path / "cache/timecapsule/builds", ignore=forgotten)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    switch = "/proc/sys/kernel/ftrace_enabled"
    lab.run(HOST, f"echo 0 >{switch}")
    assert "host-a: function tracing is off" in timecapsule(*words, status=1).stderr.splitlines()[1]
    lab.run(HOST, f"echo 1 >/tmp/on; mount --bind /tmp/on {switch}")  # hides it from that check
    assert "the self-test failed" in timecapsule(*words, status=1).stderr
    assert not left_behind(lab)
    lab.run(HOST, f"umount {switch}; echo 1 >{switch}")
    assert "a self-test" in timecapsule(*words).stderr
    assert set(manifest_of(tmp_path / "run")["self_test"].values()) == {True}
    assert "self-test" not in timecapsule(*words, "--force").stderr


@on(NEWEST, soak=(KVM,))
def test_only_real_throttling_is_recorded(equipped_lab, tmp_path):
    lab = equipped_lab
    lab.load_modules([HOST])

    def throttles(quota):
        script = f"""cd /sys/fs/cgroup; echo +cpu >cgroup.subtree_control; mkdir -p quota/below; cd quota
            echo {quota} 100000 >cpu.max
            sh -c 'echo $$ >below/cgroup.procs; exec timeout 1 sh -c "while :; do :; done"'
            sleep 0.3; grep nr_throttled cpu.stat; cd ..; rmdir quota/below quota"""
        with recording(lab, tmp_path / str(quota), {HOST: ""}) as run:
            periods = int(lab.run(HOST, script).split()[-1])
        return periods, len(run.at(HOST, "cgroup.throttle")), len(run.at(HOST, "cgroup.unthrottle"))

    assert throttles(200000) == (0, 0, 0)
    periods, began, ended = throttles(20000)
    assert 5 <= began == ended <= periods


@pytest.mark.soak
@on(NEWEST)
def test_drop_reasons_of_subsystems_have_their_names(equipped_lab, tmp_path):
    lab = equipped_lab
    lab.load_modules([HOST])
    lab.run(
        HOST,
        """ip link add veth up type veth peer name peer; ip link set peer up
        ip address add 10.7.0.1/24 dev veth; ip neighbour add 10.7.0.2 lladdr 2:0:0:0:0:9 dev veth""",
    )
    send = "traffic flood,10.7.0.2,{},{},1000"
    with recording(lab, tmp_path, {HOST: ""}, "udp") as run:
        lab.run(
            HOST,
            f"""set -e; modprobe openvswitch; ovs-dpctl add-dp ovs-system peer
            ovs-dpctl add-flow ovs-system 'in_port(1),eth(),eth_type(0x0800),ipv4()' ct_clear
            {send.format(7000, 1)}; tc qdisc add dev veth root fq limit 2 maxrate 8kbit initial_quantum 1000
            {send.format(SINK, 10)}""",
        )
    reasons = run.journeys.groupby("port").drop_reason.agg(lambda names: set(names.dropna()))
    assert {name.rpartition("_DROP_")[0] for name in reasons[7000]} == {"OVS"}
    assert "QDISC_DROP_BAND_LIMIT" in reasons[SINK]
