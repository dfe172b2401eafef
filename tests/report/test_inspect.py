# SPDX-License-Identifier: MIT
"""Other tools' files. samples/ has what the lab's tools printed. OWN has forms that they do not print."""

import lzma
import re
import struct
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

SAMPLES = Path(__file__).with_name("samples")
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
    (
        # Old versions say avg-lat, and log only the two times.
        SOCKPERF.replace("avg-latency=", "avg-lat=  ").partition("packet,")[0]
        + "txTime, rxTime\n2.000001000, 2.000005000\n2.100001000, 2.100009000\n",
        {"latency_us.mean": 23.012, "full_log.rows": 2, "full_log.latency_us.max": 4},
    ),
    (
        RR + "THROUGHPUT=3000\nTHROUGHPUT_UNITS=Trans/s\nHistogram of request/response times\n"
        f"UNIT_USEC     {':    0' * 10}\nTEN_USEC      {':    0' * 10}\n"
        f"HUNDRED_USEC  :    0:    0: 2990{':    0' * 7}\nUNIT_MSEC     :    0:   10{':    0' * 8}\n"
        ">100_SECS: 0\nHIST_TOTAL:      3000\n",
        {
            "observations": 3000,
            "histogram.0.from_us": 200,
            "histogram.0.count": 2990,
            "histogram.1.from_us": 1000,
        },
    ),
    (
        "OMNI TEST from 0.0.0.0 (0.0.0.0) port 0 AF_INET to b () port 0 AF_INET\n"
        "Throughput,Throughput Units\n512.25,Trans/s\n",
        {"transactions_per_s": 512.25},
    ),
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
LAB = {
    "sockperf-ping-pong.txt": {
        "latency_us.mean": 607.866,
        "latency_us.p50": 559.587,
        "latency_us.p99": 1523.286,
        "latency_us.max": 3226.745,
        "round_trip": False,
        "observations": 734,
    },
    "sockperf-full-log.csv": {
        "latency_us.mean": 1494.682,
        "round_trip": False,
        "full_log.rows": 17,
        "full_log.latency_us.p50": 1459.572,
        "full_log.latency_us.max": 1874.433,
    },
    "sockperf-full-log-rtt.csv": {
        "latency_us.mean": 2966.704,
        "round_trip": True,
        "full_log.rows": 17,
        "full_log.latency_us.p50": 2902.393,
        "full_log.latency_us.max": 3590,
    },
    "sockperf-under-load-drops.txt": {
        "latency_us.mean": 1471.529,
        "dropped": 5,
        "sent": 164,
        "received": 156,
    },
    "sockperf-throughput.txt": {"latency_us.mean": None, "messages_per_s": 7526, "throughput": 57.419},
    "netperf-stream.txt": {"throughput": 270.31, "elapsed_s": 2.08, "transactions_per_s": None},
    "netperf-stream-interim.txt": {
        "throughput": 41.11,
        "throughput_unit": "MBytes/s",
        "interim.5.value": 49.62,
        "interim.0.end_s": 1798576427.981,
    },
    "netperf-udp-stream-twice.txt": {
        "throughput": 94.53,
        "receive_throughput": 90.42,
        "throughput_sum": 192.4,
        "receive_throughput_sum": 185.51,
        "runs.1.throughput": 97.87,
    },
    "netperf-udp-rr-cpu.txt": {"transactions_per_s": 1291.68, "remote_service_demand": 239.829},
    "netperf-tcp-rr-verbose.txt": {"transactions_per_s": 1226.712, "latency_us.mean": 815.187},
    "netperf-tcp-rr-burst.txt": {
        "throughput": 63.58,
        "transactions_per_s": 968.642,
        "latency_us.mean": 4129.491,
    },
    "netperf-csv.txt": {"transactions_per_s": 1126.82, "latency_us.p50": 864, "latency_us.p99": 1633},
    "netperf-keys.txt": {"transactions_per_s": 1036.6, "latency_us.mean": 957.78, "latency_us.p99": 2500},
    "netperf-columns.txt": {"transactions_per_s": 1347.51, "latency_us.p50": 694, "latency_us.max": 4281},
    "ping.txt": {"latency_us.mean": 2285, "sent": 5, "replies.latency_us.max": 3510},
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


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("case", [*range(len(OWN)), *LAB])
def test_values_are_as_the_tool_printed_them(cli, tmp_path, case, saved):
    data, expected = (
        ((SAMPLES / case).read_bytes(), LAB[case]) if case in LAB else (OWN[case][0].encode(), OWN[case][1])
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


@pytest.mark.parametrize("separator", [";", "\t", '","'])
def test_a_log_that_a_spreadsheet_has_saved_is_not_dropped_silently(cli, tmp_path, separator):
    summary, rows = SOCKPERF.split("packet,")
    quote = separator[0] * (len(separator) > 1)
    rows = "".join(f"{quote}{row.replace(', ', separator)}{quote}\n" for row in f"packet,{rows}".splitlines())
    (tmp_path / "out").write_text(summary + rows)
    assert "No row of the log" in cli("inspect", tmp_path / "out").out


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


def test_records_without_a_tsc_are_counted(cli, tmp_path):
    """The lab's sample has none of them."""
    untimed = struct.pack("<III", 0x20081001, 1, 2)
    body = window(0, (100, 2, 1))[12:] + untimed * 2 + window(0, (130, 1, 0))[12:]
    (tmp_path / "trace").write_bytes(struct.pack("<III", 0x2001F003, 0, len(body)) + body)
    facts = cli("inspect", tmp_path / "trace", "--json").json
    expected = {"records": 4, "no_tsc": 2, "runstate": 2, "state_gaps": 0, "tsc_max": 130}
    assert pick(facts, expected) == expected
    assert facts["runnable_to_running_cycles"] == {"d3": {"n": 1, "min": 30, "max": 30, "sum": 30}}


def test_xentrace_on_two_cpus_reads_as_with_xenalyze(cli, tmp_path):
    (tmp_path / "trace").write_bytes(lzma.decompress((SAMPLES / "xentrace.xz").read_bytes()))
    dump = lzma.decompress((SAMPLES / "xenalyze.txt.xz").read_bytes()).decode()
    hz = 2457 / 1024 * 1e9  # xenalyze assumes 2.4 GHz, in fixed point
    states = ["running", "runnable", "blocked"]
    transitions, waits, since = Counter(), defaultdict(list), {}
    for time, domain, vcpu, old, new in re.findall(
        r"([\d.]+) [ x|.-]{2} \S+ runstate_change (d\d+)(v\d+) (\w+)->(\w+)", dump
    ):
        transitions[f"{states.index(old)}>{states.index(new)}"] += 1
        if new == "running" and (domain, vcpu) in since and domain != "d32767":
            waits[domain].append((float(time) - since[domain, vcpu]) * hz)
        since[domain, vcpu] = float(time)

    facts = cli("inspect", tmp_path / "trace", "--json").json
    assert (facts["cpus"], facts["state_gaps"], facts["transitions"]) == ([0, 1], 0, transitions)
    assert facts["credit_scheduler"]["boost"] == dump.count(" boosted") > 0
    assert facts["runnable_to_running_cycles"] == {
        # xenalyze prints whole nanoseconds.
        domain: pytest.approx(
            {"n": len(each), "min": min(each), "max": max(each), "sum": sum(each)}, rel=1e-4
        )
        for domain, each in waits.items()
    }


def test_a_missing_window_of_xentrace_is_counted(cli, tmp_path):
    data, starts = lzma.decompress((SAMPLES / "xentrace.xz").read_bytes()), [0]
    while starts[-1] < len(data):
        starts.append(starts[-1] + 12 + struct.unpack_from("<I", data, starts[-1] + 8)[0])
    (tmp_path / "trace").write_bytes(data[: starts[9]] + data[starts[10] :])
    facts = cli("inspect", tmp_path / "trace", "--json").json
    assert facts["windows"] == len(starts) - 2 and facts["state_gaps"] > 0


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
