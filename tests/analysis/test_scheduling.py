# SPDX-License-Identifier: MIT
"""Who held the CPU. In each scene a packet is signalled at 1022 µs and reaches its guest 3 ms later."""

import struct

import pytest

from tests.support.scene import IN, OUT, QEMU, RECEIVE, SEND, VCPU, key
from timecapsule.analysis.formats.records import Name, Type

WORKER, HOG, KWORKER = 810, 900, 40


@pytest.fixture
def late(scene):
    tasks = {VCPU: "CPU 0/KVM", WORKER: f"vhost-{QEMU}", HOG: "hog", KWORKER: "kworker/0:1"}
    for thread, name in tasks.items():
        scene.name(Name.TASK, thread, name)
    receive = {point: time + 3000 for point, time in RECEIVE.items()}
    scene.packet(1000, scene.flow(), key(1), legs=(SEND, OUT, IN | {"vhost.signal": 22}, receive))
    return scene


def waits(scene, *columns):
    frame = scene.load().waits
    return [
        (row.duration_ns // 1000, row.state, *(getattr(row, name) for name in columns))
        for row in frame.itertuples()
    ]


def vcpu_runs(scene, after):
    scene.switch("host-b", 4022, after, VCPU, process=QEMU)
    scene.switch("host-b", 5000, VCPU, 0, slept=True)


def test_a_wait_is_split_by_state_and_by_who_ran(late):
    late.switch("host-b", 500, VCPU, WORKER, slept=True)
    late.wake("host-b", 1030, VCPU)
    late.switch("host-b", 1100, WORKER, HOG, slept=True)
    vcpu_runs(late, HOG)
    assert waits(late, "kind", "node", "culprit", "own") == [
        (8, "asleep", "vcpu", "host-b", "", False),
        (70, "runnable", "vcpu", "host-b", "vhost-800 of guest-b", True),
        (2922, "runnable", "vcpu", "host-b", "hog", False),
    ]
    threads = late.load().threads("host-b")
    assert threads.query("thread == @VCPU and state == 'runnable'")["duration_ns"].tolist() == [2_992_000]


def test_a_sleep_is_followed_to_the_waker_that_was_kept_waiting(late):
    late.switch("host-b", 500, VCPU, HOG, slept=True)
    late.wake("host-b", 1022, KWORKER)
    late.switch("host-b", 4000, HOG, KWORKER)
    late.wake("host-b", 4010, VCPU, by=KWORKER)
    vcpu_runs(late, KWORKER)
    first = waits(late, "thread", "kind", "culprit", "detail")[0]
    assert first == (
        2978,
        "runnable",
        "kworker/0:1",
        "vcpu",
        "hog",
        "CPU 0/KVM slept until kworker/0:1 could run",
    )


@pytest.mark.parametrize("successor", [KWORKER, HOG])
def test_a_last_sleep_does_not_depend_on_the_records_of_another_thread(late, successor):
    late.switch("host-b", 400, 0, VCPU, process=QEMU)
    late.wake("host-b", 450, VCPU)
    late.switch("host-b", 500, VCPU, successor, slept=True)
    assert waits(late) == [(3003, "asleep")]


def test_throttling_is_not_blamed_on_who_ran_meanwhile(late):
    late.add("host-b", 490, Type.EVENT, "cgroup.throttle", id=77, b=VCPU)
    late.switch("host-b", 500, VCPU, HOG)
    late.add("host-b", 4000, Type.EVENT, "cgroup.unthrottle", id=77, b=HOG)
    vcpu_runs(late, HOG)
    assert waits(late, "culprit") == [(2978, "throttled", ""), (22, "runnable", "hog")]


@pytest.mark.parametrize(("wakers_cpu", "detail"), [(1, "idle state 3"), (0, "")])
def test_a_slow_exit_from_idle_names_the_state(late, wakers_cpu, detail):
    late.switch("host-b", 500, VCPU, 0, slept=True)
    late.add("host-b", 501, Type.EVENT, "cpu.idle", a=3)
    late.wake("host-b", 1022, VCPU, cpu=wakers_cpu)
    late.add("host-b", 4020, Type.EVENT, "cpu.idle", a=0xFFFF)
    vcpu_runs(late, 0)
    assert waits(late, "culprit", "detail")[0][1:] == ("runnable", "", detail)


def test_a_vcpu_that_is_stuck_in_qemu_gives_its_exit(late):
    late.add("host-b", 300, Type.EVENT, "vcpu.halt", id=100_000, a=1, b=VCPU)
    late.add("host-b", 490, Type.EVENT, "vcpu.exit", a=6, b=VCPU)
    late.switch("host-b", 500, VCPU, 0, slept=True)
    late.wake("host-b", 4020, VCPU)
    vcpu_runs(late, 0)
    assert waits(late, "detail")[0] == (
        2998,
        "asleep",
        "not halted, and last left for user space with KVM_EXIT_MMIO",
    )


def test_nothing_is_claimed_across_lost_switches(late):
    late.switch("host-b", 500, VCPU, HOG)
    late.switch("host-b", 5000, VCPU, 0, slept=True)
    assert waits(late) == []


def test_xentrace_names_the_domain_that_ran(late):
    def record(time, event, *words):
        return struct.pack(
            f"<IQ{len(words)}I", event | len(words) << 28 | 1 << 31, late.tsc("host-b", time), *words
        )

    def change(time, domain, old, new):
        return record(time, 0x21001 | old << 8 | new << 4, domain << 16)

    body = (
        record(400, 0x22008, 1, 0) + record(450, 0x22007, 3, 0) + change(500, 1, 0, 1) + change(500, 3, 1, 0)
    )
    body += change(4022, 3, 0, 1) + change(4022, 1, 1, 0) + change(9000, 1, 0, 2)
    (late.folder / "host-b.xentrace").write_bytes(struct.pack("<III", 0x1F003 | 2 << 28, 0, len(body)) + body)
    (late.folder / "manifest.json").write_text(
        '{"nodes": {"host-b": {"domains": [{"id": 3, "name": "web"}]}, "guest-b": {"domain_id": 1}}}'
    )
    ((length, state, thread, culprit, detail),) = waits(late, "thread", "culprit", "detail")
    assert (length, state, thread, culprit) == (
        3000,
        "runnable",
        "vCPU 0 of domain 1",
        "domain 3 (web)",
    )
    states = late.load().vcpus("host-b").query("domain == 1")
    assert states[["state", "duration_ns"]].to_numpy().tolist() == [
        ["runnable", 3_522_000],
        ["running", 4_978_000],
    ]
    assert detail.endswith("unboost; domain 3 was boosted")
