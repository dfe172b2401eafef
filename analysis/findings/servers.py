# SPDX-License-Identifier: MIT
"""Findings from the time between a request's two journeys.

That time is the server's only where nothing underneath held it up. It is judged like a segment: against
the fast requests of the same size.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from timecapsule.analysis.findings import patterns
from timecapsule.analysis.findings.blame import LEAST_EXCESS_NS, LEAST_STEADY_NS, fast_share_of, fast_stacks
from timecapsule.analysis.findings.causes import KERNEL_BUSY, UNEXPLAINED
from timecapsule.analysis.findings.delays import NOISE, add_patterns, is_busy, who_ran
from timecapsule.analysis.findings.evidence import add_stacks, heaviest
from timecapsule.analysis.findings.finding import EXAMPLES, Cluster, Finding
from timecapsule.analysis.findings.holdups import explain_rest, seen_in, wait_causes
from timecapsule.analysis.findings.strength import LARGE_SHARE, Strength
from timecapsule.analysis.formats.points import Point
from timecapsule.analysis.journeys.sites import UNTRACED, Segment
from timecapsule.analysis.requests.table import STATE_OF
from timecapsule.analysis.summary.connections import Connections
from timecapsule.analysis.summary.distribution import weighted_quantile
from timecapsule.analysis.summary.requests import RequestSummary
from timecapsule.analysis.units import format_ns

SLOW_SERVER = "slow-server"


def judged(requests: RequestSummary, traced: set[str]) -> pd.DataFrame:
    """The sample, with each request's `usual` time, its `excess`, and the `servers` part of that."""
    assert requests.direction
    sample = requests.direction.sample
    usual, base, steady = np.zeros(len(sample)), np.zeros(len(sample)), np.zeros(len(sample), bool)
    total, server, weight = (sample[name].to_numpy() for name in ("total_ns", "server_part", "weight"))
    seen = np.array([segment.layer != UNTRACED and segment.node in traced for segment in requests.segments])
    answered, size = sample["answered"].to_numpy(), sample["size"].to_numpy()
    for each in np.unique(size):
        # What was never answered says nothing of the usual, nor do a few requests of a size of their own.
        candidates = (answered & (size == each), answered & (size <= each), answered, size == each)
        peers = next((rows for rows in candidates if rows.sum() >= 4), candidates[-1])
        bound = weighted_quantile(total[peers], weight[peers], fast_share_of(total[peers], weight[peers]))
        fast, own = peers & (total <= bound), size == each
        base[own], rest = np.median(server[fast]), np.median((total - server)[fast])
        # A VM that was not traced has its whole stack in that time, so it is usual for it to be the longest.
        steady[own] = (base[own] >= max(2 * rest, LEAST_STEADY_NS)) & seen[sample["segment"][own]]
        usual[own] = np.where(steady[own], rest, bound)
    excess = (total - usual) * (total > usual + np.maximum(usual, LEAST_EXCESS_NS))
    # The writer of a stream mostly waits for room in its socket.
    servers = np.clip(server - base * ~steady, 0, excess) * ~sample["stream"].to_numpy()
    return sample.assign(usual=usual, excess=excess, servers=servers, steady=steady)


def slow_servers(
    requests: RequestSummary, sample: pd.DataFrame, connections: Connections, cluster: Cluster
) -> Iterator[Finding]:
    """`sample` is as `judged` gives it."""
    assert requests.direction
    slow, whole = sample[sample["servers"] >= sample["usual"]], sample["excess"] @ sample["weight"]
    if slow.empty or not whole:
        return
    waits = requests.direction.waits
    fast = fast_stacks(waits, sample["journey"][sample["total_ns"] <= sample["usual"]])
    waits = waits[waits["journey"].isin(slow["journey"])] if len(waits) else waits
    for (cause, node), part in _pieces(slow, waits, requests.segments).groupby(["cause", "node"]):
        ns = part.groupby("journey")["ns"].sum()
        hit = slow.assign(ns=slow["journey"].map(ns)).query("ns >= usual and ns >= servers / 3")
        if hit.empty:
            continue
        hit = hit[
            hit["ns"]
            >= NOISE * weighted_quantile(hit["ns"].to_numpy(), (hit["ns"] * hit["weight"]).to_numpy(), 0.5)
        ]
        excess = weighted_quantile(hit["ns"].to_numpy(), hit["weight"].to_numpy(), 0.5)
        spikes, share = patterns.onsets(hit), part["weighted"].sum() / whole
        strength = Strength(
            excess / max(hit["usual"].median(), 1), share, len(spikes), len(hit), hit["steady"].mean() > 0.5
        )
        # What stops a whole guest now and then shows in the journeys too, and is told of there.
        if share < LARGE_SHARE or not strength.worth_showing(str(cause)):
            continue
        segment = requests.segments[hit["segment"].mode()[0]]
        slowest = hit.nlargest(EXAMPLES, "ns")
        finding = Finding(
            cause=str(cause),
            segment=segment.name,
            layer=segment.layer,
            node=cluster.at_fault(str(cause), segment, str(node)),
            culprit=heaviest(part, "culprit"),
            excess_ns=round(excess),
            share=None,
            journeys=round(hit["weight"].sum()),
            examples=slowest["example"].tolist(),
            evidence=who_ran(part),
            throughout=bool(strength.throughout),
            requests=slowest["journey"].tolist(),
        )
        if (
            cause == SLOW_SERVER
            and segment.start == Point.TCP_HANDSHAKE
            and _unaccepted(connections, finding)
        ):
            finding.cause = "accept-queue"
        elif cause == SLOW_SERVER:
            _describe_server(finding, hit, waits, strength, traced=finding.node in cluster.network)
        elif cause == KERNEL_BUSY and not is_busy(part, strength):
            finding.cause, finding.culprit = UNEXPLAINED, None
        add_stacks(finding, part, fast * (not strength.throughout), cluster)
        if not strength.throughout:
            add_patterns(finding, spikes, spikes, hit["ns"].to_numpy(), requests.direction.interval_ns)
        yield finding


def _unaccepted(connections: Connections, finding: Finding) -> bool:
    """A server that speaks first has no request waiting in its socket to show that it was late to accept."""
    own = (listener.waits for (node, _), listener in connections.listeners.items() if node == finding.node)
    return any(waits.sum >= finding.time_ns / 2 and waits.max >= finding.excess_ns / 2 for waits in own)


def _pieces(slow: pd.DataFrame, waits: pd.DataFrame, segments: list[Segment]) -> pd.DataFrame:
    """The servers' excess by request and cause. What held a server up from below has the first claim."""
    own = slow.set_index("journey")
    rest = pd.DataFrame(
        {
            "cause": [UNTRACED if segments[at].layer == UNTRACED else SLOW_SERVER for at in own["segment"]],
            "node": [segments[at].node for at in own["segment"]],
            "ns": own["servers"],
            "settled": False,
            "backlog_ns": np.inf,
        }
    )
    found = []
    if len(waits):
        causes = wait_causes(waits)
        first = causes.notna() & (causes != UNEXPLAINED)
        below, waits = waits.assign(cause=causes)[first], waits[~first]
        claimed = below.groupby("journey")["duration_ns"].sum().reindex(own.index, fill_value=0)
        scale = np.minimum(own["servers"] / claimed.clip(lower=1), 1)
        rest["ns"] -= claimed * scale
        found.append(seen_in(below, below["duration_ns"] * below["journey"].map(pd.Series(scale))))
    left = explain_rest(rest.reset_index(), waits, ["journey"]).drop(columns=["settled", "backlog_ns"])
    pieces = pd.concat([left, *(each[left.columns] for each in found if len(each))], ignore_index=True)
    return pieces.assign(weighted=pieces["ns"] * own["weight"][pieces["journey"]].to_numpy())


def _describe_server(
    finding: Finding, hit: pd.DataFrame, waits: pd.DataFrame, strength: Strength, traced: bool
) -> None:
    finding.evidence.append(
        "The time is in the application, between reading a request and sending its reply."
        if traced
        else f"The time is inside {finding.node}, which was not traced: from the tap in to the tap out."
    )
    waits = waits[waits["journey"].isin(hit["journey"])] if len(waits) else waits
    states, whole = pd.Series(dtype=float), hit["server_part"].sum()
    if len(waits):
        states = waits.groupby(waits["state"].map(STATE_OF))["duration_ns"].sum()
        thread = waits.groupby("thread")["duration_ns"].sum().idxmax()
        means = [
            f"{state} for {format_ns(states.get(state, 0) / len(hit))}" for state in ("asleep", "running")
        ]
        waiting = format_ns(states.get("waiting", 0) / len(hit))
        finding.evidence.append(
            f"On average {thread} was {', '.join(means)}, and waiting for a CPU for {waiting}."
        )
        holders = (
            waits[(waits["state"] == "runnable") & (waits["culprit"] != "")]
            .groupby("culprit")["duration_ns"]
            .sum()
        )
        if len(holders) and holders.max() >= whole / 2:
            finding.culprit = str(holders.idxmax())
            finding.evidence.append(f"The CPU was held by {finding.culprit}.")
    if unanswered := round(hit["weight"][~hit["answered"]].sum()):
        finding.evidence.append(f"The client stopped waiting for {unanswered:,} of them.")
    if not strength.bears_out(SLOW_SERVER, finding.culprit or states.get("asleep", 0) >= whole / 2):
        finding.cause = UNEXPLAINED
