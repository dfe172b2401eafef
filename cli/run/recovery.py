# SPDX-License-Identifier: MIT
"""Finishing a run whose command was killed or cut off, from what its nodes have kept."""

import functools
import re
import shlex
from pathlib import Path

from timecapsule.analysis.formats.manifest import read_manifest, write_manifest
from timecapsule.cli.experiment.connect import Cluster
from timecapsule.cli.experiment.file import parse_experiment
from timecapsule.cli.node.shell import Shell, side_by_side
from timecapsule.cli.run import runfolder
from timecapsule.cli.run.journal import Journal
from timecapsule.errors import UserError

FOLDER = re.compile(r"/[\w./-]*/timecapsule\.[0-9a-f]{12}")
# A node that has noticed that we are gone is putting itself back. Another is made to.
END = """
[ -e jobs.sh ] || exit 0
. ./jobs.sh
[ ! -e abandoned ] || { within 1800 test ! -e jobs.sh; exit; }
abandon
"""


def _fetch(shell: Shell, folder: str, run: Path, journal: Journal) -> None:
    enter = f"cd {shlex.quote(folder)} 2>/dev/null || exit 0"
    for line in shell.run(f"{enter}\n{END}").splitlines():
        journal.error(f"{shell.name}: {line}")
    if shell.run(f"{enter}\necho kept"):
        shell.download(
            f"{enter}\ntar -cf - -C out .", functools.partial(runfolder.destination, run, shell.name)
        )
        shell.run(f'{enter}\nrm -rf "$PWD"')
        journal.step(f"{shell.name}: collected")


def recover(run: Path, ssh_config: Path | None) -> Journal:
    """A node that is out of reach is named in the journal's errors, and can be collected later."""
    manifest, described = read_manifest(run)
    folders = {name: node.folder for name, node in described.nodes.items() if FOLDER.fullmatch(node.folder)}
    if not folders:
        raise UserError(
            f"{run}: no manifest.json that says where the nodes keep their files; give a run's folder"
        )
    keys = {key: manifest["experiment"].get(key) for key in ("nodes", "ssh_config", "node_timeout")}
    keys |= {"ssh_config": ssh_config} if ssh_config else {}
    experiment, journal = parse_experiment(keys, str(run / "manifest.json")), Journal()
    cluster = Cluster(experiment)

    def collect(name: str) -> None:
        spec = experiment.nodes[name]
        try:
            if not spec.ssh and spec.host not in cluster.shells:
                raise UserError(f"{name}: its host is out of reach")
            cluster.add(name, spec)
            if name in folders:
                _fetch(cluster.shells[name], folders[name], run, journal)
        except (UserError, OSError) as error:
            journal.error(f"{error}; what {name} kept stays there")

    with runfolder.held(run):
        try:
            for direct in (True, False):
                side_by_side(
                    collect, [name for name, spec in experiment.nodes.items() if bool(spec.ssh) == direct]
                )
        finally:
            cluster.close()
        for name in folders:
            manifest["nodes"][name] |= runfolder.collected(run, name)
        if manifest.get("status") == "running":
            manifest["status"] = "interrupted"
            manifest["notes"] = [
                *described.notes,
                "the run's command was killed, and `collect` fetched its files",
            ]
        write_manifest(run, manifest)
    return journal
