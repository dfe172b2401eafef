# SPDX-License-Identifier: MIT
"""Write a file whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from timecapsule.errors import UserError

_CAPTURES = (b"TCAPSULE", b"\x03\xf0\x01\x20")
"""How ours begin, and xentrace's."""


def spare_captures(path: Path) -> None:
    """Refuse a path that holds a recording, which could not be made again."""
    if path.is_file():
        with path.open("rb") as old:
            if old.read(8).startswith(_CAPTURES):
                raise UserError(f"{path}: is a capture, and would be overwritten; name another file")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once the block succeeds."""
    if path.is_dir():
        raise UserError(f"{path}: is a folder; name a file to write")
    if path.exists() and not path.is_file():
        yield path
        return
    spare_captures(path)
    if not path.parent.is_dir():
        raise UserError(f"{path}: its folder does not exist; make it first")
    target = path.resolve()
    temporary = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        yield temporary
        temporary.replace(target)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror or error}; write it somewhere else") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
