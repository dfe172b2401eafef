# SPDX-License-Identifier: MIT
"""What a maintainer asks for first: when, on what, over which devices, and how to do it again."""

import datetime
import itertools
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from timecapsule.analysis.formats.manifest import Manifest
from timecapsule.analysis.report.document import Block, Bullets, Section
from timecapsule.analysis.summary.anonymize import Names
from timecapsule.analysis.trace import Trace

NODE_KEYS = (
    *("kernel build", "kernel command line", "system", "QEMU", "libvirt", "Xen"),
    *("CPU", "microcode", "online CPUs", "SMT", "NUMA nodes"),
)
DEVICE_KEYS = ("driver", "vhost", "queues", "rings", "MTU", "speed (Mb/s)", "NUMA node", "virtio features")


@dataclass
class Setup:
    date: str
    path: list[dict[str, str]]
    """Each device's `node`, `device` and `kind`, and those of DEVICE_KEYS that are known."""
    nodes: dict[str, dict[str, str]]
    """Each one's `kernel`, and those of NODE_KEYS that are known."""
    workload: str
    commands: list[str]

    def as_json(self) -> dict[str, Any]:
        return asdict(self)

    def route(self) -> str:
        def device(one: dict[str, str]) -> str:
            about = f"vhost {one['vhost']}" if "vhost" in one else one["kind"]
            return one["device"] + f" ({about})" * bool(about)

        stops = itertools.groupby(self.path, lambda one: one["node"])
        return " → ".join(f"{node} {', '.join(map(device, own))}" for node, own in stops)


def environment_of(trace: Trace, names: Names) -> dict[str, dict[str, str]]:
    return {
        names.name(name): {
            names.name(key): names.setting(key, str(text)) for key, text in facts.environment.items()
        }
        for name, facts in trace.described.nodes.items()
        if facts.environment
    }


def setup_of(trace: Trace, names: Names) -> Setup:
    manifest, environment = trace.described, environment_of(trace, names)
    path = []
    for crossed in manifest.path:
        one = {key: names.name(text) for key, text in crossed}
        settings = environment.get(one["node"], {})
        path.append(
            one | {k: settings[at] for k in DEVICE_KEYS if (at := f"{k} {one['device']}") in settings}
        )
    nodes = {names.name(name): {"kernel": names.name(node.kernel)} for name, node in trace.nodes.items()}
    for name, settings in environment.items():
        nodes.setdefault(name, {}).update({key: settings[key] for key in NODE_KEYS if key in settings})
    workload = manifest.workload.tool if names.anonymous else manifest.workload.command
    commands = [] if names.anonymous else [names.name(line) for line in _commands(manifest)]
    return Setup(_date(trace), path, nodes, names.name(workload), commands)


def _date(trace: Trace) -> str:
    """By the machine that made the run, or else by a node."""
    try:
        began = datetime.datetime.fromisoformat(trace.described.started).astimezone(datetime.UTC)
    except (ValueError, OverflowError):
        seconds = max(node.start_realtime_ns for node in trace.nodes.values()) / 1e9
        began = datetime.datetime.fromtimestamp(seconds, datetime.UTC)
    return f"{began:%Y-%m-%d %H:%M} UTC"


def as_typed(words: list[str]) -> str:
    """A command of the experiment file."""
    return words[2].strip() if words[:-1] == ["sh", "-c"] else shlex.join(words)


def _quoted(lead: str, words: list[str]) -> Iterator[str]:
    lines = as_typed(words).expandtabs().splitlines()
    if len(lines) == 1:
        yield f"# {lead}: {lines[0]}"
    elif lines:
        yield from (f"# {lead}:", *(f"#     {line}" for line in lines))


def _commands(manifest: Manifest) -> Iterator[str]:
    steps, workload = manifest.experiment.prepare, manifest.workload
    yield from filter(None, [manifest.command])
    if values := manifest.experiment.values:
        yield "# With " + " ".join(f"{name}={shlex.quote(text)}" for name, text in values.items())
    for step in steps:
        yield from _quoted(f"First, on {step.node}", step.command)
    yield from (f"# In the background, on {load.client}: {load.command}" for load in manifest.background)
    if workload.command:
        yield f"# The workload, on {workload.client}: {workload.command}"
    for step in reversed(steps):
        yield from _quoted(f"Last, on {step.node}", step.undo)


def not_in(setup: Setup, environment: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
    shown = {(one["node"], f"{key} {one['device']}") for one in setup.path for key in DEVICE_KEYS}
    return {
        node: {key: text for key, text in facts.items() if key not in NODE_KEYS and (node, key) not in shown}
        for node, facts in environment.items()
    }


def by_nodes(settings: dict[str, dict[str, str]]) -> list[Block]:
    """Each setting once, under the nodes that have it."""
    having, shared = defaultdict(list), defaultdict(list)
    for node, facts in settings.items():
        for key, text in facts.items():
            for line in dict.fromkeys(text.splitlines()):
                having[f"{key}: {line}"].append(node)
    for setting, nodes in sorted(having.items(), key=lambda item: -len(item[1])):
        shared[", ".join(nodes)].append(setting)
    return [Bullets(items, f"{nodes}:") for nodes, items in shared.items()]


def section(setup: Setup) -> Section:
    settings = {
        name: {key: text for key, text in facts.items() if key != "kernel" or "kernel build" not in facts}
        for name, facts in setup.nodes.items()
    }
    for one in setup.path:
        about = "; ".join(f"{key} {one[key]}" for key in DEVICE_KEYS[:-1] if key in one)
        features = {f"{one['device']}'s virtio features": one.get("virtio features", "")}
        settings.setdefault(one["node"], {}).update({one["device"]: about} | features)
    said = f"Recorded on {setup.date}." + f" The path: {setup.route()}." * bool(setup.path)
    return Section("Set-up", [said, *by_nodes(settings)], detail=True)
