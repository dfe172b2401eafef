# SPDX-License-Identifier: MIT
"""Histograms of the live segments, served to Prometheus."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from wsgiref.simple_server import WSGIServer

import numpy as np
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from timecapsule.analysis.formats.histograms import BOUNDS_NS, Counts
from timecapsule.errors import UserError

Segments = Mapping[tuple[str, str, str], NDArray[np.int64] | Counts]
"""Each one's durations, or their histogram: by segment, layer and VM."""
_SERVED = [at for at, ns in enumerate(BOUNDS_NS) if str(ns).rstrip("0") in ("1", "2", "5")]


class Histograms(Collector):
    def __init__(self, node: str) -> None:
        self.node = node
        self.lost_records = 0
        self.slow_legs: int | None = None
        self._totals: dict[tuple[str, str, str], Counts] = {}

    def add(self, segments: Segments) -> None:
        totals = dict(self._totals)  # a scrape may be reading the old one
        for key, more in segments.items():
            totals[key] = totals.get(key, Counts()) + (more if isinstance(more, Counts) else Counts.of(more))
        self._totals = totals

    def collect(self) -> Iterator[Metric]:
        segments = HistogramMetricFamily(
            "timecapsule_segment_seconds",
            "Time between two neighbouring stamps of a journey.",
            labels=["node", "segment", "layer", "vm"],
        )
        for key, counts in self._totals.items():
            below = list(accumulate(counts.buckets))
            buckets = [(floatToGoString(BOUNDS_NS[at] / 1e9), below[at]) for at in _SERVED]
            segments.add_metric([self.node, *key], [*buckets, ("+Inf", below[-1])], counts.sum_ns / 1e9)
        lost = CounterMetricFamily(
            "timecapsule_lost_records", "Records lost to a full ring.", labels=["node"]
        )
        lost.add_metric([self.node], self.lost_records)
        yield from (segments, lost)
        if self.slow_legs is not None:
            slow = CounterMetricFamily(
                "timecapsule_slow_packets", "Packets that took longer than --always-on.", labels=["node"]
            )
            slow.add_metric([self.node], self.slow_legs)
            yield slow


def serve(histograms: Histograms, address: str) -> WSGIServer:
    """`address` is PORT, which is on loopback, or HOST:PORT."""
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise UserError(f"--prometheus: {address!r} has no port; write 9435 or 0.0.0.0:9435")
    registry = CollectorRegistry()
    registry.register(histograms)
    try:
        return start_http_server(int(port), host.strip("[]") or "127.0.0.1", registry)[0]
    except OSError as error:
        raise UserError(f"--prometheus: cannot listen on {address} ({error.strerror}); use another") from None
