# SPDX-License-Identifier: MIT
"""A run that goes wrong names the node and the cause, keeps what it has, and leaves nothing behind."""

import json
import os
import signal
import subprocess

import pytest

from tests.support.cli import COMMAND, HOSTS, NODES, left_behind, manifest_of, run_words, timecapsule
from tests.support.lab import HOST_NODES, run_in
from timecapsule import load
from timecapsule.errors import UserError

LONG = """path_probe = false
node_timeout = "15s"
workload = {{ mode = "ping-pong", duration = "5m", rate = 50 }}
{nodes}"""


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


def test_a_second_run_is_refused_and_a_killed_one_is_collected(lab, tmp_path):
    hosts, second = list(HOST_NODES), tmp_path / "second"
    second.mkdir()
    state = "grep . /var/tmp/timecapsule.*/jobs/*.pid; grep ^recording /proc/timecapsule/status"
    with in_mid_run(lab, tmp_path, HOSTS, "host-a") as process:
        try:
            before = lab.each(lambda node: lab.run(node, state), hosts)
            said = timecapsule(*run_words(lab, second, HOSTS), status=1).stderr.splitlines()
            assert len(said) == 2 and "host-a: another run is using this node" in said[1]
            assert "still going" in timecapsule("collect", tmp_path / "run", status=1).stderr
            assert lab.each(lambda node: lab.run(node, state), hosts) == before and process.poll() is None
        finally:
            process.kill()
    timecapsule("collect", tmp_path / "run")
    report = json.loads((tmp_path / "run/report/report.json").read_text())
    assert report["journeys"]["complete"] > 20 and report["workload"]["observations"] > 10
    assert manifest_of(tmp_path / "run")["status"] == "interrupted" and not left_behind(lab, hosts)


def test_a_server_that_dies_ends_the_run(lab, tmp_path):
    def kill(nodes):
        nodes["host-b"].run("pkill -INT -x sockperf")

    with pytest.raises(UserError, match=r"host-b: server ended with status 0 .* at 10.0.0.2 port 11111"):
        run_in(lab, tmp_path, kill, nodes=HOST_NODES, workload={"duration": "1h"}, path_probe=False)
    assert manifest_of(tmp_path)["status"] == "failed"


def test_a_run_that_measured_nothing_fails_and_keeps_the_drops(lab, tmp_path):
    """Without the port check, the trace shows where the packets die."""
    chain = "chain c { type filter hook input priority 0; udp dport 11111 drop; }"
    rule = f"echo 'table ip t {{ {chain}; }}' | nft -f -"
    keys = {"nodes": HOST_NODES, "path_probe": False, "port_check": False, "workload": {"duration": "1s"}}
    with pytest.raises(UserError, match=r"sockperf measured nothing against 10\.0\.0\.2 port 11111"):
        run_in(
            lab,
            tmp_path,
            prepare=[{"node": "host-b", "command": rule, "undo": "nft delete table ip t"}],
            **keys,
        )
    assert manifest_of(tmp_path)["status"] == "failed"
    assert set(load(tmp_path).journeys["drop_reason"].dropna()) == {"NETFILTER_DROP"}


def test_function_tracing_that_is_switched_off(lab, tmp_path):
    """By a step of the run, it is refused. In mid-run, the report says so, and has no word on client.txt."""
    switch = {"command": "sysctl -q kernel.ftrace_enabled=0", "undo": "sysctl -q kernel.ftrace_enabled=1"}
    keys = {"nodes": {"host-a": "host-a"}, "workload": {"tool": "none", "duration": "3s"}, "filter": "icmp"}
    with pytest.raises(UserError, match=r"host-a: after \[\[prepare\]\], function tracing is off"):
        run_in(lab, tmp_path, prepare=[{"node": "host-a", **switch}], **keys)
    with pytest.raises(UserError, match="no packet on any node matched the filter"):
        run_in(lab, tmp_path / "idle", **keys | {"workload": {"tool": "none", "duration": "100ms"}})
    run_in(lab, tmp_path / "run", background=[switch, {"tool": "ping", "rate": 10}], **keys)
    warnings = str(json.loads(timecapsule("report", tmp_path / "run", "--json").stdout)["warnings"])
    assert "host-a: function tracing was off" in warnings and "client.txt" not in warnings


def test_sockperf_without_ipv6(lab, tmp_path):
    text = f'{HOSTS}[workload]\naddress = "{lab.address("host-b", ipv6=True)}"\n'
    assert "sockperf 3.7 has no IPv6" in refusal(lab, tmp_path, text)
