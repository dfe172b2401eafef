# SPDX-License-Identifier: MIT
"""Each rule of the findings, and what it must not claim, on generated captures."""

import pytest

import timecapsule
from tests.support.scene import IN, OUT, QEMU, RECEIVE, SEND, VCPU, key
from tests.support.scenes import HOG, delayed, hog, traffic
from timecapsule.analysis.formats.records import Name, Type
from timecapsule.analysis.formats.synthetic import points, write_run
from timecapsule.analysis.report import model
from timecapsule.analysis.summary.selection import Selection


def report(run):
    return model.build(timecapsule.load(run), Selection())


def findings(folder, special):
    return report(traffic(folder, special).write()).findings


def test_a_steady_run_has_no_finding(steady):
    assert (report(steady).findings, report(steady).changes) == ([], [])


def test_a_delay_with_no_evidence_is_placed_and_called_unexplained(spiky):
    (found,) = report(spiky).findings
    assert (found.cause, found.segment, found.culprit) == (
        "unexplained",
        "host-b: vhost.signal → vcpu.run",
        None,
    )
    assert (found.journeys, found.period_packets) == (20, 50)
    assert (found.period_ns, found.excess_ns) == pytest.approx((50e6, 300_000), rel=0.01)


def test_two_faults_give_two_findings(tmp_path):
    def both(scene, number, at):
        return delayed("socket.read", 600) if number % 10 == 5 else hog("make")(scene, number, at)

    first, second = findings(tmp_path, both)
    assert (first.cause, first.node, first.culprit) == ("vcpu-wait", "host-b", "make")
    assert (second.cause, second.node, second.excess_ns) == ("slow-reader", "guest-b", 600_000)


@pytest.mark.parametrize(
    ("thread", "point", "woken", "cause"),
    [("vhost-800", "vhost.dequeue", 18, "backend-wait"), ("ksoftirqd/0", "nic.receive", 10, "softirq-wait")],
)
def test_a_starved_thread_gives_the_cause_and_the_culprit(tmp_path, thread, point, woken, cause):
    scene, legs = traffic(tmp_path, count=0), (SEND, OUT, {"nic.interrupt": 10} | IN, RECEIVE)
    scene.name(Name.TASK, 50, thread)
    scene.name(Name.TASK, HOG, "hog")
    for number in range(100):
        at, wait = 1000 + 2000 * number, 1000 * (number % 10 == 0)
        scene.switch("host-b", at, 50, HOG, slept=True)
        scene.wake("host-b", at + woken, 50)
        scene.switch("host-b", at + woken + wait + 1, HOG, 50)
        scene.packet(at, scene.flow(), key(number), legs=delayed(point, wait, legs), threads={point: 50})
    (found,) = report(scene.write()).findings
    assert (found.cause, found.node, found.culprit, found.journeys) == (cause, "host-b", "hog", 10)


def test_one_pause_is_not_blamed_on_the_wire(tmp_path):
    (found,) = findings(tmp_path, lambda scene, number, at: number == 50 and delayed("nic.receive", 1500))
    assert (found.cause, found.layer) == ("unexplained", "wire")


def test_a_segment_that_is_slow_throughout(tmp_path):
    (found,) = findings(tmp_path, lambda scene, number, at: delayed("socket.read", 900))
    assert (found.cause, found.throughout, found.journeys) == ("slow-reader", True, 200)


def test_a_slow_exit_from_idle(tmp_path):
    def special(scene, number, at):
        if number % 4:
            return None
        scene.name(Name.TASK, VCPU, "CPU 0/KVM")
        scene.switch("host-b", at - 500, VCPU, 0, slept=True)
        scene.add("host-b", at - 499, Type.EVENT, "cpu.idle", a=3)
        scene.wake("host-b", at + 22, VCPU, cpu=1)
        scene.add("host-b", at + 220, Type.EVENT, "cpu.idle", a=65535)
        scene.switch("host-b", at + 222, 0, VCPU, process=QEMU)
        return delayed("driver.receive", 200)

    (found,) = findings(tmp_path, special)
    assert (found.cause, found.node) == ("idle-exit", "host-b")
    assert "idle state 3" in " ".join(found.evidence)


def with_ahead(scene, ahead):
    """Gives packet number n so many packets ahead of it in the tap."""
    records, dequeue = scene.records["host-b"], points()["vhost.dequeue"]["number"]
    stamps = [at for at, (*_, record) in enumerate(records) if record[2:4] == (Type.STAMP, dequeue)][-200:]
    for number, at in enumerate(stamps):
        *when, record = records[at]
        records[at] = *when, (*record[:4], ahead(number), *record[5:])
    return scene.write()


@pytest.mark.parametrize(("ahead", "causes"), [(40, ["queueing"]), (0, [])])
def test_a_standing_queue_that_does_not_dwarf_the_rest(tmp_path, ahead, causes):
    legs = SEND, OUT, IN, RECEIVE
    for point in ("nic.receive", "tap.enqueue", "vhost.dequeue", "driver.receive", "socket.read"):
        legs = delayed(point, 400 if point == "vhost.dequeue" else 200, legs)
    found = report(with_ahead(traffic(tmp_path, lambda *_: legs), lambda number: ahead)).findings
    assert [finding.cause for finding in found] == causes
    assert all(finding.throughout and finding.ahead_packets == ahead for finding in found)


@pytest.mark.parametrize(("stalled", "cause"), [(False, "queueing"), (True, "unexplained")])
def test_a_queue_is_the_cause_only_if_it_moves(tmp_path, stalled, cause):
    def wait(place):
        return 41_000 - 1990 * place if stalled else 300 * place

    def special(scene, number, at):
        return number % 50 < 20 and delayed("vhost.dequeue", wait(number % 50))

    run = with_ahead(traffic(tmp_path, special), lambda number: number % 50 * (number % 50 < 20))
    assert report(run).findings[0].cause == cause


def test_drops_come_with_the_kernels_reason(tmp_path):
    def special(scene, number, at):
        scene.name(Name.REASON, 0, "FULL_RING")
        return number % 20 == 0 and (SEND, OUT, {"nic.receive": 17, "drop": 19})

    (found,) = findings(tmp_path, special)
    assert (found.cause, found.node, found.culprit, found.journeys) == ("drops", "host-b", "FULL_RING", 10)


def test_upcalls(tmp_path):
    legs = SEND, OUT, {"nic.receive": 17, "ovs.upcall": 17.2, "ovs.execute": 17.5} | IN, RECEIVE
    (found,) = findings(
        tmp_path, lambda scene, number, at: number % 20 == 0 and delayed("ovs.execute", 800, legs)
    )
    assert (found.cause, found.segment) == ("ovs-upcall", "host-b: ovs.upcall → ovs.execute")


def test_the_moments_when_latency_changes(tmp_path):
    extra = {("host-a", "nic.transmit"): lambda trip: ((trip >= 300) & (trip < 600)) * 1e5}
    up, down = report(write_run(tmp_path, 2000, interval_ns=10**6, extra_ns=extra)).changes[:2]
    assert (up.time_ns, down.time_ns) == pytest.approx((301e6, 601e6), abs=10e6)
    assert (up.layer, up.after_ns - up.before_ns) == ("host", pytest.approx(1e5, rel=0.05))
