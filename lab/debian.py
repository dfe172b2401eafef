# SPDX-License-Identifier: MIT
"""Unpacks packages of any Debian release into a folder. Installs nothing, and needs no root."""

import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from timecapsule.lab.config import LabError
from timecapsule.lab.root import require

MIRROR = "http://deb.debian.org/debian"


def unpack(suites: Sequence[str], packages: Sequence[str], folder: Path, choice: Iterable[str]) -> None:
    """The packages and all that they need, from the last suite that has them. `choice` is for tar."""
    require("mmdebstrap", "tar")
    sources = [f"deb {MIRROR}{'-security' * suite.endswith('-security')} {suite} main" for suite in suites]
    fetch = ["mmdebstrap", "--quiet", "--variant=extract", "--format=tar", "--architectures=amd64"]
    fetch += [f'--aptopt=APT::Default-Release "{suites[-1]}"', '--aptopt=Acquire::Retries "3"']
    fetch += [f"--include={','.join(packages)}", suites[0], "-", *sources]
    with tempfile.NamedTemporaryFile(dir=folder) as archive:
        done = subprocess.run(fetch, stdout=archive, stderr=subprocess.PIPE, text=True)
        if done.returncode:
            said = " ".join(done.stderr.split())[-500:]
            raise LabError(f"{packages[0]} could not be fetched from Debian's {suites[-1]}: {said}")
        extract = ["tar", "-xf", archive.name, "-C", str(folder), "--no-same-owner", "--exclude=./dev/*"]
        subprocess.run([*extract, *choice], check=True)
