# SPDX-License-Identifier: MIT
"""The figures of `top` and of `run --overhead`."""

import os
import urllib.request

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

import timecapsule
from timecapsule.analysis.formats.synthetic import write_run
from timecapsule.cli.run import overhead
from timecapsule.cli.top import metrics
from timecapsule.cli.top.live import LiveCapture


def test_a_stream_gives_each_segment_of_the_file_once(tmp_path):
    path = write_run(tmp_path, journeys=400, interval_ns=20_000_000) / "captures" / "host-a.tcap"
    reading, writing = os.pipe()
    with open(reading, "rb") as stream:
        capture, taken = LiveCapture(stream), []
        with open(writing, "wb") as pipe:
            for part in np.array_split(np.fromfile(path, np.uint8), 7):
                pipe.write(part.tobytes())
                pipe.flush()
                taken += capture.take().values()
        assert capture.ended.wait(30)
        taken += capture.take().values()
    assert capture.take() == {}
    assert sorted(np.concatenate(taken)) == sorted(timecapsule.load(path).segments["duration_ns"])


def test_histograms_are_served_on_loopback():
    totals = metrics.Histograms('a "node"')
    for values in ([1000, 1001], [10**11]):
        totals.add({("a → b", "host", "web"): np.array(values)})
    server = metrics.serve(totals, "0")
    host, port = server.server_address
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://{host}:{port}"
        ) as page:
            family = next(iter(text_string_to_metric_families(page.read().decode())))
    finally:
        server.shutdown()
        server.server_close()
    buckets = {float(s.labels["le"]): s.value for s in family.samples if s.name.endswith("bucket")}
    assert host == "127.0.0.1"
    assert [buckets[bound] for bound in (5e-7, 1e-6, 2e-6, 5, np.inf)] == [0, 1, 2, 2, 3]
    assert family.samples[-1].value == 100.000002001
    assert family.samples[-1].labels == {"node": 'a "node"', "segment": "a → b", "layer": "host", "vm": "web"}


def test_overhead_intervals_hold_a_known_cost_despite_drift():
    rng, held = np.random.default_rng(1), 0
    for _ in range(200):
        drift = iter(range(0, 10**6, 100))

        def period(traced, drift=drift):
            trips = 80_000 + next(drift) + rng.normal(0, 300) + rng.exponential(5000, 500) + 2000 * traced
            return trips.astype(np.int64)

        rows = overhead.measure(period, 6)["percentiles"]
        held += 0 < rows["p50"]["low_ns"] <= 2000 <= rows["p50"]["high_ns"]
        assert rows["p99.9"] is None
    assert 180 <= held < 200
