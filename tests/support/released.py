# SPDX-License-Identifier: MIT
"""What programs can rely on in a release. To pin a release, with its checkout in OLD:

    PYTHONPATH=OLD/python python -m tests.support.released

This file must therefore run on that release and on today's code alike.
"""

import json
import lzma
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import typer

import timecapsule
from tests.support.kept import RUNS, TESTS, unpack
from timecapsule.cli.main import build_app

INTERFACE = TESTS / "released/interface.json"
REPORTS = TESTS / "released/reports.json.xz"
FRAMES = ("stamps", "segments", "journeys", "round_trips", "waits", "asides", "flows", "clocks")


def _command(*words, cwd):
    command = [sys.executable, "-m", "timecapsule.cli.main", *words]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=True).stdout


def _flags(command, name):
    options = (parameter for parameter in command.params if parameter.param_type_name == "option")
    yield name, sorted(flag for option in options for flag in option.opts + option.secondary_opts)
    for word, below in getattr(command, "commands", {}).items():
        yield from _flags(below, f"{name} {word}")


def interface(folder):
    """Lists of names: each command's flags, each frame's columns, and so on."""
    names = dict(_flags(typer.main.get_command(build_app()), "timecapsule"))
    names["recorder"] = sorted(
        set(re.findall(r"\B--?[a-z][a-z-]*", _command("record", "--help", cwd=folder)))
    )
    trace = timecapsule.load(unpack("restore-xen", folder / "restore-xen"))
    frames = {name: getattr(trace, name) for name in FRAMES}
    frames |= {name: getattr(trace, name)("host-b") for name in ("threads", "vcpus", "events")}
    names |= {f"trace.{name}": list(frame.columns) for name, frame in frames.items()}
    names["trace.counts"] = sorted(trace.counts)
    _command("export", "restore-xen", "-o", "out.csv", cwd=folder)
    names["export to CSV"] = (folder / "out.csv").read_text().partition("\n")[0].split(",")
    return names


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as one, tempfile.TemporaryDirectory() as other:
        rows = (f" {json.dumps(name)}: {json.dumps(names)}" for name, names in interface(Path(one)).items())
        INTERFACE.write_text("{\n" + ",\n".join(rows) + "\n}\n")
        runs = {name: unpack(name, Path(other, name)) for name in RUNS}
        reports = {name: json.loads(_command("report", name, "--json", cwd=other)) for name in runs}
        REPORTS.write_bytes(lzma.compress(json.dumps(reports).encode()))
