# SPDX-License-Identifier: MIT
"""Who kept a packet waiting.

A segment ends when some thread takes its stamp, so the segment is cut by what that thread was doing.
The layer underneath has the first word: while a vCPU waited for a real CPU, whatever ran on it stood
still. This can be wrong where the stamp was taken by a thread that had no part in most of the wait,
as when a timer releases a packet from a qdisc; the pieces then say only that the thread slept.
"""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np
import pandas as pd

from timecapsule.analysis.arrays import Array, columns_of
from timecapsule.analysis.formats import xentrace
from timecapsule.analysis.formats.points import Point, Trait, has
from timecapsule.analysis.formats.records import LOW_HALF, Name
from timecapsule.analysis.journeys.groups import Group, Source
from timecapsule.analysis.journeys.sites import Segment
from timecapsule.analysis.waits import devices, functions
from timecapsule.analysis.waits.events import task_name
from timecapsule.analysis.waits.pieces import Pieces, Words, no_waits
from timecapsule.analysis.waits.stacks import KEEPS_INTERRUPTS_OFF, KEEPS_SOFTIRQS_OFF, Activity, Stacks
from timecapsule.analysis.waits.steal import stolen_ns
from timecapsule.analysis.waits.threads import SOFTIRQ_THREADS, Threads
from timecapsule.analysis.waits.tracks import ASLEEP, RUNNABLE, RUNNING, THROTTLED, UNKNOWN
from timecapsule.analysis.waits.vcpus import Vcpus, XenTraces, guest_domains
from timecapsule.analysis.waits.vmm import EXITS, KVM_EXITS, Vmms, exit_name, with_exits

MIN_SEGMENT_NS = 20_000
ASKED = ["journey", "segment", "start", "end", "site", "stamp_cpu", "stamp_thread", "domain", "device"]
"""`domain` is that of a Xen guest which is meant in place of its dom0, and `device` the one whose poll
the segment waits for; or else -1."""
_OPEN = [*ASKED, "opens", "closes", "across"]
"""With the bounds of the whole segment, and whether it began on another node or in the NIC."""
STEAL, NIC, NEIGHBOUR, CPU = "steal", "nic", "neighbour", "cpu"
"""The kinds of wait that are no thread's."""
_STOLEN_PART = 0.25
"""Less than this of a segment may well have been stolen just before it or after it."""
_BREAK = 1 / 8
"""A CPU that was free for this part of a segment would have taken the packet, had it been there."""


def _polled_devices(group: Group, row: Array, column: Array) -> Array:
    """For these stamps: the device of the receive that they are or lead up to, or -1."""
    polled = np.full(len(group.points) + 1, UNKNOWN)
    for at, point in reversed(list(enumerate(group.points))):
        polled[at] = (
            at if has(point, Trait.POLLED) else polled[at + 1] if has(point, Trait.POLL_START) else -1
        )
    detail = group.source.batch.records["c"][group.at[row, polled[column]]]
    return np.where(polled[column] == UNKNOWN, UNKNOWN, detail & LOW_HALF)


def _long_segments(groups: Sequence[Group], segments: dict[Segment, int]) -> pd.DataFrame:
    parts = [np.empty((len(ASKED), 0), np.int64)]
    for group in groups:
        by_nic = group.source.sites.having(Trait.BY_NIC)[group.sites[1:]]
        row, column = np.divmod(np.flatnonzero((group.durations() >= MIN_SEGMENT_NS) & ~by_nic), len(by_nic))
        if len(row):
            codes = np.array([segments.setdefault(segment, len(segments)) for segment in group.segments])
            at, site = group.at[row, column + 1], np.array(group.sites)[column + 1]
            times = group.time_ns[row, column], group.time_ns[row, column + 1]
            stamps = (
                site,
                group.source.batch.cpu[at],
                group.source.batch.thread(at),
                np.full(len(at), UNKNOWN),
                _polled_devices(group, row, column + 1),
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
        # A closure over self would be a cycle, and keep the window's records until the next collection.
        self._stacks: dict[int, Stacks] = {}
        self._vmms: dict[int, Vmms] = {}
        self.pieces = Pieces()

    def stacks(self, index: int) -> Stacks:
        if index not in self._stacks:
            self._stacks[index] = Stacks(self.threads(index), self._is_seen_below(index))
        return self._stacks[index]

    def vmms(self, index: int) -> Vmms:
        if index not in self._vmms:
            self._vmms[index] = Vmms(self.stacks(index))
        return self._vmms[index]

    def _host_of(self, index: int) -> int | None:
        node, names = self.nodes[index], [each.name for each in self.nodes]
        return index if node.role == "host" else names.index(node.host) if node.host in names else None

    def _is_seen_below(self, index: int) -> bool:
        """Whether there is a record of whatever can take this node's CPUs away."""
        if (host := self._host_of(index)) is None:
            return False
        if self.nodes[index].header.get("hypervisor") == "xen":
            return self.nodes[host].name in self.xen.traces
        return host == index or bool(self.stacks(host))

    def _on_node(self, index: int, asked: pd.DataFrame) -> None:
        node, host, threads = self.nodes[index], self._host_of(index), self.threads(index)
        if threads.has(Point.NEIGHBOUR_SOUGHT):
            asked = self._keep_named(index, *devices.sought(threads, asked), NEIGHBOUR, devices.DISCOVERY)
        asked = self._keep_named(index, *devices.deferred(threads, asked), NIC, devices.INTERRUPT)
        under_xen = node.header.get("hypervisor") == "xen"
        if host is not None and self.nodes[host].name in self.xen.traces:
            domain = self.domains.at(np.full(len(asked), index), asked["end"].to_numpy())["domain"]
            domain[domain == UNKNOWN] = 0 if host == index else self.xen.domain_of(node)
            domain = np.where(asked["domain"] == UNKNOWN, domain, asked["domain"])
            waiter = np.where(domain == UNKNOWN, UNKNOWN, domain << 16 | asked["stamp_cpu"].to_numpy())
            asked = self._under_xen(host, asked.assign(waiter=waiter))
        elif host is not None and host != index and not under_xen and self.threads(host):
            asked = self._under_kvm(host, index, asked)
        elif host != index:
            asked = self._stolen(index, asked)
        if threads and len(asked):
            self._in_kernel(index, asked)

    def _waiters(self, index: int, asked: pd.DataFrame) -> Array:
        """A stamp in a softirq has no thread, even where ksoftirqd runs it."""
        threads, waiter = self.threads(index), asked["stamp_thread"].to_numpy()
        unnamed = (waiter == 0) & ~self.source.sites.having(Trait.IN_INTERRUPT)[asked["site"].to_numpy()]
        # Older captures keep their reports.
        if not unnamed.any() or not self.nodes[index].number(Point.THREAD_SLEPT):
            return waiter
        holder = threads.holders.at(asked["stamp_cpu"].to_numpy(), asked["closes"].to_numpy())["holder"]
        return np.where(unnamed & threads.is_softirq(holder), holder, waiter)

    def _in_kernel(self, index: int, asked: pd.DataFrame) -> None:
        threads, stacks = self.threads(index), self.stacks(index)
        asked = asked.assign(waiter=self._waiters(index, asked))
        if stacks:
            self._on_cpu(index, asked[asked["waiter"] == 0])
        if (asked := asked[asked["waiter"] > 0]).empty:
            return
        pieces = self.vmms(index).explain(stacks.explain(threads.explain(asked)))
        idle = (pieces["state"] == ASLEEP) & pieces["activity"].isin([Activity.NONE, Activity.WAITING])
        # Until ksoftirqd is woken, the softirq needs only its CPU.
        if stacks and (unserved := idle & (pieces["stamp_thread"] == 0)).any():
            self._on_cpu(index, pieces.loc[unserved, asked.columns])
            pieces, idle = pieces[~unserved], idle[~unserved]
        if stacks and len(self.vmms(index).vcpus) and idle.any():
            held, rest = self.vmms(index).paused(pieces[idle])
            pieces = pd.concat([pieces[~idle], rest, *(each for each in held if len(each))])
        self._keep(index, pieces)

    def _on_cpu(self, index: int, asked: pd.DataFrame) -> None:
        """An interrupt or a softirq needs only its CPU. Keep what denied it that, up to the stamp."""
        node, cpu = self.nodes[index], asked["stamp_cpu"].to_numpy()
        pieces = self.stacks(index).on_cpu(asked.assign(cpu=cpu), cpu, None)
        held = pieces["activity"].isin([*KEEPS_INTERRUPTS_OFF, Activity.STOPPED]) | (
            pieces["activity"].isin(KEEPS_SOFTIRQS_OFF)
            & ~self.source.sites.having(Trait.IN_INTERRUPT)[pieces["site"]]
        )
        free = ((pieces["end"] - pieces["start"]) * ~held)[::-1].groupby([pieces["journey"], pieces["opens"]])
        pieces = pieces[held & (free.cumsum()[::-1] <= (pieces["closes"] - pieces["opens"]) * _BREAK)]

        def describe(cpu: int, runner: int, stack: int, exit: int, interrupted: bool) -> Words:
            culprit = "" if interrupted or runner <= 0 else task_name(node, runner)
            text = self._stack(index, stack)
            return Words(node.name, f"CPU {cpu}", CPU, culprit, stack=text, exit=exit_name(exit))

        pieces = with_exits(pieces.assign(state=RUNNING))
        facts = [pieces[name].to_numpy() for name in ("cpu", "runner", "stack", "exit")]
        facts.append(pieces["activity"].isin([Activity.SOFTIRQ, Activity.INTERRUPT]).to_numpy())
        self.pieces.add(pieces, facts, describe)

    def _stack(self, index: int, stack: int) -> str:
        return functions.SEPARATOR.join(self.nodes[index].stack(stack))

    def _keep_named(
        self, index: int, pieces: pd.DataFrame, rest: pd.DataFrame, kind: str, what: str
    ) -> pd.DataFrame:
        if len(pieces):
            codes, culprits = pd.factorize(pieces["culprit"])
            self.pieces.add(
                pieces.assign(state=ASLEEP, cpu=pieces["stamp_cpu"]),
                [codes],
                lambda code: Words(self.nodes[index].name, what, kind, culprits[code]),
            )
        return rest

    def _stolen(self, guest: int, asked: pd.DataFrame) -> pd.DataFrame:
        """Where the hypervisor's scheduler was not recorded: keep the stolen time, and return the rest."""
        start, end, cpu = (asked[name].to_numpy() for name in ("start", "end", "stamp_cpu"))
        stolen, name = stolen_ns(self.source, guest, cpu, start, end), self.nodes[guest].name
        held = stolen >= np.maximum((end - start) * _STOLEN_PART, MIN_SEGMENT_NS)
        pieces = asked.assign(end=start + stolen, state=RUNNABLE, cpu=cpu)[held]
        self.pieces.add(pieces, [cpu[held]], lambda cpu: Words(name, f"vCPU {cpu} of {name}", STEAL))
        return asked.assign(start=start + stolen * held)

    def _under_kvm(self, host: int, guest: int, asked: pd.DataFrame) -> pd.DataFrame:
        """Keep the time in which the host held the vCPU up, and return the rest."""
        threads = {cpu: thread for (index, cpu), thread in self.vcpu_threads.items() if index == guest}
        waiter = asked["stamp_cpu"].map(threads).fillna(UNKNOWN).astype(np.int64)
        pieces = self.stacks(host).explain(self.threads(host).explain(asked.assign(waiter=waiter)))
        outside: Array | bool = False
        if self.stacks(host):
            pieces = self._with_work(guest, pieces)
            pieces = self.vmms(host).explain(pieces, pieces["wanted"].to_numpy())
            outside = self.vmms(host).outside(pieces) & pieces["wanted"].to_numpy()
        entering = self.source.sites.having(Trait.WAKES_GUEST)[pieces["site"]]
        stuck = self._stuck(host, pieces) != UNKNOWN
        held = pieces["state"].isin([RUNNABLE, THROTTLED]) | stuck | entering & (pieces["state"] == ASLEEP)
        self._keep(host, pieces[held | outside])
        return pieces[~(held | outside)].reindex(columns=[*_OPEN, *EXITS], fill_value=UNKNOWN)

    def _with_work(self, guest: int, pieces: pd.DataFrame) -> pd.DataFrame:
        """Add whether the vCPU was `wanted`: not while the thread that had to act slept for its own ends."""
        inside = self.threads(guest).states.cut(
            pieces[["start", "end"]].assign(piece=np.arange(len(pieces))), pieces["stamp_thread"].to_numpy()
        )
        pieces = pieces.take(inside["piece"].to_numpy()).assign(
            **{x: inside[x].to_numpy() for x in ("start", "end")}
        )
        stacks, thread = self.stacks(guest), pieces["stamp_thread"].to_numpy()
        stack = stacks.of_sleeps(thread, inside["until"].to_numpy(), inside["waker"].to_numpy())[1]
        wanted = (inside["state"] != ASLEEP).to_numpy() | stacks.test(stack, functions.pages_in_for_a_guest)
        return pieces.assign(wanted=wanted).reset_index(drop=True)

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
        pieces = pieces[pieces["state"] != UNKNOWN].reset_index(drop=True)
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
            quota: int,
            stack: int,
            waker: int,
            waker_stack: int,
            exit: int,
        ) -> Words:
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
            if quota != UNKNOWN:
                culprit = node.text(Name.CGROUP, quota) or ""
            return Words(
                *(node.name, name(thread, process), waits_as, culprit, own, "; ".join(details)),
                stack=self._stack(index, stack),
                waker=task_name(node, waker) if waker > 0 and stack else "",
                waker_stack=self._stack(index, waker_stack),
                exit=exit_name(exit),
            )

        facts = [waiter, thread, holder, site, threads.process(thread), threads.process(holder)]
        facts += [pieces["idle"].to_numpy(), self._stuck(index, pieces), polling]
        pieces = with_exits(pieces)
        facts += [pieces[name].to_numpy() for name in ("quota", "stack", "waker", "waker_stack", "exit")]
        self.pieces.add(pieces, facts, describe)

    def _under_xen(self, host: int, asked: pd.DataFrame) -> pd.DataFrame:
        vcpus = self.vcpus(host)
        pieces = vcpus.explain(asked)
        offline = pieces["offline"] == 1
        kept = (pieces["state"] == RUNNABLE) | offline
        held = pieces.assign(activity=np.where(offline, Activity.VMM, Activity.NONE))[kept]
        name = partial(self.xen.domain_name, self.nodes[host].name)

        def describe(waiter: int, holder: int, own_event: int, holders_event: int) -> Words:
            domain, details = holder >> 16, []
            if own_event != UNKNOWN:
                details.append(
                    f"the credit scheduler's last record of this vCPU: {xentrace.CREDIT_EVENTS[own_event]}"
                )
            if holders_event in xentrace.FAVOURS:
                details.append(f"domain {domain} {xentrace.FAVOURS[holders_event]}")
            culprit = "" if holder == UNKNOWN or domain == xentrace.IDLE_DOMAIN else name(domain)
            # Dom0 and the guests that it serves take turns with the same packets.
            own = domain in (0, waiter >> 16) or (
                not waiter >> 16 and (self.nodes[host].name, domain) in self.xen.guests
            )
            thread = f"vCPU {waiter & 0xFFFF} of {name(waiter >> 16)}"
            return Words(self.nodes[host].name, thread, "vcpu", culprit, own, "; ".join(details))

        facts = [held[column].to_numpy() for column in ("waiter", "holder")]
        facts += [vcpus.credit_events(held, column) for column in ("waiter", "holder")]
        self.pieces.add(held, facts, describe)
        return pieces.loc[~kept, _OPEN]

    def explain(self, groups: Sequence[Group]) -> pd.DataFrame:
        """Cut each long segment into pieces. Time that no record explains has no row."""
        segments: dict[Segment, int] = {}
        asked = _long_segments(groups, segments)
        return self.explain_spans(asked, list(segments))

    def explain_spans(self, asked: pd.DataFrame, segments: Sequence[Segment]) -> pd.DataFrame:
        """The same for rows of ASKED, each of which ends at a stamp and names one of the segments."""
        if asked.empty:
            return no_waits()
        self.pieces = Pieces()
        across = np.array([x.start_node != x.end_node or has(x.start, Trait.BY_NIC) for x in segments], bool)
        columns = columns_of(asked)
        columns |= {"opens": columns["start"], "closes": columns["end"], "across": across[columns["segment"]]}
        nodes = columns["site"] >> 8
        for index in np.unique(nodes).tolist():
            rows = np.flatnonzero(nodes == index)
            self._on_node(index, pd.DataFrame({name: x[rows] for name, x in columns.items()}, copy=False))
        return self.pieces.frame(segments)
