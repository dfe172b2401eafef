# SPDX-License-Identifier: MIT
"""Every name on its way from a run to a report passes through here."""

import contextlib
import ipaddress
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

from timecapsule.analysis.formats.manifest import manifest_of
from timecapsule.analysis.trace import Trace
from timecapsule.analysis.units import printable

_KERNEL_TASK = re.compile(
    r"(ksoftirqd|swapper|migration|cpuhp)/\d+|kworker/[\w:+-]+|vhost-\d+|CPU \d+/KVM|rcu_\w+"
    r"|(domain|vCPU|thread) \d+|idle|"
)
_WAKER = re.compile(r"(?:^|(?<=; ))([^;]*) slept until (.*) could run", re.DOTALL)
_DOMAIN_NAME = re.compile(r"(?<=\d) \([^;]*\)")
_MAC = r"(?:[0-9a-f]{2}:){5}[0-9a-f]{2}(?![\w:])"
_ADDRESS = re.compile(
    rf"(?<![\w.])(?:(?P<mac>{_MAC})|\d{{1,3}}(?:\.\d{{1,3}}){{3}}|[0-9a-f]*:[0-9a-f:]*:[0-9a-f.]*(?<!\.))(?!\w)",
    re.IGNORECASE,
)


class Names:
    """Leaves names as they are, but for control characters."""

    anonymous = False

    def text(self, text: str) -> str:
        return "\n".join(printable(line) for line in text.expandtabs().splitlines())

    def name(self, name: str) -> str:
        return printable(name)

    def task(self, name: str) -> str:
        return printable(name)

    def detail(self, detail: str) -> str:
        """Of a wait."""
        return printable(detail)


class Anonymous(Names):
    """Replaces the names of nodes, VMs and tasks, and addresses: each always by the same stand-in."""

    anonymous = True

    def __init__(self, trace: Trace) -> None:
        self._known: dict[str, str] = {}
        self._numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
        for name, node in trace.nodes.items():
            self._replace(name, node.role)
        for node in trace.nodes.values():
            for capture in node.captures:
                self._known[str(capture.path)] = f"the capture of {self._known[node.name]}"
            for vm in node.vms:
                self._replace(vm.get("name") or "", "vm")
        manifest = manifest_of(trace.manifest, trace.folder)
        for name, described in manifest.nodes.items():
            self._replace(name, "node")
            self._replace(described.domain or "", "vm")
        for name, spec in manifest.experiment.nodes.items():
            for text in (
                name,
                *((spec,) if isinstance(spec, str) else (spec.get("ssh"), spec.get("domain"))),
            ):
                self._replace(str(text or ""), "node")
        if trace.folder:
            self._known[f"{trace.folder}/captures"] = "RUN/captures"

    def _replace(self, name: str, kind: str) -> str:
        if name and name not in self._known:
            self._known[name] = f"{kind}-{next(self._numbers[kind])}"
        return self._known.get(name, name)

    def _address(self, match: re.Match[str]) -> str:
        if match["mac"]:
            return self._replace(match[0].lower(), "mac")
        with contextlib.suppress(ValueError):
            return self._replace(str(ipaddress.ip_address(match[0])), "address")
        return match[0]

    def _scrub(self, text: str) -> str:
        # One pass, so that a stand-in is never taken for a node of the same name.
        names = "|".join(map(re.escape, sorted(self._known, key=len, reverse=True)))
        text = re.sub(rf"(?<![\w-])(?:{names})(?!\w|\.[a-z_]+ →)", lambda match: self._known[match[0]], text)
        return _ADDRESS.sub(self._address, text)

    def text(self, text: str) -> str:
        return super().text(self._scrub(text))

    def name(self, name: str) -> str:
        return super().name(self._scrub(name))

    def detail(self, detail: str) -> str:
        detail = _DOMAIN_NAME.sub("", detail)
        return _WAKER.sub(lambda m: f"{self.task(m[1])} slept until {self.task(m[2])} could run", detail)

    def task(self, name: str) -> str:
        task, of, vm = _DOMAIN_NAME.sub("", name).partition(" of ")
        task = task if _KERNEL_TASK.fullmatch(task) else self._replace(task, "task")
        return task + of + (vm if _KERNEL_TASK.fullmatch(vm) else self._replace(vm, "vm"))
