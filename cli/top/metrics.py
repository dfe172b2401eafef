# SPDX-License-Identifier: MIT
"""Histograms of the live segments, served to Prometheus."""

import math
from collections.abc import Iterator
from wsgiref.simple_server import WSGIServer

import numpy as np
from numpy.typing import NDArray
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from timecapsule.cli.top.live import Durations
from timecapsule.errors import UserError

BOUNDS_NS = np.array([step * 10**power for power in range(2, 10) for step in (1, 2, 5)])


class Histograms(Collector):
    def __init__(self, node: str) -> None:
        self.node = node
        self.lost_records = 0
        self._totals: dict[tuple[str, str, str], tuple[NDArray[np.int64], int]] = {}

    def add(self, durations: Durations) -> None:
        totals = dict(self._totals)  # a scrape may be reading the old one
        for key, values in durations.items():
            counts, total = totals.get(key, (0, 0))
            more = np.bincount(np.searchsorted(BOUNDS_NS, values), minlength=len(BOUNDS_NS) + 1)
            totals[key] = counts + more, total + int(values.sum())
        self._totals = totals

    def collect(self) -> Iterator[Metric]:
        segments = HistogramMetricFamily(
            "timecapsule_segment_seconds",
            "Time between two neighbouring stamps of a journey.",
            labels=["node", "segment", "layer", "vm"],
        )
        bounds = [floatToGoString(bound) for bound in (*(BOUNDS_NS / 1e9), math.inf)]
        for key, (counts, total) in self._totals.items():
            buckets = list(zip(bounds, np.cumsum(counts).tolist(), strict=True))
            segments.add_metric([self.node, *key], buckets, total / 1e9)
        lost = CounterMetricFamily(
            "timecapsule_lost_records", "Records lost to a full ring.", labels=["node"]
        )
        lost.add_metric([self.node], self.lost_records)
        yield from (segments, lost)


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
