# SPDX-License-Identifier: MIT
"""The real runs that are kept with the tests: one of each format, and one of each fault."""

import lzma
import tarfile
from pathlib import Path

TESTS = Path(__file__).parents[1]
RECORDED = TESTS / "report/recorded"
REQUESTS = TESTS / "report/requests"
STALLS = TESTS / "report/stalls"
RUNS = {path.name: path for path in sorted(TESTS.glob("analysis/format-1/*"))} | {
    path.name.removesuffix(".tar.xz"): path for path in sorted(RECORDED.glob("*.tar.xz"))
}
LATER_RUNS = {
    path.name.removesuffix(".tar.xz"): path for each in (REQUESTS, STALLS) for path in each.glob("*.tar.xz")
}


def kept(scenario: str) -> str:
    """The name of a scenario's kept run, which has its seed."""
    (name,) = (name for name in RUNS | LATER_RUNS if f"{name}.".startswith(f"{scenario}."))
    return name


def unpack(name: str, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    if (source := (RUNS | LATER_RUNS)[name]).is_dir():
        for path in source.iterdir():
            (folder / path.stem).write_bytes(lzma.decompress(path.read_bytes()))
    else:
        with tarfile.open(source) as archive:
            for member in archive:
                (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder
