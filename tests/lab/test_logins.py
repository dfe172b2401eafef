# SPDX-License-Identifier: MIT
"""Logging in to hosts that are set up in other ways than ours, and through them to their guests."""

import contextlib
import re
import subprocess

import pytest

from tests.support.cli import timecapsule
from timecapsule.cli.experiment.connect import reach
from timecapsule.cli.experiment.file import parse_experiment
from timecapsule.cli.node.shell import side_by_side
from timecapsule.cli.node.ssh import SshShell
from timecapsule.cli.node.survey import survey
from timecapsule.errors import UserError

ADD_USER = "echo 'tester:*:1000:1000::/:{}' >>/etc/passwd"


@pytest.fixture
def host(lab):
    """Runs a script on host-a, whose logins and sudoers are put back afterwards."""
    lab.run("host-a", "cp /etc/passwd /tmp/passwd")
    yield lambda script: lab.run("host-a", script)
    lab.run("host-a", "mv /tmp/passwd /etc/passwd; rm -f /etc/sudoers.d/tester /usr/local/bin/netperf2")


@contextlib.contextmanager
def login(lab, destination, config=None, **options):
    with contextlib.closing(SshShell("node", destination, config or lab.ssh_config, 60)) as shell:
        shell.connect(**options)
        yield shell


def test_a_login_that_only_prints_advice(lab, host):
    script = "#!/bin/sh\\necho Please log in as debian.\\necho chatter >&2\\nexit 142\\n"
    host(f"printf '{script}' >/tmp/advice; chmod 755 /tmp/advice; {ADD_USER.format('/tmp/advice')}")
    with pytest.raises(UserError, match=r"does not run commands \(Please log in as debian\.\)"):
        login(lab, "tester@host-a").__enter__()


def test_sudo_as_rhel_sets_it_up(lab, host):
    host(f"{ADD_USER.format('/bin/sh')}; ln -s /bin/true /usr/local/bin/netperf2")
    rules = "tester ALL=(ALL) NOPASSWD: ALL\\nDefaults secure_path=/sbin:/bin:/usr/sbin:/usr/bin\\n"
    host(f"printf '{rules}Defaults requiretty\\n' >/etc/sudoers.d/tester")
    with pytest.raises(UserError, match="add `Defaults:tester !requiretty`"):
        login(lab, "tester@host-a").__enter__()
    host("echo 'Defaults:tester !requiretty' >>/etc/sudoers.d/tester")
    with login(lab, "tester@host-a") as shell:
        assert shell.run("command -v netperf2") == "/usr/local/bin/netperf2\n"


def test_a_new_key_is_learnt_only_where_ssh_would_ask_and_a_changed_one_never(lab, tmp_path):
    config, known = tmp_path / "config", tmp_path / "known"
    usual = f"UserKnownHostsFile {known}\nInclude {lab.ssh_config}\n"
    for text, learn in ((usual, False), (f"StrictHostKeyChecking yes\n{usual}", True)):
        config.write_text(text)
        with pytest.raises(UserError, match=f"key is not known yet.*`ssh -F {config} host-a`"):
            login(lab, "host-a", config, learn_key=learn).__enter__()
    config.write_text(usual)
    with login(lab, "host-a", config, learn_key=True):
        assert known.read_text()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "other"], check=True)
    known.write_text(f"lab {(tmp_path / 'other.pub').read_text()}")
    with pytest.raises(UserError, match="key has changed"):
        login(lab, "host-a", config, learn_key=True).__enter__()


def test_guests_share_their_hosts_connection(lab):
    """So sshd's MaxStartups is never reached, and any way to name the host will do."""
    with login(lab, "root@host-a") as host:
        count = "for end in sport dport; do ss -Ht state established $end = :22 | wc -l; done"
        incoming, outgoing = map(int, host.run(count).split())
        shells = [SshShell("b", lab.address("host-b"), lab.ssh_config, 60, host) for _ in range(3)]
        side_by_side(SshShell.connect, shells)
        assert list(map(int, host.run(count).split())) == [incoming, outgoing + len(shells)]
        side_by_side(SshShell.close, shells)
    ipv6 = SshShell("h", "me@fd00::1", None, 60)
    with contextlib.closing(ipv6), contextlib.closing(SshShell("g", "g", None, 60, ipv6)) as guest:
        assert guest.by_hand() == "ssh -J 'me@[fd00::1]' g"


def test_a_guest_that_its_host_has_never_spoken_to(lab):
    """With no lease, agent or neighbour entry, it is asked through its tap. Failing that, IPv6 finds it."""
    nodes = {"host": "host-a", "guest": {"host": "host", "domain": "guest-a"}}
    experiment = parse_experiment({"nodes": nodes, "ssh_config": lab.ssh_config})
    forget = "ip neighbour flush all"
    lab.run("host-a", forget)
    with reach(experiment) as cluster:
        assert cluster.shells["guest"].destination in (lab.address("guest-a"), "192.168.76.11")
    lab.run("guest-a", "echo 8 >/proc/sys/net/ipv4/conf/all/arp_ignore")
    try:
        lab.run("host-a", forget)
        with reach(experiment) as cluster:
            assert cluster.shells["guest"].destination == "fe80::5054:ff:fe00:11%br0"
    finally:
        lab.run("guest-a", "echo 0 >/proc/sys/net/ipv4/conf/all/arp_ignore")
    assert "timecapsule" not in lab.run("host-a", "ls /var/tmp")


def test_init_prints_the_command_that_shows_why_a_guest_refuses(lab):
    done = timecapsule("init", "host-a", "-F", lab.ssh_config, "--user", "nobody-here", "-o", "-")
    assert "# guest-a = " in done.stdout
    (command,) = re.findall(r"guest-a: unreachable \(Permission denied.*`(ssh .* -J host-a .*)`", done.stderr)
    assert (
        "Permission denied"
        in subprocess.run(f"{command} true", shell=True, capture_output=True, text=True).stderr
    )


def test_a_tap_in_another_namespace_and_debugfs_under_lockdown(scratch_lab):
    lab = scratch_lab
    qemu = "qemu-system-x86_64 -name pod -M microvm -m 8 -S -nodefaults -display none -daemonize"
    nic = "-netdev tap,id=n,ifname=tap-a,script=no,downscript=no -device virtio-net-device,netdev=n"
    lab.run("host-a", f"unshare --net {qemu} {nic}")
    lab.run(
        "host-a",
        "mount -t securityfs none /sys/kernel/security; echo integrity >/sys/kernel/security/lockdown",
    )
    with login(lab, "host-a") as shell:
        facts = survey(shell)
    taps = {domain.name: (domain.nics[0].device, domain.nics[0].foreign) for domain in facts.domains}
    assert taps == {"guest-a": ("tap-a", None), "pod": (None, "tap-a")}
    assert "[integrity]" in facts.text("lockdown") and facts.text("debugfs") == "yes"
