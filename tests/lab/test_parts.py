# SPDX-License-Identifier: MIT
"""The lab's parts that need no boot."""

import re
import struct
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cli import timecapsule
from timecapsule.cli.experiment.design import Design
from timecapsule.cli.run.scenarios import FOLDER, find_scenario, summaries
from timecapsule.errors import UserError
from timecapsule.lab import KERNELS, LabConfig, LabError, relay
from timecapsule.lab.console import excerpt
from timecapsule.lab.debug import OPTIONS
from timecapsule.lab.relay import Link, Wire
from timecapsule.lab.supply import find_kernel


def framed(*frames):
    return b"".join(struct.pack("!I", len(frame)) + frame for frame in frames)


def link_with(**wire):
    link = Link()
    link.configure(Wire(**wire))
    return link


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.binary(max_size=200), max_size=8), st.integers(1, 300))
def test_frames_pass_whole_however_the_stream_is_cut(frames, piece):
    link, stream = Link(), framed(*frames)
    for at in range(0, len(stream), piece):
        link.receive(0, stream[at : at + piece], now=0)
    assert link.release(now=0) is None
    assert (link.directions[0].due, link.directions[1].due) == (stream, b"")
    assert link.configure(Wire())["forwarded"] == len(frames)


def test_a_spike_delays_frames_and_keeps_their_order():
    link = link_with(delay_ms=20, spike_ms=50, spike_every_ms=1000, spike_length_ms=100)
    link.receive(1, framed(b"in the spike"), now=7.09)
    link.receive(1, framed(b"after it"), now=7.11)
    assert link.release(now=7.15) == pytest.approx(7.16)
    assert link.directions[1].due == b""
    link.receive(0, framed(b"other way"), now=7.15)
    assert link.release(now=7.161) == pytest.approx(7.17)
    assert link.directions[1].due == framed(b"in the spike", b"after it")


def test_the_mtu_leaves_room_for_the_header_and_a_vlan_tag():
    link, tagged = link_with(mtu=1400), bytes(12) + b"\x81\x00" + bytes(1404)
    link.receive(0, framed(bytes(1414), bytes(1415), tagged, tagged + b"x"), now=0)
    link.release(now=0)
    assert link.directions[0].due == framed(bytes(1414), tagged)
    assert link.configure(Wire())["too_long"] == 2


def test_every_dropped_frame_is_counted(monkeypatch):
    monkeypatch.setattr(relay, "QUEUE_BYTES", 49_999)
    link = link_with(loss=0.25, delay_ms=1)
    link.receive(0, framed(*[bytes(100)] * 1000), now=0)
    counts = link.configure(Wire())
    assert counts["lost"] == pytest.approx(250, abs=50)
    assert (counts["forwarded"], sum(counts.values())) == (500, 1000)


@pytest.mark.parametrize("wire", [{"loss": 5}, {"delay_ms": -1}, {"delay_ms": float("nan")}, {"mtu": 10}])
def test_impossible_wires_are_refused(wire):
    with pytest.raises(LabError, match=next(iter(wire))):
        Wire(**wire)


@pytest.mark.parametrize("config", [{"kernel": "5.4"}, {"vcpus": 0}, {"queues": 2}, {"kernel_args": 'a="b"'}])
def test_impossible_labs_are_refused(config):
    with pytest.raises(LabError):
        LabConfig(**config)


@pytest.mark.parametrize(
    "line",
    [
        "[    4.6] WARNING: CPU: 0 PID: 0 at net/core/skbuff.c:608 skb_put+0x1/0x2",
        "[    4.6] WARNING: net/core/skbuff.c:608 at skb_put+0x1/0x2, CPU#1: ping/99",
        "[    4.6] WARNING: suspicious RCU usage",
        "[    4.6] WARNING: possible circular locking dependency detected",
        "[    4.6] WARNING: HARDIRQ-safe -> HARDIRQ-unsafe lock order detected",
        "WARNING: inconsistent lock state",
        "[    4.6] [ BUG: Invalid wait context ]",
        "[    4.6] INFO: trying to register non-static key.",
        "[    4.6] BUG: KASAN: slab-use-after-free in f+0x1/0x2 [timecapsule]",
        "[    4.6] UBSAN: shift-out-of-bounds in kmod/ring.c:1:2",
        "[    4.6] BUG: using smp_processor_id() in preemptible [00000000] code: vhost-99/100",
        "[    4.6] BUG: sleeping function called from invalid context at mm/slab.h:1",
        "[   12.0] BUG: kernel NULL pointer dereference, address: 0000000000000008",
        "[   12.0] BUG kmalloc-64 (Tainted: G OE): Redzone overwritten",
        "[   12.0] BUG: KFENCE: use-after-free read in f+0x1/0x2",
        "[   40.0] watchdog: BUG: soft lockup - CPU#0 stuck for 22s!",
        "[   40.0] rcu: INFO: rcu_preempt self-detected stall on CPU",
        "[   40.0] unregister_netdevice: waiting for tap-a to become free. Usage count = 2",
        "[    9.0] eth0: hw csum failure",
        "(XEN) Panic on CPU 0:",
    ],
)
def test_faults_are_found_on_a_console(line):
    harmless = "[    8.0] timecapsule: loading out-of-tree module taints kernel.\r\nlab: host-a is up\r\n"
    assert excerpt(harmless) is None
    assert excerpt(f"{harmless}{line}\r\n Call Trace:\r\n").endswith(f"{line}\n Call Trace:")


def test_the_docs_and_the_help_follow_the_table_of_kernels():
    page = (Path(__file__).parents[2] / "docs/lab.md").read_text()
    section = page.partition("\n## Kernels\n")[2].partition("\n#")[0]
    rows = re.findall(r"^\| `(.+?)` \| (.+?) \|", section, re.MULTILINE)
    assert rows == [(name, kernel.about) for name, kernel in KERNELS.items()]
    for command in ("up", "run", "headers"):
        assert set(KERNELS) <= set(re.findall(r"[\w.]+", timecapsule("lab", command, "--help").stdout))


def test_a_kernel_s_folder_is_the_same_however_it_is_named(tmp_path, monkeypatch):
    (tmp_path / "linux").mkdir()
    monkeypatch.chdir(tmp_path)
    assert {
        LabConfig(kernel=name).kernel for name in ("linux", "./linux/", "../" + tmp_path.name + "/linux")
    } == {str(tmp_path / "linux")}


ENOUGH = OPTIONS.read_text() + "".join(f"CONFIG_{name}=y\n" for name in ("X86_64", "PROC_FS", "SYSFS"))


@pytest.mark.parametrize(
    ("config", "hypervisor", "said"),
    [
        (None, "kvm", "it has no .config"),
        (ENOUGH, "kvm", "it has no vmlinux; run `make"),
        (re.sub("CONFIG_(EROFS_FS|PVH)=y", "", ENOUGH), "kvm", "with CONFIG_PVH=y CONFIG_EROFS_FS=y$"),
        (ENOUGH + "CONFIG_MODULE_SIG_FORCE=y\n", "kvm", "with CONFIG_MODULE_SIG_FORCE=n$"),
        (ENOUGH, "xen", "with CONFIG_XEN_PV=y "),
    ],
    ids=["no-kernel", "not-built", "lacking", "harmful", "not-for-xen"],
)
def test_a_tree_that_cannot_boot_is_refused(tmp_path, config, hypervisor, said):
    if config:
        (tmp_path / ".config").write_text(config)
    with pytest.raises(LabError, match=f"^{tmp_path}: .*{said}") as error:
        find_kernel(str(tmp_path), LabConfig(hypervisor=hypervisor))
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("name", summaries())
@pytest.mark.parametrize("hypervisor", ["kvm", "xen"])
def test_every_scenario_loads(name, hypervisor):
    scenario = find_scenario(name, hypervisor=hypervisor)
    assert scenario.config.hypervisor == hypervisor
    there = {node.name for node in scenario.config.boot_nodes} | set(scenario.guests)
    found = scenario.experiment
    experiments = [cell.experiment for cell in found.cells] if isinstance(found, Design) else [found]
    assert experiments and all(set(experiment.nodes) <= there for experiment in experiments)


def test_a_user_s_scenario_as_windows_saves_it(tmp_path):
    text = "#lab: kernel = '6.12'\n#lab: wire = { delay_ms = 20 }\n" + (FOLDER / "quiet.toml").read_text()
    path = tmp_path / "mine.toml"
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    scenario = find_scenario(str(path), hypervisor="xen")
    assert (scenario.config, scenario.wire) == (LabConfig("xen", "6.12"), Wire(delay_ms=20))


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("host_cpu = 2", "host_cpu"),
        ("host_cpus = 64", "host_cpus"),
        ("wire = { delay = 1 }", "delay"),
        ("wire = { loss = 'much' }", "loss"),
        ("guests = ['guest-c']", "guest-c"),
        ("guests = ['host-a']", "host-a"),
        ("kernel = ", "#lab:"),
    ],
)
def test_a_wrong_lab_line_is_named(tmp_path, line, named):
    path = tmp_path / "mine.toml"
    path.write_text(f"#lab: {line}\n" + (FOLDER / "quiet.toml").read_text())
    with pytest.raises(UserError, match=f"^{path}: .*{named}") as error:
        find_scenario(str(path))
    assert "\n" not in str(error.value)


def test_a_mistyped_scenario_gets_the_nearest():
    with pytest.raises(UserError, match="did you mean cpu-hog"):
        find_scenario("cpuhog")


def test_the_scenarios_are_listed():
    assert set(summaries()) <= set(timecapsule("lab", "scenarios").stdout.split())
