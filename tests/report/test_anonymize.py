# SPDX-License-Identifier: MIT
"""Marked names and addresses are planted in every field that reaches a report. None may come out."""

import json
import re
import zipfile

import pytest
from plotly.offline import get_plotlyjs

import timecapsule
from tests.support.edited import edit
from tests.support.kept import kept, unpack
from tests.support.scenes import hog, traffic
from timecapsule.analysis.formats.capture import HEADER
from timecapsule.analysis.summary.anonymize import Anonymous

MARKS = re.compile(
    r"zq|192\.0\.2|198\.51|77\.88|2001:db8|10\.0\.0\.1|52[:-]?54[:.-]?00|c0000207|alert", re.IGNORECASE
)
FILTER = (
    "udp port 11111 and (host zq1.zq2.example or src zq-3 or net 198.51 or dst host 2001:DB8::7 "
    "or ip[12:4] = 0xc0000207 or ether host 5254.0000.0001 or gateway zq4)"
)
ENVIRONMENT = {
    "kernel command line": "root=/dev/mapper/zq5--vg-root ip=192.0.2.7::192.0.2.1::zq6:eth0 "
    'BOOTIF=01-52-54-00-00-00-01 isolcpus=domain,2-3 hostname="zq7 zq8" idle=poll',
    "kernel build": "Linux version 6.1.0 (zqbuilder@zqbox.(none)) (gcc (Debian 12.2.0) 12.2.0) #1 SMP",
    "driver tap_zqdomain": "tun",
    "Xen": "xen_commandline : dom0_mem=1G,max:1G netconsole=zq9",
    "Xen pinning": "Domain-0 vCPU 0: all / all\nzq started late vCPU 0: 1 / all",
    "Xen scheduler": "Cpupool Pool-0: tslice=30ms\nName    ID Weight  Cap\nzq-ended     7    256    0",
    "pinning zq-vm": "zqprocess: 0-3, CPU 0/KVM: 1, IO zq, disk: 0,2",
    "qdiscs": "qdisc fq 0: dev tap_zqdomain root\nqdisc fq 0: dev enx525400000001 root",
    "MTU vnet-ZQDOMAIN": "1500",
    "added by hand": [
        "zqlogin is zqhost.zqcorp.example, or zqhost, at eth0_192.0.2.9 and 198.51.77.88",
        {"zqlisted": 1},
    ],
}
MANIFEST = {
    "command": "timecapsule run zq.toml",
    "status": "failed",
    "errors": ["ssh: zqbastion refused"],
    "notes": ["zqnote"],
    "filter": FILTER,
    "experiment": {
        "nodes": {"zqextra": "root@zqlogin", "zqlong": {"ssh": "ssh://zqhost.zqcorp.example:22"}},
        "prepare": [{"node": "zqextra", "command": ["zqtool"]}],
        "values": {"zqname": "zqvalue"},
    },
    "path": [{"node": "zq-host-b", "device": "tap_zqdomain", "kind": "tun"}],
    "workload": {
        "tool": "sockperf",
        "client": "zqclient",
        "command": "sockperf -i zqtarget",
        "output": "zq.txt",
    },
    "nodes": {
        "zq-host-b": {
            "domains": [{"id": domain, "name": "zqlisted"} for domain in range(1, 9)],
            "environment": ENVIRONMENT,
        },
        "zquntraced": {"domain": "zqdomain", "host": "zqelsewhere", "environment": {"CPU": "on zqelsewhere"}},
    },
}


def mark(header):
    header["node"] = name = f"zq-{header['node']}"
    header["filter"] = FILTER
    for key in ("kernel", "version", "hypervisor", "profile", "carry"):
        header[key] += f"+{name}"
    header["refused_hooks"] = {"tcp_push": f"{name} has none"}
    header["vms"] = [
        *(vm | {"name": f"zq-{vm['name']}"} for vm in header["vms"]),
        {"pid": 900, "name": "zqvm"},
    ]


@pytest.fixture(params=["kvm", "xen"])
def marked(request, tmp_path):
    run = tmp_path / "zq-run"
    if request.param == "xen":
        unpack(kept("heavy-neighbour-xen"), run)
        (run / "host-a.xentrace").write_text("zq")
    else:
        run.mkdir()
        traffic(run, hog("zq;alert of zq")).write()
    for path in sorted(run.glob("*-[ab].*")):
        if path.suffix == ".tcap":
            edit(path, HEADER, mark)
        path.rename(run / f"zqfile-{path.name}")
    whole = (run / "zqfile-guest-a.tcap").read_bytes()
    (run / "zqfile-guest-a.tcap").write_bytes(whole[:-40])
    (run / "zq copy.tcap").write_bytes(whole[:-4000])
    (run / "zqstray.tcap").touch()
    (run / "zq.txt").write_text("sockperf: == version #3.7 ==\nsockperf: ERROR: cannot resolve zqtarget\n")
    (run / "manifest.json").write_text(json.dumps(MANIFEST))
    return run


def test_no_mark_comes_out(cli, marked):
    assert len(MARKS.findall(cli("report", marked, "--json").out)) > 50
    chosen = ("--anonymize", "--flow", "10.0.0.12", "--direction", "zq-guest-a:")
    outcomes = [
        cli("report", marked, "--anonymize", "--bundle"),
        cli("report", marked, *chosen, "--markdown"),
        cli("report", marked, "--anonymize", "--brief"),
        cli("report", *marked.glob("zqfile*.tcap"), "--anonymize", "--json"),
        cli("report", marked, *chosen, "--histogram", "→", "--json"),
        cli("show", marked, *chosen, "--slowest", "40"),
        cli("show", marked, *chosen, "--slowest", "40", "--json"),
    ]
    assert [outcome.status for outcome in outcomes] == [0] * len(outcomes)
    texts = [outcome.out for outcome in outcomes]
    with zipfile.ZipFile(marked / "timecapsule-anonymous.zip") as archive:
        assert all("/report/" in name for name in archive.namelist())
        texts += archive.namelist()
        texts += [archive.read(name).decode() for name in archive.namelist() if not name.endswith(".png")]
    # The page's pictures are the SVG files, in base64.
    lines = re.sub(r"base64,\s*[\w+/=]+", "", "\n".join(texts)).splitlines()
    assert {line[:300] for line in lines if MARKS.search(line)} == set()


def test_no_mark_is_in_the_interactive_page(cli, marked, tmp_path):
    assert cli("report", marked, "--anonymize", "--interactive", "-o", tmp_path / "out").status == 0
    page = (tmp_path / "out/interactive.html").read_text().replace(get_plotlyjs(), "")
    assert "slept" in page or "runnable" in page
    assert MARKS.findall(re.sub(r'"deflated": "[^"]*"', "", page)) == []


def test_what_names_nothing_stays(cli, marked):
    report = cli("report", marked, "--anonymize", "--json").json
    assert report["findings"][0]["cause"] == "vcpu-wait"
    assert report["nodes"]["host-1"]["filter"].startswith("udp port 11111 and (host address-")
    settings = report["environment"]["host-2"]
    assert settings["kernel build"] == "Linux version 6.1.0 (gcc (Debian 12.2.0) 12.2.0) #1 SMP"
    assert re.search(r"isolcpus=domain,2-3 .* idle=poll$", settings["kernel command line"])
    assert re.fullmatch(r"Domain-0 vCPU 0: all / all\nvm-\d+ vCPU 0: 1 / all", settings["Xen pinning"])
    (pinning,) = (text for key, text in settings.items() if key.startswith("pinning vm-"))
    assert re.fullmatch(r"task-\d+: 0-3, CPU 0/KVM: 1, task-\d+: 0,2", pinning)


def test_waits_keep_the_kernels_names_and_a_domains_number(steady):
    names = Anonymous(timecapsule.load(steady))
    assert names.task("vCPU 0 of domain 3 (payroll)") == "vCPU 0 of domain 3"
    assert names.detail("domain 3 (payroll) was boosted") == "domain 3 was boosted"
    detail = "idle state 2; {} slept until kworker/0:1 could run"
    assert names.detail(detail.format("pay; roll")) == detail.format("task-1")
