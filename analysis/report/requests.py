# SPDX-License-Identifier: MIT
"""The words, tables and JSON of requests, VMs and TCP's connections."""

from typing import Any

from timecapsule.analysis.journeys.vms import FROM_VM, TO_VM
from timecapsule.analysis.report.document import Block, Bullets, Section, Table
from timecapsule.analysis.requests.pairing import UNPAIRED
from timecapsule.analysis.requests.parts import PARTS, REQUEST_LAYERS
from timecapsule.analysis.summary.connections import Connections
from timecapsule.analysis.summary.direction import STACKS
from timecapsule.analysis.summary.distribution import Distribution
from timecapsule.analysis.summary.request import Request
from timecapsule.analysis.summary.requests import RequestSummary
from timecapsule.analysis.summary.summarize import Summary
from timecapsule.analysis.units import counted, format_ns, format_share

_MOST_ROWS = 20
_BAR_WIDTH = 20
_FIGURES = ["count", "p50", "p99", "max"]
_NO_FIGURES = {"count": 0} | dict.fromkeys(("min_ns", "mean_ns", "p50_ns", "p99_ns", "p999_ns", "max_ns"))


def _figures(times: Distribution | None) -> list[str]:
    if not times or not times.count:
        return ["0", "-", "-", "-"]
    return [f"{times.count:,}", *map(format_ns, times.quantiles([0.5, 0.99, 1]).tolist())]


def _json(times: Distribution | None) -> dict[str, Any]:
    return times.as_json() if times and times.count else dict(_NO_FIGURES)


def _layer_means(requests: RequestSummary) -> dict[str, dict[str, int]]:
    return {
        part: {
            layer: round(ns / requests.count) for layer, ns in zip(REQUEST_LAYERS, sums, strict=True) if ns
        }
        for part, sums in zip(PARTS, requests.layer_sums.tolist(), strict=True)
    }


def requests_json(requests: RequestSummary) -> dict[str, Any] | None:
    direction = requests.direction
    if not direction and not requests.unpaired["overlapping"]:
        return None
    facts = _json(direction.total if direction else None) | {
        key: requests.counts[key] for key in ("unanswered", "overlapped")
    }
    facts["unpaired"] = {reason: requests.unpaired[reason] for reason in UNPAIRED}
    facts["last_seen"] = [
        place._asdict() | {"reason": place.reason or None, "count": count}
        for place, count in requests.last_seen.most_common()
    ]
    if not direction:
        return facts | {"layers": {}, "parts": {}, "server": {}}
    means = _layer_means(requests)
    return facts | {
        "layers": {s: {k: round(ns) for k, ns in direction.layers(s).items()} for s in STACKS},
        "parts": {part: requests.parts[part].as_json() | {"layers": means[part]} for part in PARTS},
        "server": {f"{state}_ns": round(ns) for state, ns in requests.server_means.items()},
    }


def requests_section(requests: RequestSummary) -> list[Section]:
    if not requests.direction:
        return []
    parts, means = (
        Table(["part", *_FIGURES[1:], "mean", "its largest layers"], [], range(1, 5), (3,)),
        _layer_means(requests),
    )
    for part in (part for part in PARTS if means[part]):
        times, largest = requests.parts[part], sorted(means[part], key=lambda layer: -means[part][layer])[:2]
        shares = ", ".join(
            f"{layer} {format_share(means[part][layer] / max(times.mean, 1))}" for layer in largest
        )
        parts.rows.append([part, *_figures(times)[1:], format_ns(times.mean), shares])
    total = requests.direction.total
    parts.rows.append(["whole", *_figures(total)[1:], format_ns(total.mean), ""])
    blocks: list[Block] = [parts]
    if (states := requests.server_means)["unknown"] < sum(states.values()):
        words = {"waiting": "waiting for a CPU", "unknown": "not known"}
        said = ", ".join(
            f"{format_ns(ns)} {words.get(state, state)}" for state, ns in states.items() if ns >= 1
        )
        blocks.append(f"The server's mean time: {said}.")
    if requests.last_seen:
        rows = [
            [f"{x.node} {x.point}", x.reason, f"{n:,}"] for x, n in requests.last_seen.most_common(_MOST_ROWS)
        ]
        blocks.append(Table(["unanswered, last seen at", "reason", "count"], rows, range(2, 3)))
    return [Section("Requests by part", blocks)]


def request_section(request: Request) -> Section:
    table, since = Table(["part", "layer", "time", "", "journeys"], [], range(2, 3), (3,)), 0
    for part in (part for part in request.parts if part.duration_ns):
        left, right = (round(_BAR_WIDTH * ns / request.total_ns) for ns in (since, since + part.duration_ns))
        journeys = ", ".join(map(str, part.journeys))
        table.rows.append(
            [part.part, "", format_ns(part.duration_ns), " " * left + "█" * (right - left), journeys]
        )
        inner = request.server_states if part.part == "server" and request.server else part.layers
        table.rows += [["", name, format_ns(ns), "", ""] for name, ns in inner.items() if ns]
        since += part.duration_ns
    notes = request.notes + [
        f"TCP on {x['node']}: round-trip time {format_ns(x['rtt_ns'])}, congestion window {x['cwnd']:,}, "
        f"the other end's window {x['window']:,} bytes, {counted(x['retransmits'], 'retransmission')} "
        f"so far; limit: {x['limit']}."
        for x in request.tcp
    ]
    about = f"{request.flow}, {request.request_bytes:,} bytes there and {request.reply_bytes:,} back"
    return Section(request.title(), [about, table, *([Bullets(notes)] if notes else [])])


def vms_json(summary: Summary) -> list[dict[str, Any]]:
    return [
        {
            "name": vm,
            "host": host,
            "directions": [
                {"name": way} | _json(figures.on_host.get(way)) | {"dropped": figures.dropped[way]}
                for way in (TO_VM, FROM_VM)
            ],
            "requests": _json(inside) if (inside := summary.requests.inside.get(vm)) else None,
        }
        for (host, vm), figures in summary.vms.items()
    ]


def vms_section(summary: Summary, traced: set[str]) -> list[Section]:
    """Where every VM was traced itself, the segments say more."""
    busy = {key: one for key, one in summary.vms.items() if one.on_host or +one.dropped}
    order = sorted(busy, key=lambda key: -sum(times.count for times in busy[key].on_host.values()))
    table = Table(["VM", "time", *_FIGURES, "dropped"], [], range(2, 7), (5,))
    for host, vm in order[:_MOST_ROWS]:
        for way, words in ((TO_VM, "on {}, going in"), (FROM_VM, "on {}, coming out")):
            figures = busy[host, vm]
            table.rows.append(
                [vm, words.format(host), *_figures(figures.on_host.get(way)), f"{figures.dropped[way]:,}"]
            )
        if inside := summary.requests.inside.get(vm):
            table.rows.append([vm, "inside, for a request", *_figures(inside), ""])
    more = [f"The JSON report has {len(order) - _MOST_ROWS:,} more."] if len(order) > _MOST_ROWS else []
    return [Section("VMs", [table, *more], detail=all(vm in traced for _, vm in order))] if order else []


def tcp_json(connections: Connections) -> dict[str, Any] | None:
    if not connections:
        return None
    return {key: connections.counts[key] for key in ("syns", "syn_retransmits", "resets", "zero_windows")} | {
        "listeners": [
            {
                "node": node,
                "port": port,
                "backlog": one.backlog,
                "refused": one.refused,
                "waits": _json(one.waits),
            }
            for (node, port), one in connections.listeners.items()
        ],
        "flows": [
            {
                "flow": label,
                "rtt_ns": int(states["rtt_ns"].median()),
                "cwnd": int(states["cwnd"].median()),
                "window": int(states["window"].median()),
                "retransmits": int(states["retransmits"].max()),
                "limits": {
                    str(k): round(x, 3) for k, x in states["limit"].value_counts(normalize=True).items() if x
                },
            }
            for label, states in connections.states.items()
        ],
    }


def tcp_section(connections: Connections) -> list[Section]:
    if not (facts := tcp_json(connections)):
        return []
    blocks: list[Block] = [
        f"Connections begun: {facts['syns']:,}. SYNs and SYN-ACKs sent again: {facts['syn_retransmits']:,}. "
        f"Resets: {facts['resets']:,}. Zero windows: {facts['zero_windows']:,}."
    ]
    if connections.listeners:
        rows = [
            [f"{node} port {port}", *_figures(x.waits), f"{x.refused:,}"]
            for (node, port), x in connections.listeners.items()
        ]
        blocks.append(
            Table(["wait in the accept queue", *_FIGURES, "refused"], rows[:_MOST_ROWS], range(1, 6))
        )
    if facts["flows"]:
        table = Table(
            ["sender, at the median", "rtt", "cwnd", "window", "resent", "limited by"],
            [],
            range(1, 5),
            (3, 2),
        )
        for flow in facts["flows"]:
            limit, share = next(iter(flow["limits"].items()))
            numbers = (f"{flow[key]:,}" for key in ("cwnd", "window", "retransmits"))
            table.rows.append(
                [flow["flow"], format_ns(flow["rtt_ns"]), *numbers, f"{limit} ({format_share(share)})"]
            )
        blocks.append(table)
    return [Section("TCP", blocks)]
