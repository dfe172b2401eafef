# SPDX-License-Identifier: MIT
"""Writes docs/case-studies.md and docs/images/ from the lab runs that are kept in report/recorded/.

python -m tests.support.case_studies
"""

import tempfile
import textwrap
from pathlib import Path

import timecapsule
from tests.support.kept import kept, unpack
from timecapsule.analysis.report import document, files, model, sections
from timecapsule.analysis.summary.selection import Selection

DOCUMENT = Path(__file__).parents[2] / "docs/case-studies.md"
CASES = {
    "interference": (
        "A transfer starts and stops",
        "netperf sends to the guest of sockperf's server for a few seconds. The report gives both moments.",
    ),
    "colocated-bulk": (
        "Small packets behind a bulk flow",
        "A stream into the server's guest keeps a queue full. Only sockperf's packets are traced, but the "
        "packets ahead of them are counted whatever their flow.",
    ),
    "cpu-hog": (
        "A busy neighbour on KVM",
        "Another VM takes the CPU in bursts. The packet is in the guest's ring, but the vCPU cannot run.",
    ),
    "cpu-hog-xen": (
        "A busy neighbour on Xen",
        "The guest has work of its own, so the credit scheduler does not boost it when a packet comes. It "
        "waits out the turn of its neighbour, which has the same weight.",
    ),
    "throttled": (
        "A CPU quota",
        "Nobody else ran: the VM had used up its cgroup's quota, and stood still until the next period.",
    ),
    "nginx-limit-req": (
        "A slow page from nginx",
        "curl fetches 80 pages on one connection. Every packet is quick, but `limit_req` holds some requests "
        "back inside nginx, which sleeps between its read and its reply. No payload was recorded.",
    ),
}
# Each image, and the run whose latency it shows.
IMAGES = {f"{name}.png": name for name in CASES} | {"latency.png": "bufferbloat"}
OPENING = """# Case studies

Each is a real run in the emulated lab, where times are about a hundred times those of hardware. The first
four are the experiments of the Time Capsule paper. `python -m tests.support.case_studies` makes this
page from the kept captures.
"""


def report_of(name):
    with tempfile.TemporaryDirectory() as folder:
        run = unpack(kept(name), Path(folder))
        return model.build(timecapsule.load(run), Selection())


def page(reports):
    parts = [OPENING]
    for name, (title, story) in CASES.items():
        report = reports[name]
        del report.findings[1:]
        _, _, found = document.mail_text(sections.opening(report)[1:]).split("\n", 2)
        command = f"timecapsule lab run {name.replace('-xen', ' --hypervisor xen')} -o RUN"
        parts += [
            f"## {title}\n",
            textwrap.fill(story, 120) + "\n",
            textwrap.indent(f"$ {command}\n...\n{found.strip()}\n", "    "),
            f"![Latency over time, stacked by layer](images/{name}.png)\n",
        ]
    return "\n".join(parts)


if __name__ == "__main__":
    reports = {name: report_of(name) for name in IMAGES.values()}
    for image, run in IMAGES.items():
        (DOCUMENT.parent / "images" / image).write_bytes(files.render(reports[run])["latency.png"])
    (DOCUMENT.parent / "images/flames.png").write_bytes(files.render(report_of("long-ruleset"))["flames.png"])
    DOCUMENT.write_text(page(reports))
