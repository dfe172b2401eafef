# SPDX-License-Identifier: MIT
"""The running lab's folder: its lock, sockets and console logs. The logs stay until the next boot."""

import fcntl
import json
import os
import socket
import stat
import tempfile
from pathlib import Path
from typing import IO, Any

from timecapsule.lab.config import LabError


class State:
    def __init__(self) -> None:
        # Not in the cache, since the path of a Unix socket must be short.
        self.folder = Path(tempfile.gettempdir()) / f"timecapsule-lab-{os.getuid()}"
        self.folder.mkdir(mode=0o700, exist_ok=True)
        found = self.folder.lstat()
        if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
            raise LabError(f"{self.folder}: not a private folder of yours; remove it, or set TMPDIR")
        self.config = self.folder / "config.json"  # written last, so it also says that the boot is over
        self.builds = self.folder / "builds.json"  # which build of its kernel each side has booted
        self.control = self.folder / "control"
        self.ssh_config = self.folder / "ssh_config"
        self.user_ssh_config = self.folder / "user_ssh_config"

    def console(self, node: str) -> Path:
        return self.folder / f"{node}.log"

    def monitor(self, host: str) -> Path:
        return self.folder / f"{host}.qmp"

    def pid(self, host: str) -> Path:
        return self.folder / f"{host}.pid"

    def link(self, host: str, link: int) -> Path:
        return self.folder / f"{host}.link{link}"

    def try_lock(self) -> IO[bytes] | None:
        lock = (self.folder / "lock").open("wb")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            return None
        return lock

    def is_up(self) -> bool:
        if lock := self.try_lock():
            lock.close()
        return lock is None

    def clear(self) -> None:
        for path in self.folder.iterdir():
            if path.name != "lock":
                path.unlink()

    def ask(self, **request: Any) -> dict[str, Any]:
        """Put a request to the supervisor."""
        try:
            with socket.socket(socket.AF_UNIX) as client, client.makefile() as lines:
                client.settimeout(30)
                client.connect(str(self.control))
                client.sendall(json.dumps(request).encode() + b"\n")
                answer = json.loads(lines.readline() or "{}")
        except OSError as error:
            raise LabError(f"the lab does not answer ({error}); see {self.console('supervisor')}") from error
        if "error" in answer:
            raise LabError(answer["error"])
        return answer
