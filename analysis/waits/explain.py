# SPDX-License-Identifier: MIT
"""Who kept a packet waiting.

A segment ends when some thread takes its stamp, so the segment is cut by what that thread was doing.
The layer underneath has the first word: while a vCPU waited for a real CPU, whatever ran on it stood
still. This can be wrong where the stamp was taken by a thread that had no part in most of the wait,
as when a timer releases a packet from a qdisc; the pieces then say only that the thread slept.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import Array, labels, mix
from timecapsule.analysis.formats import xentrace
from timecapsule.analysis.formats.points import Point, Trait, has
from timecapsule.analysis.journeys.groups import Group, Source
from timecapsule.analysis.journeys.sites import Segment
from timecapsule.analysis.waits.events import task_name
from timecapsule.analysis.waits.steal import stolen_ns
from timecapsule.analysis.waits.threads import SOFTIRQ_THREADS, Threads
from timecapsule.analysis.waits.tracks import ASLEEP, RUNNABLE, RUNNING, STATES, THROTTLED, UNKNOWN
from timecapsule.analysis.waits.vcpus import BOOST, Vcpus, XenTraces, guest_domains

MIN_SEGMENT_NS = 20_000
KVM_EXITS = {2: "IO", 3: "HYPERCALL", 5: "HLT", 6: "MMIO", 7: "IRQ_WINDOW_OPEN", 8: "SHUTDOWN", 10: "INTR"}
KVM_EXITS |= {24: "SYSTEM_EVENT", 26: "IOAPIC_EOI", 29: "X86_RDMSR", 30: "X86_WRMSR", 31: "DIRTY_RING_FULL"}
ASKED = ["journey", "segment", "start", "end", "site", "stamp_cpu", "stamp_thread", "domain"]
"""`domain` is that of a Xen guest which is meant in place of its dom0, or else -1."""
STEAL = "steal"
_STOLEN_PART = 0.25
"""Less than this of a segment may well have been stolen just before it or after it."""
FOUND = ["journey", "segment", "start", "end", "state", "cpu"]
TEXTS = ["node", "thread", "kind", "culprit", "own", "detail"]

Described = tuple[str, str, str, str, bool, str]


def _long_segments(groups: Sequence[Group], segments: dict[Segment, int]) -> pd.DataFrame:
    parts = [np.empty((len(ASKED), 0), np.int64)]
    for group in groups:
        row, column = np.nonzero(group.durations() >= MIN_SEGMENT_NS)
        if len(row):
            codes = np.array([segments.setdefault(segment, len(segments)) for segment in group.segments])
            at, site = group.at[row, column + 1], np.array(group.sites)[column + 1]
            times = group.time_ns[row, column], group.time_ns[row, column + 1]
            stamps = (
                site,
                group.source.batch.cpu[at],
                group.source.batch.thread(at),
                np.full(len(at), UNKNOWN),
            )
            parts.append(np.stack([group.journey[row], codes[column], *times, *stamps]))
    return pd.DataFrame(dict(zip(ASKED, np.concatenate(parts, axis=1), strict=True)))


def _vcpu_threads(source: Source, groups: Sequence[Group]) -> dict[tuple[int, int], int]:
    """The host's thread for each (guest, vCPU), from its VMs' names and from the journeys themselves."""
    nodes = source.batch.nodes
    found: dict[tuple[int, int], int] = {}
    for index, guest in enumerate(nodes):
        for host in nodes:
            for vm in host.vms if host.name == guest.host else ():
                if vm.get("name") == guest.name:
                    found |= {
                        (index, vcpu["id"]): vcpu["tid"] for vcpu in vm.get("vcpus", []) if vcpu.get("tid")
                    }
    for group in groups:
        for column, point in enumerate(group.points):
            enters = point == Point.VCPU_RUN
            beside = column + 1 if enters else column - 1
            if not (enters or point == Point.VHOST_KICK) or not 0 <= beside < len(group.sites):
                continue
            guest = source.sites.node(group.sites[beside])
            # A kick may be another vCPU's, so it is good for a guest with one vCPU only.
            if guest.role == "guest" and (enters or guest.header.get("cpus") == 1):
                at = group.at[-100:, column]
                numbers, threads = source.batch.records["a"][at] * enters, source.batch.thread(at)
                for number, thread in zip(numbers.tolist(), threads.tolist(), strict=True):
                    if thread:
                        found[group.sites[beside] >> 8, number] = thread
    return found


class Waits:
    """Explains the segments of one window."""

    def __init__(self, source: Source, groups: Sequence[Group], xen: XenTraces) -> None:
        nodes = source.batch.nodes
        self.source, self.nodes, self.xen = source, nodes, xen
        self.vcpu_threads = _vcpu_threads(source, groups)
        self.domains = guest_domains(source, groups)
        for guest, domain in zip(
            self.domains.key.tolist(), self.domains.values["domain"].tolist(), strict=True
        ):
            xen.guests[nodes[guest].host or "", domain] = nodes[guest].name
        self.threads = cache(lambda index: Threads(source, index))
        self.vcpus = cache(lambda i: Vcpus(xen.traces[nodes[i].name], nodes[i], i, source.fit))
        self.found: list[pd.DataFrame] = []
        self.words: list[Described] = []

    def _describe(
        self, pieces: pd.DataFrame, facts: Sequence[Array], describe: Callable[..., Described]
    ) -> None:
        """Keep the pieces, with words that are made once for each distinct combination of facts."""
        codes, distinct = pd.factorize(mix(*facts))
        example = np.empty(len(distinct), np.int64)
        example[codes] = np.arange(len(codes))
        self.found.append(pieces[FOUND].assign(words=codes + len(self.words)))
        self.words += [describe(*(fact[row].item() for fact in facts)) for row in example]

    def _on_node(self, index: int, asked: pd.DataFrame) -> None:
        node, names = self.nodes[index], [each.name for each in self.nodes]
        host = index if node.role == "host" else names.index(node.host) if node.host in names else None
        under_xen = node.header.get("hypervisor") == "xen"
        if host is not None and names[host] in self.xen.traces:
            domain = self.domains.at(np.full(len(asked), index), asked["end"].to_numpy())["domain"]
            domain[domain == UNKNOWN] = 0 if host == index else self.xen.domain_of(node)
            domain = np.where(asked["domain"] == UNKNOWN, domain, asked["domain"])
            waiter = np.where(domain == UNKNOWN, UNKNOWN, domain << 16 | asked["stamp_cpu"].to_numpy())
            asked = self._under_xen(host, asked.assign(waiter=waiter))
        elif host is not None and host != index and not under_xen and self.threads(host):
            asked = self._under_kvm(host, index, asked)
        elif host != index:
            asked = self._stolen(index, asked)
        asked = asked[asked["stamp_thread"] > 0]
        if len(asked) and self.threads(index):
            self._keep(index, self.threads(index).explain(asked.assign(waiter=asked["stamp_thread"])))

    def _stolen(self, guest: int, asked: pd.DataFrame) -> pd.DataFrame:
        """Where the hypervisor's scheduler was not recorded: keep the stolen time, and return the rest."""
        start, end, cpu = (asked[name].to_numpy() for name in ("start", "end", "stamp_cpu"))
        stolen, name = stolen_ns(self.source, guest, cpu, start, end), self.nodes[guest].name
        held = stolen >= np.maximum((end - start) * _STOLEN_PART, MIN_SEGMENT_NS)
        pieces = asked.assign(end=start + stolen, state=RUNNABLE, cpu=cpu)[held]
        self._describe(pieces, [cpu[held]], lambda cpu: (name, f"vCPU {cpu} of {name}", STEAL, "", False, ""))
        return asked.assign(start=start + stolen * held)

    def _under_kvm(self, host: int, guest: int, asked: pd.DataFrame) -> pd.DataFrame:
        """Keep the time in which the host held the vCPU up, and return the rest."""
        threads = {cpu: thread for (index, cpu), thread in self.vcpu_threads.items() if index == guest}
        waiter = asked["stamp_cpu"].map(threads).fillna(UNKNOWN).astype(np.int64)
        pieces = self.threads(host).explain(asked.assign(waiter=waiter))
        entering = self.source.sites.having(Trait.WAKES_GUEST)[pieces["site"]]
        stuck = self._stuck(host, pieces) != UNKNOWN
        held = pieces["state"].isin([RUNNABLE, THROTTLED]) | stuck | entering & (pieces["state"] == ASLEEP)
        self._keep(host, pieces[held])
        return pieces.loc[~held, ASKED]

    def _stuck(self, host: int, pieces: pd.DataFrame) -> Array:
        """For a vCPU that slept without having halted: the reason of its last exit since, or else 0."""
        threads, thread = self.threads(host), pieces["thread"].to_numpy()
        middle = (pieces["start"].to_numpy() + pieces["end"].to_numpy()) // 2
        exits, halts = threads.exits.at(thread, middle), threads.halts.at(thread, middle)
        reason = np.where(exits["since"] > halts["since"], exits["reason"], 0)
        halt_is_over = halts["halted"] == 0
        return np.where(
            (pieces["state"] == ASLEEP) & halt_is_over & (pieces["until"] != UNKNOWN), reason, UNKNOWN
        )

    def _keep(self, index: int, pieces: pd.DataFrame) -> None:
        pieces = pieces[pieces["state"] != UNKNOWN]
        threads, node = self.threads(index), self.nodes[index]
        waiter, thread, holder, site = (
            pieces[name].to_numpy() for name in ("waiter", "thread", "holder", "site")
        )
        vcpus = {
            each for (guest, _), each in self.vcpu_threads.items() if self.nodes[guest].host == node.name
        }
        vms = {vm.get("pid"): vm.get("name") for vm in node.vms}
        traced = set(threads.process(np.array([*vcpus], np.int64)).tolist())
        vcpus |= {vcpu["tid"] for vm in node.vms for vcpu in vm.get("vcpus", []) if vcpu.get("tid")}
        polling = (pieces["state"] == RUNNING).to_numpy() & (
            threads.halts.at(thread, pieces["start"].to_numpy())["halted"] == 1
        )

        def name(thread: int, process: int) -> str:
            return task_name(node, thread) + (f" of {vms[process]}" if vms.get(process) else "")

        def kind(thread: int, point: str) -> str:
            task = task_name(node, thread)
            if task.startswith(SOFTIRQ_THREADS):
                return "softirq"
            if thread in vcpus or has(point, Trait.BY_VCPU):
                return "vcpu"
            if task.startswith("vhost-") or has(point, Trait.BY_BACKEND):
                return "backend"
            return "reader" if has(point, Trait.BY_READER) else "other"

        def describe(
            waiter: int,
            thread: int,
            holder: int,
            site: int,
            process: int,
            holders: int,
            idle: int,
            stuck: int,
            polls: bool,
        ) -> Described:
            waits_as = kind(waiter, self.source.sites.name[site] if site >> 8 == index else "")
            details = [f"idle state {idle}"] if idle != UNKNOWN else ["halt polling"] if polls else []
            if stuck != UNKNOWN:
                details.append(
                    f"not halted, and last left for user space with KVM_EXIT_{KVM_EXITS.get(stuck, stuck)}"
                    if stuck
                    else "asleep in the host's kernel, not halted"
                )
            if thread != waiter:
                details.append(f"{task_name(node, waiter)} slept until {task_name(node, thread)} could run")
                waits_as = waits_as if kind(thread, "") == "other" else kind(thread, "")
            own = holder > 0 and (
                holders == process
                or kind(holder, "") == "softirq"
                or (waits_as == "softirq" and holders in traced)
            )
            culprit = name(holder, holders) if holder > 0 else ""
            return node.name, name(thread, process), waits_as, culprit, own, "; ".join(details)

        facts = [waiter, thread, holder, site, threads.process(thread), threads.process(holder)]
        facts += [pieces["idle"].to_numpy(), self._stuck(index, pieces), polling]
        self._describe(pieces, facts, describe)

    def _under_xen(self, host: int, asked: pd.DataFrame) -> pd.DataFrame:
        vcpus = self.vcpus(host)
        pieces = vcpus.explain(asked)
        held = pieces[pieces["state"] == RUNNABLE]
        name = partial(self.xen.domain_name, self.nodes[host].name)

        def describe(waiter: int, holder: int, own_event: int, holders_event: int) -> Described:
            domain, details = holder >> 16, []
            if own_event != UNKNOWN:
                details.append(
                    f"the credit scheduler's last record of this vCPU: {xentrace.CREDIT_EVENTS[own_event]}"
                )
            if holders_event == BOOST:
                details.append(f"domain {domain} was boosted")
            culprit = "" if holder == UNKNOWN or domain == xentrace.IDLE_DOMAIN else name(domain)
            # Dom0 and the guests that it serves take turns with the same packets.
            own = domain in (0, waiter >> 16) or (
                not waiter >> 16 and (self.nodes[host].name, domain) in self.xen.guests
            )
            thread = f"vCPU {waiter & 0xFFFF} of {name(waiter >> 16)}"
            return (
                self.nodes[host].name,
                thread,
                "vcpu",
                culprit,
                own,
                "; ".join(details),
            )

        facts = [held[column].to_numpy() for column in ("waiter", "holder")]
        facts += [vcpus.credit_events(held, column) for column in ("waiter", "holder")]
        self._describe(held, facts, describe)
        return pieces.loc[pieces["state"] != RUNNABLE, ASKED]

    def explain(self, groups: Sequence[Group]) -> pd.DataFrame:
        """Cut each long segment into pieces. Time that no record explains has no row."""
        segments: dict[Segment, int] = {}
        asked = _long_segments(groups, segments)
        return self.explain_spans(asked, list(segments))

    def explain_spans(self, asked: pd.DataFrame, segments: Sequence[Segment]) -> pd.DataFrame:
        """The same for rows of ASKED, each of which ends at a stamp and names one of the segments."""
        self.found, self.words = (
            [pd.DataFrame({name: np.empty(0, np.int64) for name in [*FOUND, "words"]})],
            [],
        )
        for index in np.unique(asked["site"].to_numpy() >> 8).tolist():
            self._on_node(index, asked[asked["site"].to_numpy() >> 8 == index])
        pieces = pd.concat(self.found).sort_values(["journey", "start"])
        codes = pieces["words"].to_numpy()
        words = pd.DataFrame(self.words, columns=TEXTS)
        segment = pieces["segment"].to_numpy()
        columns = {
            "journey": pieces["journey"].to_numpy(),
            "segment": labels(segment, [each.name for each in segments]),
            "layer": labels(segment, [each.layer for each in segments]),
            "start_ns": pieces["start"].to_numpy(),
            "duration_ns": (pieces["end"] - pieces["start"]).to_numpy(),
            "state": labels(pieces["state"].to_numpy(), STATES),
            "cpu": pieces["cpu"].to_numpy(),
            "own": words.pop("own").to_numpy(bool)[codes],
        }
        return pd.DataFrame(columns | {name: labels(codes, words[name].tolist()) for name in map(str, words)})
