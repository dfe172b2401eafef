# SPDX-License-Identifier: MIT
"""The real runs that are kept with the tests: one of each format, and one of each fault."""

import lzma
import tarfile
from pathlib import Path

TESTS = Path(__file__).parents[1]
RECORDED = TESTS / "report/recorded"
RUNS = {path.name: path for path in sorted(TESTS.glob("analysis/format-1/*"))} | {
    path.name.removesuffix(".tar.xz"): path for path in sorted(RECORDED.glob("*.tar.xz"))
}


def kept(scenario: str) -> str:
    """The name of a scenario's kept run, which has its seed."""
    (name,) = (name for name in RUNS if name.startswith(f"{scenario}."))
    return name


def unpack(name: str, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    if RUNS[name].is_dir():
        for path in RUNS[name].iterdir():
            (folder / path.stem).write_bytes(lzma.decompress(path.read_bytes()))
    else:
        with tarfile.open(RUNS[name]) as archive:
            for member in archive:
                (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder
