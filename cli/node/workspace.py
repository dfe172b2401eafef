# SPDX-License-Identifier: MIT
"""A run's folder on one node, with the jobs that run there and the steps that undo the run.

One connection, the watch, stays open to each node. It brings us the node's events, and when it
closes without our word, because we were killed or cut off, the node puts itself back.
"""

import collections
import queue
import shlex
import subprocess
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from timecapsule.cli.node.shell import NodeLost, Shell, new_folder, node_script

# While this file is there, a closed watch ends nothing.
OUTLIVE = "outlive"
WATCH = f"""
trap '' HUP PIPE
tail -q -n +1 -f events out/recorder.txt 2>/dev/null </dev/null &
trap : TERM  # from systemd, where it ends a user's processes with their session
read -r _
kill $!
[ -e {OUTLIVE} ] || {{ [ -e events ] && abandon; }} >/dev/null 2>&1
"""


class Event(NamedTuple):
    node: str
    kind: str  # exit, trigger or lost
    job: str = ""
    status: int = 0


def start_job(name: str, script: str) -> str:
    return f"start_job {name} {shlex.quote(script)}"


def start_recorder(name: str, words: list[str], redirection: str = "") -> str:
    """Start a recorder as a job, and wait until its hooks are on."""
    start = start_job(name, f"exec {shlex.join(words)}{redirection}")
    return f"{start}\nawait_job {name} is_recording {name}"


def serve(job: str, script: str, listens: tuple[str, int] | None) -> list[str]:
    """Start a server as a job, and wait until it listens with that protocol on that port."""
    if listens is None:
        return [start_job(job, script)]
    listening = f"listening {listens[0]} {listens[1]}"
    taken = f"port {listens[1]} is in use; stop what listens there, or choose another in the file"
    return [f"! {listening} || fail '{taken}'", start_job(job, script), f"await_job {job} {listening}"]


def add_undo(name: str, script: str) -> str:
    return f"printf '%s\\n' {shlex.quote(script)} >undo/{name}"


class Workspace:
    def __init__(self, shell: Shell, work_dir: str, events: queue.Queue[Event]) -> None:
        self.shell = shell
        self.name = shell.name
        self.folder = new_folder(work_dir)
        self.lost = False
        self.created = False
        self.events = events
        self._watch: subprocess.Popen[bytes] | None = None
        self._told: collections.Counter[str] = collections.Counter()

    def _in_folder(self, script: str) -> str:
        return f"cd {shlex.quote(self.folder)} || exit\n. ./jobs.sh\n{script}"

    def run(self, *scripts: str) -> str:
        """Run the scripts in one round trip. The first that fails ends it."""
        steps = "\n".join(f"{{ {script}\n}} || exit" for script in scripts if script)
        try:
            return self.shell.run(self._in_folder(steps)) if steps else ""
        except NodeLost:
            self.lost = True
            raise

    def create(self, files: Mapping[str, bytes]) -> None:
        empty = dict.fromkeys(("events", "out/recorder.txt", "jobs/.keep", "undo/.keep"), b"")
        self.created = True
        self.shell.upload(self.folder, {"jobs.sh": node_script("jobs.sh").encode(), **empty, **files})
        self.watch()

    def watch(self) -> None:
        self._watch = self.shell.open(self._in_folder(WATCH))
        threading.Thread(target=self._follow, args=(self._watch,), daemon=True).start()

    def _follow(self, watch: subprocess.Popen[bytes]) -> None:
        assert watch.stdout
        seen: collections.Counter[str] = collections.Counter()
        with watch.stdout:
            for raw in watch.stdout:
                line = raw.decode(errors="replace").strip()
                seen[line] += 1
                if seen[line] <= self._told[line]:  # a new watch starts again from the first line
                    continue
                self._told[line] += 1
                match line.split():
                    case ["exit", job, status] if status.isdigit():
                        self.events.put(Event(self.name, "exit", job, int(status)))
                    case ["trigger", *_]:
                        self.events.put(Event(self.name, "trigger"))
        watch.wait()
        if watch is self._watch:
            self.events.put(Event(self.name, "lost"))

    def collect(self, destination: Callable[[str], Path | None]) -> None:
        self.shell.download(self._in_folder("tar -cf - -C out ."), destination)

    def fetch(self, name: str, folder: Path) -> None:
        self.shell.download(self._in_folder(f"tar -cf - {shlex.quote(name)}"), lambda _: folder / name)

    def put_back(self, keep_captures: bool) -> list[str]:
        """End all jobs and undo all steps. Returns what could not be undone."""
        last = "abandon" if keep_captures else 'put_back; rm -rf "$PWD"'
        script = f"[ -e {shlex.quote(self.folder)}/jobs.sh ] || exit 0\n{self._in_folder(last)}"
        return self.shell.run(script).splitlines()

    def start_over(self) -> list[str]:
        """The same for one run's jobs, steps and files alone: the modules stay loaded."""
        return self.run("start_over").splitlines()

    def close(self) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.terminate()
