# SPDX-License-Identifier: MIT
"""Other tools' files. The public samples are read where they lie beside the checkout."""

import struct
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

SAMPLES = Path(__file__).resolve().parents[3] / "shared" / "samples"
RULE = "-" * 30
SOCKPERF = f"""{RULE}
sockperf: [Total Run] RunTime=1.000 sec; Warm up time=400 msec; SentMessages=1001; ReceivedMessages=10
sockperf: \x1b[2;35m====> avg-latency=23.012 (std-dev=1.655)\x1b[0m
sockperf: \x1b[2;35mTotal 3 observations\x1b[0m; each percentile contains 0.03 observations
sockperf: ---> <MAX> observation =   25.432
sockperf: ---> percentile 99.900 =   25.431
sockperf: ---> percentile 99.000 =   25.430
sockperf: ---> percentile 50.000 =   22.837
{RULE}
packet, txTime(sec), rxTime(sec), latency(usec)
0, 2.502147478, 2.502191600, 22.061
1, 2.602130472, 2.602172620, 21.074
2, 2.702126100, 2.702173418, 23.659
{RULE}
"""
PING = """PING 10.0.0.2 (10.0.0.2) 56(84) bytes of data.
64 bytes from 10.0.0.2: icmp_seq=1 ttl=64 time=0.092 ms
64 bytes from 10.0.0.2: icmp_seq=1 ttl=64 time=9.99 ms (DUP!)
64 bytes from 10.0.0.2: icmp_seq=3 ttl=64 time=0.050 ms

13 packets transmitted, 2 received, +1 duplicates, 84% packet loss, time 410ms
rtt min/avg/max/mdev = 0.050/0.071/0.092/0.019 ms
"""
BANNER = "MIGRATED {} TEST from 0.0.0.0 (0.0.0.0) port 0 AF_INET to 10.0.0.2 () port 0 AF_INET : demo\n"
RR, STREAM = BANNER.format("TCP REQUEST/RESPONSE"), BANNER.format("TCP STREAM")
WARNING = "catcher: timer popped with times_up != 0\n"
OWN = [
    (SOCKPERF, {"latency_us.p99": 25.43, "round_trip": False, "full_log.latency_us.p50": 22.061}),
    (SOCKPERF[:-45], {"full_log.rows": 2, "observations": 3}),
    (PING, {"latency_us.mean": 71, "latency_us.p50": None, "sent": 13, "replies.latency_us.max": 92}),
    (
        "3 packets transmitted, 3 packets received, 0% packet loss\n"
        "round-trip min/avg/max = 1.5/2.25/3.0 ms\n",
        {"latency_us.mean": 2250, "observations": 3, "round_trip": True},
    ),
    (
        RR + WARNING + "MEAN_LATENCY=41.20\nP99_LATENCY=-1\nTHROUGHPUT=24100.5\nTHROUGHPUT_UNITS=Trans/s\n",
        {"latency_us.mean": 41.2, "latency_us.p99": None, "transactions_per_s": 24100.5, "round_trip": True},
    ),
    (
        RR + "Mean Latency Microseconds,Maximum Latency Microseconds\n" + WARNING + "41.20,900\n",
        {"latency_us.mean": 41.2, "latency_us.max": 900, "transactions_per_s": None},
    ),
    (
        RR + "Minimum      99th         Throughput \nLatency      Percentile              \n"
        "Microseconds Latency                 \n             Microseconds            \n"
        "12           80           24100.50   \n",
        {"latency_us.p99": 80, "latency_us.min": 12, "transactions_per_s": 24100.5},
    ),
    (
        STREAM + "Throughput,Throughput Units,Mean Latency Microseconds\n941.5,10^6bits/s,138.2\n",
        {"throughput": 941.5, "latency_us.mean": None, "round_trip": None, "transactions_per_s": None},
    ),
]
PUBLIC = {
    "sockperf-fulllog-2col-2016.csv": {
        "latency_us.mean": 1.403,
        "latency_us.p50": 1.335,
        "latency_us.p99": 2.179,
        "latency_us.max": 42.337,
        "round_trip": False,
        "observations": 3998,
        "full_log.rows": 3998,
        "full_log.latency_us.p99": 2.179,
    },
    "sockperf-fulllog-rtt-truncated.csv": {
        "latency_us.mean": 101.926,
        "latency_us.p50": 104.528,
        "latency_us.p99": 180.199,
        "round_trip": True,
        "observations": 14975,
        "full_log.rows": 3000,
        "full_log.latency_us.p50": 105.798,
        "full_log.latency_us.p99": 177.92,
        "full_log.latency_us.max": 195.509,
    },
    "sockperf-underload-udp-drops.txt": {
        "latency_us.mean": 110178.188,
        "latency_us.max": 120228.998,
        "dropped": 8,
        "sent": 501,
        "received": 490,
    },
    "sockperf-2018-one-observation.txt": {
        "latency_us.mean": 121.88,
        "latency_us.p99": 121.88,
        "observations": 1,
    },
    "sockperf-3.7-throughput-tcp.txt": {
        "latency_us.mean": None,
        "messages_per_s": 155961,
        "throughput": 38990.25,
    },
    "netperf-tcp-stream-kvm.txt": {"throughput": 20.77, "elapsed_s": 10.26, "transactions_per_s": None},
    "netperf-udp-rr-cpu.txt": {"transactions_per_s": 15262.48, "remote_service_demand": 21.116},
    "netperf-tcp-rr-histogram.txt": {
        "transactions_per_s": 3538.82,
        "observations": 35391,
        "histogram.0.from_us": 100,
        "histogram.0.count": 34480,
    },
    "netperf-tcp-rr-burst-mbits.txt": {
        "throughput": 1821.3,
        "transactions_per_s": 3473.252,
        "latency_us.mean": 2015.402,
    },
    "netperf-interim-stream-mbytes.txt": {
        "throughput": 17.81,
        "throughput_unit": "MBytes/s",
        "interim.6.value": 23.77,
        "interim.0.end_s": 1308789765.848,
    },
    "netperf-omni-csv-minimal.txt": {"transactions_per_s": 60999.07},
    "netperf-udp-stream-16-runs.txt": {
        "throughput": 63577.2,
        "receive_throughput": 61689.4,
        "throughput_sum": 1009020.3,
        "receive_throughput_sum": 979777.4,
        "runs.15.throughput": 63249.6,
    },
    "netperf-omni-csv-tcp-rr.txt": {
        "transactions_per_s": 3545.77,
        "latency_us.p50": 274,
        "latency_us.p99": 371,
        "latency_us.mean": None,
    },
}
SAVED = {
    "clean": lambda data: data,
    "crlf and bom": lambda data: b"\xef\xbb\xbf" + data.removeprefix(b"\xef\xbb\xbf").replace(b"\n", b"\r\n"),
    "web page": lambda data: data.replace(b" ", "\xa0".encode()),
    "prompt": lambda data: b"\x1b[1;32mr\xe9mi@a\x1b[0m:~$ ./bench -t 10 | tee out\n" + data,
}


def pick(facts, keys):
    def at(key):
        value = facts
        for part in key.split("."):
            value = value[int(part) if part.isdigit() else part]
        return value

    return {key: at(key) for key in keys}


def public(name):
    if not (SAMPLES / name).exists():
        pytest.skip("the public samples are absent")
    return SAMPLES / name


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("case", [*range(len(OWN)), *PUBLIC])
def test_values_are_as_the_tool_printed_them(cli, tmp_path, case, saved):
    data, expected = (
        (public(case).read_bytes(), PUBLIC[case]) if case in PUBLIC else (OWN[case][0].encode(), OWN[case][1])
    )
    (tmp_path / "out").write_bytes(SAVED[saved](data))
    assert pick(cli("inspect", tmp_path / "out", "--json").json, expected) == expected
    assert cli("inspect", tmp_path / "out").out.startswith("tool: ")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no result"),
        (RR + "24100.50\n", "without -v 0"),
        ("sockperf: ERROR: Can`t connect socket (errno=111)\n", "errno=111"),
        (SOCKPERF.replace("2.602172620", "2.6x"), "not all numbers"),
    ],
)
def test_a_file_without_a_result_is_refused(cli, tmp_path, text, cause):
    (tmp_path / "out").write_text(text)
    assert cli("inspect", tmp_path / "out").refused("out", cause)


def window(cpu, *changes):
    """Runstate changes of domain 3's vCPU 0, each as (tsc, old, new)."""
    body = b"".join(
        struct.pack("<IQI", 0x90021001 | old << 8 | new << 4, tsc, 3 << 16) for tsc, old, new in changes
    )
    return struct.pack("<III", 0x2001F003, cpu, len(body)) + body


def test_a_wait_that_a_missing_window_could_explain_is_not_trusted(cli, tmp_path):
    data = window(0, (100, 2, 1), (500, 0, 1)) + window(1, (130, 1, 0)) + window(0, (9000, 1, 0))
    (tmp_path / "trace").write_bytes(data)
    facts = cli("inspect", tmp_path / "trace", "--json").json
    assert facts["runnable_to_running_cycles"] == {"d3": {"n": 1, "min": 30, "max": 30, "sum": 30}}
    assert facts["untrusted_waits"] == 1
    (tmp_path / "trace").write_bytes(data[:-5])
    assert pick(cli("inspect", tmp_path / "trace", "--json").json, ["records", "truncated"]) == {
        "records": 3,
        "truncated": True,
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("xentrace-4-windows.bin", {"records": 5521, "no_tsc": 425, "runstate": 642, "state_gaps": 0}),
        ("xentrace-6-windows-gaps.bin", {"records": 9325, "tsc_max": 50476413313185, "state_gaps": 41}),
    ],
)
def test_real_xentrace_files(cli, name, expected):
    facts = cli("inspect", public(name), "--json").json
    assert pick(facts, expected) == expected
    assert facts["runnable_to_running_cycles"] == {
        "d0": {"n": 117, "min": 6117, "max": 20532, "sum": 880998},
        "d14": {"n": 11, "min": 7611, "max": 10860, "sum": 108291},
    }


@settings(max_examples=80, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from([window(0, (1, 2, 1), (5, 1, 0)) * 2, *(text.encode() for text, _ in OWN)]),
    st.floats(0, 1),
    st.integers(0, 40),
    st.binary(max_size=4) | st.sampled_from([b"\n", b",", b"-1", b"9" * 30]),
)
def test_damage_gives_a_result_or_one_line(cli, tmp_path, data, where, length, filler):
    at = int(where * len(data))
    (tmp_path / "out").write_bytes(data[:at] + filler + data[at + length :])
    outcome = cli("inspect", tmp_path / "out", "--json")
    assert outcome.refused("out") or outcome.json["tool"]


def test_a_capture_cut_short(cli, steady, tmp_path):
    whole = cli("inspect", steady / "captures/guest-a.tcap", "--json").json
    assert (whole["node"], whole["finished"], len(whole["flows"])) == ("guest-a", True, 2)
    (tmp_path / "cut").write_bytes((steady / "captures/guest-a.tcap").read_bytes()[:-40])
    cut = cli("inspect", tmp_path / "cut", "--json").json
    assert (cut["finished"], cut["records"]) == (False, whole["records"])
    assert cli("inspect", steady).refused("is a folder")
    assert cli("inspect", tmp_path / "absent").refused("absent", "No such file")
