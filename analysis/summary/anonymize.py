# SPDX-License-Identifier: MIT
"""Every name on its way from a run to a report passes through here.

The names that the run lists are replaced wherever they stand. Text that may hold other names (a filter, the
kernel's command line, Xen's tables) is taken apart, and only the parts that are known to be harmless stay.
"""

import contextlib
import ipaddress
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

from timecapsule.analysis.formats.manifest import Manifest
from timecapsule.analysis.trace import Trace
from timecapsule.analysis.units import printable
from timecapsule.analysis.waits.devices import DISCOVERY, INTERRUPT

_KERNEL_TASK = re.compile(
    r"(ksoftirqd|swapper|migration|cpuhp)/\d+|kworker/[\w:+-]+|vhost(-\d+)?|CPU \d+/KVM|rcu_\w+"
    rf"|(domain|v?CPU|thread) \d+|idle|{DISCOVERY}|{INTERRUPT}|"
)
_WAKER = re.compile(
    r"((?:(?:idle state|halt polling|not halted|asleep in the host's)[^;]*; )?"
    r"(?:(?:not halted|asleep in the host's)[^;]*; )?)(.*) slept until (.*) could run",
    re.DOTALL,
)
_DOMAIN_NAME = re.compile(r"(?<=\d) \([^;]*\)")
_MAC = r"[0-9a-f]{2}(?:[:-][0-9a-f]{2}){5,}|(?<=enx)[0-9a-f]{12}"
_IP = r"(?<![\d.])\d{1,3}(?:\.\d{1,3}){3}|(?<![\w.])[0-9a-f]*:[0-9a-f:]*:[0-9a-f.]*(?<!\.)"
_ADDRESS = rf"(?<![0-9a-f])(?P<mac>{_MAC})(?![\w:])|(?P<ip>{_IP})(?![0-9a-z])"
_FILTER_WORD = re.compile(
    r"and|or|not|src|dst|host|net|mask|gateway|port|portrange|proto|protochain|len|less|greater|ether|ip6?"
    r"|r?arp|tcp|udp|sctp|icmp6?|igmp|esp|ah|vlan|mpls|geneve|vxlan|(broad|multi)cast|(in|out)bound"
    r"|tcpflags|tcp-(fin|syn|rst|push|ack|urg)|icmp6?(type|code)|icmp-echo(reply)?"
    r"|\d{1,5}([:-]\d{1,5})?|0x[0-9a-f]{1,4}|-"
)
_XEN_TABLES = {
    "Xen pinning": re.compile(r"^(.*) vCPU \d+: ", re.MULTILINE),
    "Xen scheduler": re.compile(r"^(\S.*?) +\d+ +\d+ +\d+$", re.MULTILINE),
}
"""Each finds the domains' names."""
_TUNING = re.compile(
    r"isolcpus|nohz.*|rcu.*|irqaffinity|.*idle.*|.*cstate|.*pstate|preempt|clocksource|tsc|.*iommu.*"
    r"|mitigations|pti|spec.*|mds|l1tf|retbleed|.*hugepage.*|numa.*|kvm.*|skew_tick|sched.*|dom0_.*|smt"
)
"""Boot parameters that bear on latency, and name nothing. A volume, by contrast, is named after its host."""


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

    def filter(self, expression: str) -> str:
        return printable(expression)

    def setting(self, key: str, text: str) -> str:
        """Of a node's environment."""
        return self.text(text)


class Anonymous(Names):
    """Replaces the names of nodes, VMs and tasks, and addresses: each always by the same stand-in."""

    anonymous = True

    def __init__(self, trace: Trace) -> None:
        self._known: dict[str, str] = {}
        self._addresses: dict[str, str] = {}
        self._numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
        for name, node in trace.nodes.items():
            self._learn(name, node.role)
        for node in trace.nodes.values():
            for vm in node.vms:
                self._learn(vm.get("name", ""), "vm")
        for path in trace.passed_over:
            self._replace(path.name, "file")
        self._learn_manifest(trace.described)

    def _learn_manifest(self, manifest: Manifest) -> None:
        for name, node in manifest.nodes.items():
            for each in (name, node.host):
                self._learn(each, "node")
            for each in (node.domain, *(domain.name for domain in node.domains)):
                self._learn(each, "vm")
            for key, text in node.environment.items():
                if key.startswith("pinning "):
                    self._learn(key.removeprefix("pinning "), "vm")
                elif key in _XEN_TABLES:
                    for each in _XEN_TABLES[key].findall(str(text)):
                        self._learn(each, "vm")
        for name, spec in manifest.experiment.nodes.items():
            destination, domain = (spec, "") if isinstance(spec, str) else (spec.ssh, spec.domain)
            for each in (name, destination, domain, re.sub(r".*[@/]|:\d+$", "", destination)):
                self._learn(each, "node")
        for each in (manifest.workload.client, manifest.workload.server):
            self._learn(each, "node")

    def _learn(self, name: str, kind: str) -> None:
        """A machine goes by the first part of its full name too."""
        if name != "Domain-0":
            stand_in = self._replace(name, kind)
            if short := re.match(r"([^\W\d][\w-]*)\.", name):
                self._known.setdefault(short[1], stand_in)

    def _replace(self, name: str, kind: str) -> str:
        if name and name not in self._known:
            self._known[name] = f"{kind}-{next(self._numbers[kind])}"
        return self._known.get(name, name)

    def _address(self, text: str, kind: str = "address") -> str:
        """Addresses are found by their form. Sought as names, 10.1 would match within 10.1.2.3."""
        if text.lower() not in self._addresses:
            self._addresses[text.lower()] = f"{kind}-{next(self._numbers[kind])}"
        return self._addresses[text.lower()]

    def _stand_in(self, match: re.Match[str]) -> str:
        if match["mac"]:
            return self._address(match[0], "mac")
        if match["ip"]:
            with contextlib.suppress(ValueError):
                return self._address(str(ipaddress.ip_address(match[0])))
            return match[0]
        if (name := match["name"]) not in self._known:
            name = next(each for each in self._known if re.fullmatch(re.escape(each), name, re.IGNORECASE))
        return self._known[name]

    def _scrub(self, text: str) -> str:
        """A name is found in any case, inside a longer word such as tap_NAME, and with its domain."""
        names = "|".join(map(re.escape, sorted(self._known, key=len, reverse=True)))
        name = rf"(?<![^\W_])(?P<name>{names})(?![^\W_])(?:\.[a-z][\w-]*)*"
        # One pass, so that a stand-in is never taken for a node of the same name.
        return re.sub(f"{_ADDRESS}|{name}", self._stand_in, text, flags=re.IGNORECASE)

    def text(self, text: str) -> str:
        return super().text(self._scrub(text))

    def name(self, name: str) -> str:
        return super().name(self._scrub(name))

    def detail(self, detail: str) -> str:
        if waker := _WAKER.fullmatch(detail):
            return f"{waker[1]}{self.task(waker[2])} slept until {self.task(waker[3])} could run"
        return _DOMAIN_NAME.sub("", detail)

    def task(self, name: str) -> str:
        """Or whatever else a wait's culprit is: an address, a device's setting or a cgroup."""
        if re.fullmatch(_IP, name):
            return self._address(name)
        if setting := re.fullmatch(r"(\S{1,15})('s (?:gro_flush_timeout|rx-usecs))", name):
            return self.name(setting[1]) + setting[2]
        if name.startswith("/"):
            return self._replace(name, "cgroup")
        task, of, vm = _DOMAIN_NAME.sub("", name).partition(" of ")
        task = task if _KERNEL_TASK.fullmatch(task) else self._replace(task, "task")
        return task + of + (vm if _KERNEL_TASK.fullmatch(vm) else self._replace(vm, "vm"))

    def filter(self, expression: str) -> str:
        words = re.split(r"([\w.:-]+)", expression)
        for at in range(1, len(words), 2):
            # After these, even a plain number is an address.
            is_address = at > 1 and words[at - 2] in ("net", "host")
            if is_address or not _FILTER_WORD.fullmatch(words[at]):
                words[at] = self._known.get(words[at]) or self._address(words[at])
        return printable("".join(words))

    def setting(self, key: str, text: str) -> str:
        if key == "kernel command line":
            text = _only_tuning(text)
        elif key == "kernel build":  # it names who built it, and where
            text = re.sub(r" \([^()]*@.*?\)(?= )", "", text)
        elif key == "Xen":
            text = re.sub(r"(?<=xen_commandline).*", lambda line: _only_tuning(line[0]), text)
        elif key.startswith("pinning "):
            threads = re.findall(r"(.*?)(: [\d,-]*(?:, |$)|$)", text, re.DOTALL)
            return "".join(self.task(task) + cpus for task, cpus in threads)
        return self.text(text)


def _only_tuning(command_line: str) -> str:
    def parameter(match: re.Match[str]) -> str:
        harmless = _TUNING.fullmatch(match[1]) or re.fullmatch(r"[\d,-]{1,8}[KMG]?|on|off", match[2])
        return match[0] if harmless else f"{match[1]}=..."

    return re.sub(r'([\w.-]{1,100})=("[^"]*"|\S*)', parameter, command_line)


def names_for(trace: Trace, anonymize: bool) -> Names:
    return Anonymous(trace) if anonymize else Names()
