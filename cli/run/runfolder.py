# SPDX-License-Identifier: MIT
"""The run on this machine: claiming its folder, where each file goes, and the manifest."""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from timecapsule.analysis.formats.manifest import read_manifest
from timecapsule.analysis.formats.study import is_study, read_study
from timecapsule.cli.experiment.topology import Node
from timecapsule.errors import UserError


def _is_run(folder: Path) -> bool:
    try:
        return {"format", "nodes", "experiment"} <= set(read_manifest(folder)[0])
    except UserError:
        return False


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    """Keep other commands out of a run. The lock ends with this process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"{folder}: its run is still going; wait for it, or end it with Ctrl-C") from None
        except OSError:  # NFS locks no folders
            pass
        yield
    finally:
        os.close(descriptor)


def check_free(folder: Path, force: bool) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        if not (_is_run(folder) or is_study(folder)):
            raise UserError(f"{folder}: exists, and is not a run; give -o a new name")
        what = "a study" if is_study(folder) and read_study(folder) else "a run"
        with held(folder):
            if not force:
                raise UserError(
                    f"{folder}: holds {what} already; give -o a new name, or --force to replace it"
                )
    parent = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UserError(f"{folder}: cannot write in {parent}; give -o another place")


def claim(folder: Path, force: bool) -> None:
    """Make the folder ours and empty."""
    check_free(folder, force)
    folder.mkdir(parents=True, exist_ok=True)
    for entry in folder.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def destination(folder: Path, node: str, name: str) -> Path | None:
    """Where a file from a node's out/ belongs. The node chooses the name, so it may not leave the run."""
    if not re.fullmatch(r"\w[\w.-]*", name):
        return None
    if re.fullmatch(rf"{re.escape(node)}(\.\d+)?\.(tcap|xentrace)", name):
        return folder / "captures" / name
    if re.match(r"client|server|background-|full-log", name):
        return folder / "workload" / name
    return folder / "logs" / f"{node}.{name}"


def collected(folder: Path, node: str) -> dict[str, str | None]:
    names = {"capture": f"captures/{node}.tcap", "xentrace": f"captures/{node}.xentrace"}
    return {key: name if (folder / name).exists() else None for key, name in names.items()}


def describe_device(node: Node, name: str) -> dict[str, str]:
    link = node.facts.links[name]
    return {"node": node.name, "device": name, "kind": link.driver or link.kind or ""}


def describe_node(folder: Path, node: Node, kept_in: str, environment: dict[str, str]) -> dict[str, Any]:
    return {
        "role": node.role,
        "hypervisor": node.hypervisor,
        "host": node.host and node.host.name,
        "domain": node.domain and node.domain.name,
        "domain_id": node.domain and node.domain.id,
        "kernel": node.facts.release,
        **collected(folder, node.name),
        "folder": kept_in,
        "taps": node.taps,
        "uplinks": node.uplinks,
        "domains": [asdict(domain) for domain in node.facts.domains],
        "environment": environment,
    }
