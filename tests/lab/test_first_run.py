# SPDX-License-Identifier: MIT
"""A new user's first run, on Debian 13 with systemd, libvirt's defaults, a firewall and sudo."""

import json
import shutil
import subprocess
import time

import pytest

from tests.support.cli import left_behind, manifest_of, timecapsule
from tests.support.install import build_wheel, tool_install
from tests.support.lab import assert_whole, on
from timecapsule import load
from timecapsule.lab import LabConfig

TRIXIE = LabConfig(suite="trixie")
pytestmark = pytest.mark.timeout(2400)  # the first test may have to build the root, and boot it


@pytest.fixture(scope="module")
def newcomer(tmp_path_factory):
    """Runs the command from a wheel, in a folder of its own, with an empty cache and only ssh on its PATH."""
    home = tmp_path_factory.mktemp("newcomer")
    programs = tool_install("uv", build_wheel(home), home).parent
    (programs / "ssh").symlink_to(shutil.which("ssh"))
    environment = {"PATH": str(programs), "HOME": str(home)}

    def run(*words, status=0):
        command = ["timecapsule", *map(str, words)]
        done = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True)
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return done

    run.home = home
    return run


@on(TRIXIE)
def test_from_two_hosts_names_to_a_report(lab, newcomer):
    said = newcomer("init", "host-a", "host-b", "-F", lab.user_ssh_config, "--force").stderr
    assert all(f"{node}: its SSH key was new" in said for node in lab.nodes)
    assert (
        '{ host = "host-b", domain = "guest-b", user = "debian" }'
        in (newcomer.home / "experiment.toml").read_text()
    )
    said = newcomer("run", "experiment.toml", "-o", "first").stderr
    assert "building the modules for Linux 6.12" in said and "host-a: still building" in said
    assert "socket.read" in newcomer("show", "first", "--slowest", 3).stdout

    run = newcomer.home / "first"
    journeys = json.loads((run / "report/report.json").read_text())["journeys"]
    assert journeys["complete"] >= 0.99 * sum(journeys.values()) > 1000
    assert_whole(load(run), 11111)
    manifest = manifest_of(run)
    host = manifest["nodes"]["host-a"]
    assert manifest["workload"]["address"] == lab.address("guest-b")
    assert manifest["path_probe"]["passed"] and host["uplinks"] == ["eth0"]
    assert host["domains"][0]["uri"] == "qemu:///system" and host["domains"][0]["threads"]
    assert host["folder"].startswith("/var/lib/") and host["environment"]["net.core.netdev_budget"] == "300"
    assert "holds a run already" in newcomer("run", "experiment.toml", "-o", "first", status=1).stderr
    assert manifest_of(run) == manifest and not left_behind(lab)
    assert "libvirt-" in lab.run("host-a", "cat /proc/$(cat /run/libvirt/qemu/guest-a.pid)/attr/current")


@on(TRIXIE)
def test_a_port_that_the_firewall_closes(lab, newcomer):
    newcomer("init", "host-a", "host-b", "-F", lab.user_ssh_config, "--force")  # so that the keys are known
    (newcomer.home / "closed.toml").write_text(
        f'ssh_config = "{lab.user_ssh_config}"\nworkload = {{ duration = "1h", port = 5001 }}\n[nodes]\n'
        'host-a = "host-a"\nhost-b = "host-b"\n'
        'a = { host = "host-a", domain = "guest-a", user = "admin" }\n'
        'b = { host = "host-b", domain = "guest-b", user = "debian" }\n'
    )
    began = time.monotonic()
    said = newcomer("run", "closed.toml", status=1).stderr
    print(f"failed after {time.monotonic() - began:.0f} s")
    assert "a: no answer from 10.0.0.12 UDP port 5001" in said and "firewall" in said
    assert not left_behind(lab)


@on(TRIXIE)
def test_names_in_a_filter_beside_another_glibcs_name_services(lab, newcomer):
    (recorder,) = newcomer.home.rglob("programs/timecapsule-recorder")
    lab.push("host-a", recorder, "/tmp/recorder")
    assert "myhostname" in lab.run("host-a", "cat /etc/nsswitch.conf")
    said = lab.run("host-a", "/tmp/recorder host no-such-host.invalid and port ssh 2>&1; echo $?")
    assert "unknown host" in said and said.endswith("\n2\n")


@pytest.mark.soak
@on(LabConfig(suite="trixie", hypervisor="xen"))
def test_xen_with_credit2_under_libvirt(lab, tmp_path):
    timecapsule("init", "host-a", "host-b", "-F", lab.user_ssh_config, cwd=tmp_path)
    timecapsule("run", "experiment.toml", "-o", "run", "--modules", lab.modules(), cwd=tmp_path)
    assert_whole(load(tmp_path / "run"), 11111)
    host = manifest_of(tmp_path / "run")["nodes"]["host-b"]
    assert host["domains"][0]["uri"] == "xen:///system" and "credit2" in host["environment"]["Xen"]
    assert len(load(tmp_path / "run").vcpus("host-b")) > 100 and not left_behind(lab)
