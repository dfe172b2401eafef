# SPDX-License-Identifier: MIT
"""Each export is read back by the tool that it is for."""

import re
import subprocess
from collections import Counter, defaultdict
from pathlib import Path

import duckdb
import pandas as pd
import pytest
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as protos

import timecapsule
from tests.support.scene import TCP, Scene, key
from timecapsule.analysis import export
from timecapsule.analysis.export.perfetto import SHIFT_NS

CONTRACT = ["journey", "node", "point", "layer", "time_ns", "error_ns", "carried"]


@pytest.mark.parametrize(("form", "read"), [("csv", pd.read_csv), ("parquet", pd.read_parquet)])
def test_a_row_for_each_stamp(cli, spiky, tmp_path, form, read):
    assert cli("export", spiky, "--format", form, "-o", tmp_path / "out").status == 0
    table, trace = read(tmp_path / "out"), timecapsule.load(spiky)
    assert list(table)[:7] == CONTRACT
    for name in ("journey", "node", "point", "time_ns", "carried"):
        assert table[name].tolist() == trace.stamps[name].tolist()
    assert (table["error_ns"] - trace.stamps["error_ns"]).between(0, 1).all()
    assert table["layer"].isna().sum() == 2000
    wire = table[table["layer"] == "wire"].groupby("journey")["duration_ns"].sum()
    assert wire.tolist() == trace.journeys["wire_ns"].tolist()


def test_the_documented_duckdb_query(cli, spiky, steady, tmp_path, monkeypatch):
    (query,) = re.findall(
        r"```sql\n(.*?)```", (Path(__file__).parents[2] / "docs/exports.md").read_text(), re.S
    )
    (tmp_path / "fleet").mkdir()
    monkeypatch.chdir(tmp_path)
    cli("export", spiky, "-o", "fleet/spiky.parquet")
    cli("export", steady, "-o", "fleet/steady.parquet")
    *where, p99_us = duckdb.sql(query).fetchall()[0]
    assert where == ["fleet/spiky.parquet", "host-b", "vcpu.run", "hypervisor"]
    assert 300 < p99_us < 310


def test_perfetto_slices_nest_and_follow_the_stamps(cli, spiky, tmp_path):
    assert cli("export", spiky, "--to", "60ms", "-o", tmp_path / "out.pftrace").status == 0
    packets = protos.Trace.FromString((tmp_path / "out.pftrace").read_bytes()).packet
    tracks = {p.track_descriptor.uuid: p.track_descriptor for p in packets if p.HasField("track_descriptor")}
    trace, events = timecapsule.load(spiky), defaultdict(list)
    assert {track.name for track in tracks.values() if not track.parent_uuid} == set(trace.nodes)
    for packet in packets:
        if packet.HasField("track_event"):
            events[packet.track_event.track_uuid].append(packet)
    kinds, along = Counter(), []
    for uuid, found in events.items():
        assert [p.timestamp for p in found] == sorted(p.timestamp for p in found)
        for begin, end in zip(found[::2], found[1::2], strict=True):
            event = begin.track_event
            assert (event.type, end.track_event.type) == (event.TYPE_SLICE_BEGIN, event.TYPE_SLICE_END)
            kinds[event.categories[0]] += 1
            if 101 in [*event.flow_ids, *event.terminating_flow_ids]:
                node = tracks[tracks[uuid].parent_uuid].name
                along.append((begin.timestamp - SHIFT_NS, end.timestamp - begin.timestamp, node))
    segments = trace.segments.query("journey == 100")[["start_ns", "duration_ns", "node"]]
    assert sorted(along) == list(segments.itertuples(index=False, name=None))
    assert kinds["wire"] == (trace.journeys["start_ns"] < 60e6).sum()
    assert kinds["task"] and kinds["wait"]


def test_tshark_reads_the_headers_and_the_breakdown(cli, tmp_path):
    scene = Scene(tmp_path)
    scene.pings(100)
    scene.packet(1000, scene.flow(src="fd00::1", dst="fd00::2"), key(1, 100))
    sent = {"qdisc.enqueue": 0, "driver.transmit": 2}
    scene.packet(2000, scene.flow(TCP), key(77, 500), legs=(sent,))
    assert cli("export", scene.write(), "-o", tmp_path / "out.pcapng").status == 0
    fields = [
        "frame.time_relative",
        "ip.src",
        "ipv6.dst",
        "icmp.type",
        "udp.length",
        "tcp.seq_raw",
        "tcp.len",
    ]
    command = [
        "tshark",
        "-n",
        "-r",
        tmp_path / "out.pcapng",
        "-Tfields",
        *(f"-e{f}" for f in [*fields, "frame.comment"]),
    ]
    rows = [line.split("\t") for line in subprocess.check_output(command, text=True).splitlines()]
    assert [row[1:7] for row in rows] == [
        ["10.0.0.11", "", "8", "", "", ""],
        ["10.0.0.12", "", "0", "", "", ""],
        ["", "fd00::2", "", "108", "", ""],
        ["10.0.0.11", "", "", "", "77", "500"],
    ]
    assert float(rows[2][0]) == pytest.approx(900e-6)
    assert "guest-b: socket.enqueue -> socket.read: 4000 ns" in rows[2][7]


def test_a_refused_export_loses_nothing(cli, spiky, tmp_path, monkeypatch):
    (tmp_path / "out.pftrace").write_text("kept")
    monkeypatch.setitem(export._WRITERS, "perfetto", ("perfetto", "write", 1000))
    assert cli("export", spiky, "-o", tmp_path / "out.pftrace").refused("at most 1,000")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]
    assert cli("export", spiky, "--format", "csv", "-o", spiky / "captures/host-a.tcap").refused(
        "is a capture"
    )
    assert cli("export", spiky, "-o", tmp_path / "out.txt").refused("--format")
    assert cli("export", spiky, "-o", tmp_path / "no/out.csv").refused("folder does not exist")
