# SPDX-License-Identifier: MIT
"""Names stay text in every form, in a real browser too."""

import csv
import json
import shutil
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from tests.support import scene as scenes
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
    out, shown = cli("report", odd).out, TASK.replace("\x1b", "\\x1b")
    assert shown in out and "\x1b" not in out + cli("show", odd).out
    html = MarkdownIt("commonmark").enable("table").render((odd / "report/report.md").read_text())
    assert "&lt;script&gt;alert(1)" in html and "<td>&lt;img src=x&gt;|$x^$*</td>" in html
    assert "<script" not in html and "<img" not in html
    assert NODES["guest-b"] in "".join(ElementTree.parse(odd / "report/latency.svg").getroot().itertext())
    cli("export", odd, "-o", odd / "out.csv")
    assert next(csv.DictReader((odd / "out.csv").read_text().splitlines()))["node"] == "'=1+1"

    chromium = shutil.which("chromium")
    assert chromium, "run scripts/setup --tests"
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=chromium).new_page(), []
        for event in ("console", "pageerror", "dialog", "request"):
            page.on(event, lambda what: events.append(getattr(what, "url", what)))
        page.goto(url := (odd / "report/report.html").as_uri())
        assert [event for event in events if not str(event).startswith("data:")] == [url]
        assert shown in page.inner_text("header")
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
        assert page.evaluate("document.scripts.length") == 0
        page.set_viewport_size({"width": 420, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 420
