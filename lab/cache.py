# SPDX-License-Identifier: MIT
"""The folder where the lab keeps what is slow to make. Deleting it loses only time."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "timecapsule" / "lab"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(*parts: str | bytes) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def entry(kind: str, key: str) -> Path:
    return cache_folder() / kind / key


def cached(kind: str, key: str, make: Callable[[Path], None], keep: int) -> Path:
    """Return an entry's folder, which `make` fills on first use. The `keep` last used of a kind stay."""
    folder = entry(kind, key)
    folder.parent.mkdir(exist_ok=True)
    with open(cache_folder() / f"{kind}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = folder.with_name("partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                make(partial)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        folder.touch()
        for old in sorted(folder.parent.iterdir(), key=lambda path: path.stat().st_mtime)[:-keep]:
            shutil.rmtree(old)
    return folder
