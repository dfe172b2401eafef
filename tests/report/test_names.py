# SPDX-License-Identifier: MIT
"""Names stay text in every form, in a real browser too."""

import csv
import json
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from tests.support import scene as scenes
from tests.support.browser import opened
from tests.support.scenes import hog, traffic

TASK = "<script>alert(1)</script>[b]\x1b[2J"
NODES = {"guest-a": "=1+1", "guest-b": "<img src=x>|$x^$*"}


@pytest.fixture
def odd(tmp_path, monkeypatch):
    writer = scenes.CaptureWriter
    monkeypatch.setattr(
        scenes, "CaptureWriter", lambda path, node, *a, **k: writer(path, NODES.get(node, node), *a, **k)
    )
    scene = traffic(tmp_path, hog(TASK))
    scene.headers["host-b"]["vms"] = [
        {"pid": scenes.QEMU, "name": NODES["guest-b"], "vcpus": [{"id": 0, "tid": scenes.VCPU}]}
    ]
    scene.headers["host-a"]["filter"] = "host 10.0.0.12 or host fd00::12"
    environment = {"pinning": "payroll-db: 0-3\n</td>", "link": "52:54:00:AB:cd:ef on host-b."}
    nodes = {"host-b": {"domain": "payroll-db", "environment": environment}}
    manifest = {
        "command": "timecapsule run ```secret.toml",
        "errors": ["ssh: bastion refused"],
        "nodes": nodes,
    }
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    return scene.write()


def test_names_stay_text(cli, odd):
    out, shown = cli("report", odd, "--interactive").out, TASK.replace("\x1b", "\\x1b")
    assert shown in out and "\x1b" not in out + cli("show", odd).out
    html = MarkdownIt("commonmark").enable("table").render((odd / "report/report.md").read_text())
    assert "&lt;script&gt;alert(1)" in html and "<td>&lt;img src=x&gt;|$x^$*</td>" in html
    assert "<script" not in html and "<img" not in html
    assert NODES["guest-b"] in "".join(ElementTree.parse(odd / "report/latency.svg").getroot().itertext())
    cli("export", odd, "-o", odd / "out.csv")
    assert next(csv.DictReader((odd / "out.csv").read_text().splitlines()))["node"] == "'=1+1"

    with opened(odd / "report/report.html") as page:
        assert shown in page.inner_text("header")
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
        assert page.evaluate("document.scripts.length") == 0
        page.set_viewport_size({"width": 420, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 420

    with opened(odd / "report/interactive.html") as page:
        page.wait_for_selector("body[data-ready]")
        assert shown in page.inner_text("#chosen") and NODES["guest-b"] in page.inner_text("#direction")
        assert page.evaluate("document.images.length") == 0
