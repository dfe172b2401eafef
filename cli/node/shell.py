# SPDX-License-Identifier: MIT
"""Running scripts as root on a node.

A script always travels on standard input, so the login shell never parses a user's text.
"""

import contextlib
import io
import os
import re
import secrets
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import IO, TypeVar

from timecapsule.errors import UserError

NODE_FILES = Path(__file__).parent
# Whatever a login script prints comes before this line.
START = "--timecapsule--"
# sudo's secure_path on RHEL leaves out /usr/local, where a benchmark that was built from source lives.
PRELUDE = f"export LC_ALL=C PATH=$PATH:/usr/local/bin:/usr/local/sbin:/usr/sbin:/sbin\necho {START}\n"

Item = TypeVar("Item")
Result = TypeVar("Result")


class NodeLost(UserError):
    """The node does not answer."""


def last_line(text: str) -> str:
    lines = [line.strip() for line in re.sub(r"\x1b\[[0-9;]*m", "", text).splitlines() if line.strip()]
    return lines[-1] if lines else "no message"


def skip_banner(output: IO[bytes]) -> bool:
    return any(line.endswith(f"{START}\n".encode()) for line in output)


def new_folder(work_dir: str) -> str:
    return f"{work_dir}/timecapsule.{secrets.token_hex(6)}"


def node_script(name: str) -> str:
    return (NODE_FILES / name).read_text()


class Shell:
    """A root shell on this machine."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.sudo: list[str] = []
        self.ssh_address: str | None = None
        self.ssh_port: int | None = None

    def command(self, words: list[str]) -> list[str]:
        return [*self.sudo, *words]

    def connect(self) -> None:
        if os.geteuid() != 0:
            raise UserError("this needs root; run it with sudo")

    def close(self) -> None:
        pass

    def failure(self, status: int, message: str) -> UserError:
        return UserError(f"{self.name}: {last_line(message)}")

    def no_shell(self, said: str) -> UserError:
        return UserError(f"{self.name}: its shell does not run commands ({last_line(said)})")

    def _execute(self, words: list[str], data: bytes, output: IO[bytes]) -> None:
        # In a session of its own, so that Ctrl-C reaches only us and the node can still be put back.
        with tempfile.TemporaryFile() as errors:
            done = subprocess.run(
                self.command(words), input=data, stdout=output, stderr=errors, start_new_session=True
            )
            if done.returncode:
                errors.seek(0)
                raise self.failure(done.returncode, errors.read().decode(errors="replace"))

    @contextlib.contextmanager
    def output(self, script: str) -> Iterator[IO[bytes]]:
        """Run a script and give its output as a file, however large."""
        text = f"{{\n{PRELUDE}{script}\n}} </dev/null\n"
        with tempfile.TemporaryFile() as file:
            failure = None
            try:
                self._execute(["sh", "-s"], text.encode(), file)
            except NodeLost:
                raise
            except UserError as error:
                failure = error
            file.seek(0)
            if not skip_banner(file):
                # What was printed in its place says more than a login script's chatter on standard error.
                file.seek(0)
                said = file.read(1 << 16).decode(errors="replace").strip()
                raise self.no_shell(said or str(failure or "").removeprefix(f"{self.name}: "))
            if failure:
                raise failure
            yield file

    def run(self, script: str) -> str:
        with self.output(script) as file:
            return file.read().decode(errors="replace")

    def upload(self, folder: str, files: Mapping[str, bytes]) -> None:
        """Make a new folder, private to its owner, that holds these files."""
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for name, data in files.items():
                entry = tarfile.TarInfo(name)
                entry.size, entry.mode = len(data), 0o700
                tar.addfile(entry, io.BytesIO(data))
        with open(os.devnull, "wb") as nowhere:
            unpack = 'mkdir -m 700 "$0" && exec tar -xmf - -C "$0"'
            self._execute(["sh", "-c", unpack, folder], archive.getvalue(), nowhere)

    def download(self, script: str, destination: Callable[[str], Path | None]) -> None:
        """Unpack the tar archive that a script writes, each file to its `destination` if it has one."""
        with self.output(script) as file:
            try:
                with tarfile.open(fileobj=file, mode="r|") as tar:
                    for entry in tar:
                        source = tar.extractfile(entry) if entry.isfile() else None
                        if source and (target := destination(entry.name.removeprefix("./"))):
                            target.parent.mkdir(parents=True, exist_ok=True)
                            with target.open("wb") as copy:
                                shutil.copyfileobj(source, copy)
            except tarfile.TarError as error:
                raise UserError(f"{self.name}: its files arrived damaged ({error}); check its tar") from None

    def open(self, script: str) -> subprocess.Popen[bytes]:
        """Start a script whose standard input stays open for as long as we live and are connected."""
        process = subprocess.Popen(
            self.command(["sh", "-s"]),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert process.stdin
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(f"{{\n{PRELUDE}{script}\nexit\n}}\n".encode())
            process.stdin.flush()
        return process


def side_by_side(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Call a function for all items at once. Every call ends before the failures are raised, as one."""
    with ThreadPoolExecutor(max_workers=64) as pool:
        futures = [pool.submit(function, item) for item in items]
        wait(futures)  # if Ctrl-C comes here, leaving the pool still waits for the calls
    failures = [error for future in futures if (error := future.exception())]
    if len(failures) > 1 and all(isinstance(error, UserError) for error in failures):
        raise UserError(" | ".join(dict.fromkeys(map(str, failures))))
    return [future.result() for future in futures]
