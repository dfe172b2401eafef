# SPDX-License-Identifier: MIT
"""The self-test: do the points fire as they should on a kernel that we have not met?

A prototype says what a function takes, but not that packets still pass it, once each and in order. So a few
are traced over the loopback device of a private network namespace, with capsules off.
"""

import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import timecapsule
from timecapsule.analysis.trace import Trace
from timecapsule.cache import cached, entry
from timecapsule.cli.node import builds
from timecapsule.cli.node.builds import PROBE, RECORDER
from timecapsule.cli.node.health import Check
from timecapsule.cli.node.modules import KERNELS_KEPT, build_key
from timecapsule.cli.node.shell import NodeLost, Shell
from timecapsule.cli.node.single import loaded
from timecapsule.cli.node.survey import Facts
from timecapsule.cli.node.workspace import Workspace
from timecapsule.errors import UserError

CAPTURE = "self-test.tcap"
PORT = 7000
PACKETS = 8
TO_A_READER = ("socket.send", "qdisc.enqueue", "socket.enqueue", "socket.read")


class Case(NamedTuple):
    """One kind of packet that `probe self` sends, told by its length, and the points that it must pass."""

    name: str
    protocol: str
    length: int
    points: tuple[str, ...]


CASES = (
    Case("UDP", "udp", 64, TO_A_READER),
    Case("TCP", "tcp", 64, TO_A_READER),
    Case("ping", "icmp", 56, ("socket.send", "qdisc.enqueue", "icmp.receive")),
    Case("dropped UDP", "udp", 65, ("socket.send", "qdisc.enqueue", "drop")),
)


def kernel_of(facts: Facts) -> tuple[str, str]:
    return facts.release, facts.text("build")


def has_passed(facts: Facts) -> bool:
    return entry("builds/self-tests", build_key(facts)).exists()


def faults(trace: Trace) -> Iterator[str]:
    (node,) = trace.nodes.values()
    journeys = trace.journeys.join(trace.flows, on="flow").set_index("journey")
    stamps = trace.stamps
    paths = stamps.point.astype(str).groupby(stamps.journey).agg(tuple)
    for case in CASES:
        # A point that the kernel lacks is reported by every recording, and misleads no one.
        expected = tuple(point for point in case.points if point not in node.missing_points)
        mine = journeys[(journeys.protocol == case.protocol) & (journeys.length == case.length)]
        # A loaded node may send a segment again, and the kernel itself sends an echo's reply.
        found = [
            path for path in paths[mine.index[~mine.retransmit]] if path != ("qdisc.enqueue", "icmp.receive")
        ]
        if wrong := [path for path in found if path != expected]:
            yield f"{case.name} passed {', '.join(wrong[0])}, and not {', '.join(expected)}"
        elif len(found) != PACKETS:
            yield f"{len(found)} {case.name} packets were traced, of {PACKETS}"
    # Kernels without reasons give NOT_SPECIFIED.
    for reason in sorted(
        set(journeys.drop_reason[journeys.length == 65].dropna()) - {"NO_SOCKET", "NOT_SPECIFIED"}
    ):
        yield f"a datagram for no socket was dropped as {reason}"


def run(space: Workspace, facts: Facts) -> list[str]:
    """The workspace has the recorder and the probe, and the modules are loaded. Returns what is wrong."""
    record = [f"./{RECORDER}", "--force", "-o", CAPTURE, "--carry", "none", "--no-sched"]
    record += [
        "--netns",
        "/proc/self/ns/net",
        "--",
        f"./{PROBE}",
        "self",
        "127.0.0.1",
        str(PORT),
        str(PACKETS),
    ]
    inside = f"ip link set lo up && exec {shlex.join(record)}"
    with tempfile.TemporaryDirectory() as folder:
        # Where the probe fails, the recorder still adds its summary.
        failed = 'fail "$(grep ^probe: said || tail -n 1 said)"'
        space.run(f"unshare --net sh -c {shlex.quote(inside)} 2>said || {failed}")
        space.fetch(CAPTURE, Path(folder))
        found = list(faults(timecapsule.load(Path(folder, CAPTURE))))
    if not found:
        cached("builds/self-tests", build_key(facts), lambda _: None, keep=KERNELS_KEPT)
    return found


def examine(shell: Shell, facts: Facts, modules: Path | None) -> list[Check]:
    """For `doctor`. Loads the modules for as long as it takes."""
    programs = {RECORDER: builds.recorder_program(), PROBE: builds.probe_program()}
    try:
        with loaded(shell, {name: path.read_bytes() for name, path in programs.items()}, modules) as space:
            found = run(space, facts)
            left_out = space.run("grep 'going on without' said || :").splitlines()
    except NodeLost:
        raise
    except UserError as error:
        return [Check("fail", "self-test", str(error), "mend that, and run it again")]
    mend = "use another kernel, and report this one"
    checks = [Check("warn", "self-test", line.partition(";")[0], mend) for line in left_out]
    checks += [Check("fail", "self-test", fault, mend) for fault in found]
    return checks or [Check("ok", "self-test", "UDP, TCP, ping and a drop passed each point once, in order")]
