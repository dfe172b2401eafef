# SPDX-License-Identifier: MIT
"""A run that goes wrong names the node and the cause, keeps what it has, and leaves nothing behind."""

import json
import os
import signal
import subprocess

import pytest

from tests.support.cli import COMMAND, HOSTS, NODES, left_behind, manifest_of, run_words, timecapsule
from timecapsule import load

LONG = 'path_probe = false\nnode_timeout = "15s"\n{nodes}[workload]\nduration = "5m"\nrate = 50\n'


def refusal(lab, folder, text):
    message = timecapsule(*run_words(lab, folder, text), status=1).stderr.splitlines()[-1]
    assert not (folder / "run").exists() and not left_behind(lab)
    return message


def in_mid_run(lab, folder, nodes, client):
    """Start a long run, and return it once its packets flow."""
    words = [*COMMAND, *run_words(lab, folder, LONG.format(nodes=nodes))]
    process = subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0
    )
    assert any(f"{client}: sockperf" in line for line in process.stderr)
    lab.run(
        "host-a", "until [ $(cat /var/tmp/timecapsule.*/out/*.tcap | wc -c) -gt 200000 ]; do sleep 1; done"
    )
    return process


def test_an_unreachable_node(lab, tmp_path):
    text = f'node_timeout = "10s"\n{NODES}absent = "guest-a2"\n'
    assert refusal(lab, tmp_path, text).startswith("timecapsule: absent: unreachable (")


@pytest.mark.soak
def test_a_bad_filter(lab, tmp_path):
    assert "prot" in refusal(lab, tmp_path, f'filter = "udp prot 7"\npath_probe = false\n{NODES}')


@pytest.mark.soak
def test_no_headers_and_no_sudo(scratch_lab, tmp_path):
    lab = scratch_lab
    lab.run("guest-a", "rm /lib/modules/$(uname -r)/build")
    (tmp_path / "x.toml").write_text('[nodes]\nbare = "guest-a"\n')
    uncached = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    done = timecapsule("run", "x.toml", "-F", lab.ssh_config, status=1, cwd=tmp_path, env=uncached)
    assert "bare: no headers for Linux 6.1" in done.stderr and "install linux-headers-6.1" in done.stderr

    lab.run(
        "host-b", "useradd -m -p '*' tester && cp -r /root/.ssh ~tester/ 2>/dev/null; chown -R tester ~tester"
    )
    text = "path_probe = false\n" + NODES.replace('= "host-b"', '= "tester@host-b"')
    assert "host-b: sudo is refused (sudo: a password is required)" in refusal(lab, tmp_path, text)
    lab.run("host-b", "echo 'tester ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/tester")
    timecapsule(*run_words(lab, tmp_path, text + '[workload]\ntool = "ping"\nrate = 20\nduration = 1\n'))
    assert manifest_of(tmp_path / "run")["nodes"]["host-b"]["capture"] and not left_behind(lab)


@pytest.mark.soak
@pytest.mark.kills_a_node
def test_a_node_that_dies(scratch_lab, tmp_path):
    with in_mid_run(scratch_lab, tmp_path, NODES, "guest-a") as process:
        scratch_lab.stop_guest("guest-b")
        message = process.communicate()[1].splitlines()[-1]
    assert process.returncode == 1 and message.startswith("timecapsule: guest-b: stopped answering")
    assert manifest_of(tmp_path / "run")["status"] == "failed"
    assert set(load(tmp_path / "run").nodes) == {"guest-a", "host-a", "host-b"}
    assert json.loads((tmp_path / "run/report/report.json").read_text())["segments"]
    assert not left_behind(scratch_lab, ["guest-a", "host-a", "host-b"])


def test_ctrl_c(lab, tmp_path):
    with in_mid_run(lab, tmp_path, HOSTS, "host-a") as process:
        os.killpg(process.pid, signal.SIGINT)
        message = process.communicate()[1].splitlines()[-1]
    assert (process.returncode, message) == (130, "timecapsule: interrupted")
    assert manifest_of(tmp_path / "run")["status"] == "interrupted"
    assert json.loads((tmp_path / "run/report/report.json").read_text())["journeys"]["complete"] > 20
    assert not left_behind(lab)
