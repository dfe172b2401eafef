# SPDX-License-Identifier: MIT
"""Arguments are checked before the modules are looked for, so these need no lab."""

import subprocess

import pytest

from tests.support.cli import timecapsule
from timecapsule.cli.node.builds import recorder_program


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--sample", "0"], "from 1 to 1000000"),
        (["--sample", "-3"], "from 1 to 1000000"),
        (["-c", "1e3"], "whole number"),
        (["--duration", "10"], "such as 10s"),
        (["--trigger", "2h"], "from 1us to 1h"),
        (["--late", "10us"], "from 50us to 1s"),
        (["--rotate", "1K"], "64K or more"),
        (["--points", "all"], "boundary, default or fine"),
        (["--carry", "some"], "auto, full, last or none"),
        (["--arm", "no-such-tap"], "no such device"),
        (["--arm", "lo=none"], "full or last"),
        (["--netns", "/etc/passwd"], "not a namespace"),
        (["--cgroup", "/etc"], "not a cgroup v2 folder"),
        (["--probe", "tcp_*"], "no wildcard"),
        (["--probe", "ip_rcv:7"], "from 1 to 6"),
        (["--lifted-to", "10.0.0"], "IPv4 or IPv6 address"),
        (["--lifted-to=::1"] * 17, "at most 16"),
        *((["--sched-cpus", cpus], "as in 0-3,8") for cpus in ("", "3-1", "1,", "1-", "0 1", "8192", "-1")),
        (["--buffer", "1K"], "64K or more"),
        (["--always-on", "5"], "from 1us to 1h"),
        (["--always-on", "1ms", "--points", "fine"], "cannot hold"),
        (["--always-on", "1ms", "--carry", "full"], "sends no capsules"),
        (["--always-on", "1ms", "--trigger", "10us"], "is not written"),
        (["--histograms", "1s"], "only --always-on"),
        (["--sampel", "2"], "no such option"),
        (["--node"], "needs a value"),
        (["--node", "a/b"], "cannot name a file"),
        (["-o", "-", "--window", "1s"], "need a file"),
        (["udp", "prot", "7"], "syntax"),
        (["vlan 7 and udp"], "'vlan' is below"),
        (["udp and (ether host 2:0:0:0:0:1)"], "'ether' is below"),
    ],
)
def test_bad_arguments_get_one_line(arguments, complaint, tmp_path):
    done = subprocess.run([recorder_program(), *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert complaint in done.stderr
    assert done.stderr.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_a_capture_is_no_place_for_the_process_id(tmp_path):
    (tmp_path / "old.tcap").write_bytes(b"TCAPSULE\1")
    done = subprocess.run([recorder_program(), "--daemon", "old.tcap"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, b"is a capture" in done.stderr) == (2, True)


def test_record_passes_its_arguments_on(tmp_path):
    assert "64K or more" in timecapsule("record", "--rotate", "1K", status=2, cwd=tmp_path).stderr
