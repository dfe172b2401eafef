# SPDX-License-Identifier: MIT
"""`record --ssh`: one recorder on another node, whose capture comes here."""

import re
import shlex
import sys
from pathlib import Path

from timecapsule.cli.node import builds, single
from timecapsule.cli.node.shell import NodeLost, Shell
from timecapsule.cli.node.workspace import Workspace, start_job
from timecapsule.errors import UserError

CAPTURE = re.compile(r"capture(\.\d+)?\.tcap")


def _record(space: Workspace, arguments: list[str]) -> int:
    words = [f"./{builds.RECORDER}", "-o", "out/capture.tcap", *arguments]
    said = "cat out/recorder.txt"
    ready = "awaited=recorder; within 600 ready_or_ended is_recording recorder"
    first = ""
    try:
        first = space.run(start_job("recorder", f"exec {shlex.join(words)}"), ready, said)
        sys.stderr.write(first)
        while (event := space.events.get()).kind != "exit":
            if event.kind == "lost":
                raise NodeLost(f"{space.name}: stopped answering; its capture is in {space.folder}/out there")
    except KeyboardInterrupt:
        space.run("stop_job recorder TERM 1200")
    status, _, text = space.run("grep . jobs/recorder.status || echo 1", said).partition("\n")
    sys.stderr.write(text.removeprefix(first))
    return int(status)


def record(shell: Shell, output: Path, force: bool, modules: Path | None, arguments: list[str]) -> int:
    """Returns the recorder's exit status. Further parts are named as it would name them."""

    def place(name: str) -> Path | None:
        if not (part := CAPTURE.fullmatch(name)):
            return None
        path = output.with_name(f"{output.stem}{part[1] or ''}{output.suffix}")
        if path.exists() and not force:
            raise UserError(f"{path}: it exists; give another name, or --force")
        return path

    place("capture.tcap")
    files = {builds.RECORDER: builds.recorder_program().read_bytes()}
    with single.loaded(shell, files, modules) as space:
        status = _record(space, arguments)
        try:
            space.collect(place)
        except (UserError, OSError) as error:
            raise UserError(f"{error}; the capture stays in {space.folder}/out on {space.name}") from None
        space.run("rm -f out/*.tcap")
    return status
