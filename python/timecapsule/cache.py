# SPDX-License-Identifier: MIT
"""The folder that keeps what is slow to make: builds, and the lab's machines. Deleting it loses only time.

An entry is a folder, KIND/KEY. It appears whole or not at all, and is made once however many ask for it.
"""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def cache_folder(kind: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "timecapsule" / kind


def digest(*parts: object) -> str:
    """A key for everything that an entry is made from."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def entry(kind: str, key: str) -> Path:
    """Where an entry is, if it has been made."""
    return cache_folder(kind) / key


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached(kind: str, key: str, make: Callable[[Path], None], keep: int) -> Path:
    """Return an entry's folder, which `make` fills on first use. The `keep` last used of a kind stay."""
    folder = entry(kind, key)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _locked(folder.with_name(f".{key}.lock")):
        if not folder.exists():
            partial = folder.with_name(f".{key}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                make(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    with _locked(folder.with_name(".lock")):
        os.utime(folder)
        for old in sorted(folder.parent.glob("[!.]*"), key=lambda path: path.stat().st_mtime)[:-keep]:
            shutil.rmtree(old)
            old.with_name(f".{old.name}.lock").unlink(missing_ok=True)
    return folder
