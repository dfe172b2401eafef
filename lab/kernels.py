# SPDX-License-Identifier: MIT
"""The kernels that the lab knows by name. The options, their help and docs/lab.md follow this table."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Named:
    about: str
    origin: Literal["root", "packages", "source"]
    suites: tuple[str, ...] = ()  # of Debian: a release, and then where its newer kernels are
    flavour: str = "amd64"


BACKPORTS = ("trixie", "trixie-backports")
KERNELS = {
    "5.10": Named("Debian 11's", "packages", ("bullseye", "bullseye-security")),
    "6.1": Named("Debian 12's", "root"),
    "6.12": Named("Debian 12's newer one", "root"),
    "newest": Named("the newest in Debian 13's backports", "packages", BACKPORTS),
    "rt": Named("the same with PREEMPT_RT", "packages", BACKPORTS, "rt-amd64"),
    "debug": Named("the same source with KASAN, UBSAN, lockdep and full preemption", "source", BACKPORTS),
}
