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
CLASSIC = (
    "Recv   Send    Send\nSocket Socket  Message  Elapsed\nSize   Size    Size     Time     Throughput\n"
    "bytes  bytes   bytes    secs.    10^6bits/sec\n\n"
)
CLASSIC_RR = (
    "Local /Remote\nSocket Size   Request  Resp.   Elapsed  Trans.\n"
    "Send   Recv   Size     Size    Time     Rate\nbytes  Bytes  bytes    bytes   secs.    per sec\n\n"
)
COLUMNS = "Minimum      Mean\nLatency      Latency\nMicroseconds Microseconds\n\n{:<12} {}\n"
INTERIM = (
    "NETPERF_INTERIM_RESULT[0]={}\nNETPERF_UNITS[0]=10^6bits/s\n"
    "NETPERF_INTERVAL[0]=0.2\nNETPERF_ENDING[0]=9.2\n"
)
OWN += [
    (CLASSIC + "131072  16384  16384    10.00     940.00\n", {"throughput": 940, "notes": []}),
    (
        STREAM + CLASSIC + "131072 16384 16384 10.00 940.00  4 streams\n131072 16384 16384 10.00 60.00\n",
        {"throughput_sum": 1000, "runs.1.throughput": 60},
    ),
    (
        RR + CLASSIC_RR + "16384 131072 1 1 10.00 1234.50   <-- slow\n16384  131072\n"
        "16384 131072 1 1 10.00 99.50\n16384  131072\n",
        {"transactions_per_s": 1234.5, "runs.1.transactions_per_s": 99.5},
    ),
    (
        COLUMNS.format(40, 50.0) + "\n" + COLUMNS.format(400, 500.0) + "4000         5000.00\n",
        {"latency_us.mean": 50, "runs.1.latency_us.mean": 500, "runs.2.latency_us.min": 4000},
    ),
    (
        RR + "Minimum      99th         Transaction\nLatency      Percentile   Rate\n"
        "Microseconds Latency      Tran/s\nMicroseconds\n40           80           20000.000\n",
        {"latency_us.min": 40, "latency_us.p99": 80, "transactions_per_s": 20000, "notes": []},
    ),
    (
        "Mean Latency Microseconds,Local Send Calls\n41.5,7\n42.5,8\n",
        {"runs.1.latency_us.mean": 42.5, "other_columns": {"Local Send Calls": "7"}},
    ),
    ("MEAN_LATENCY=1\nP99_LATENCY=2\nMEAN_LATENCY=3\nP99_LATENCY=4\n", {"runs.1.latency_us.p99": 4}),
    (
        STREAM + INTERIM.format(900) + INTERIM.format(100) + "THROUGHPUT=500\nTHROUGHPUT_UNITS=10^6bits/s\n",
        {"throughput": 500, "interim.0.value": 900, "interim.1.value": 100, "notes": []},
    ),
    (
        STREAM + " 900.00,10^6bits/s,0.200,1700000000.200\nThroughput,Throughput Units\n500.00,10^6bits/s\n",
        {"throughput": 500, "interim.0.value": 900, "notes": []},
    ),
]
# A reply, a duplicate's mark, the counts and the summary, in the shapes that iputils' translations have.
LANGUAGES = [
    (
        "icmp_seq=1 ttl=64 Zeit={} ms",
        "(DUP!)",
        "3 Pakete übertragen, 2 empfangen, 33.3% Verlust",
        "a/b/c/d",
        ".",
    ),
    (
        "pořadí=1 TTL=64 čas={} ms",
        "(DUPL!)",
        "3 odesláno, 2 přijato, +1 dupl., 33,3% ztráta",
        "a/ů/c/d.e",
        ".",
    ),
    (
        "icmp_seq=1 ttl=64 temps={} ms",
        "(BIS\u202f!)",
        "3\xa0transmis, 2 reçus, 33,3\xa0% perdus",
        "a/b/c/d",
        ",",
    ),
    (
        "icmp_seq=1 ttl=64 时间={} 毫秒",
        "(重复!)",
        "已发送 3 个包\uff0c 已接收 2 个包, 33.3% 包丢失",
        "a/b/c/d",
        ".",
    ),
    (
        "icmp_seq=1 ttl=64 zaman={} ms",
        "(ÇİFT!)",
        "3 paket iletildi, 2 geldi, %33.3 yitik",
        "en az/b/c/d",
        ".",
    ),
    (
        "icmp_seq =1 ttl =64 დრო={} მწმ",
        "(DUP!)",
        "გადაცემულია 3, მიღებულია 2, 33.3% დაიკარგა",
        "a/b/c/d",
        ".",
    ),
]
OWN += [
    (
        "PING a (192.0.2.7) 56(84) ...\n"
        + "".join(f"64 ... 192.0.2.7: {reply.format(f'0{point}{ms}')}{mark}\n" for ms, mark in replies)
        + f"\n--- a ---\n{counts}, 2003ms\nrtt {names} = {'0.4/0.5/0.6/0.1'.replace('.', point)} ms\n",
        {"sent": 3, "received": 2, "latency_us.mean": 500, "replies.rows": 2, "replies.latency_us.max": 600},
    )
    for reply, duplicate, counts, names, point in LANGUAGES
    for replies in [((400, ""), (900, f" {duplicate}"), (600, ""))]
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
    "quoted in a mail": lambda data: b"".join(b"> > " + line for line in data.splitlines(keepends=True)),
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


@pytest.mark.parametrize("name", [name for name in LAB if name.startswith("netperf")])
@pytest.mark.parametrize("lost", [r"(?m)^ +", r"(?<= ) +", r"(?m)^ *\n", r"MIGRATED.*\n"])
def test_pasting_loses_indents_spaces_empty_lines_and_banners(cli, tmp_path, name, lost):
    (tmp_path / "out").write_text(re.sub(lost, "", (SAMPLES / name).read_text()))
    facts = cli("inspect", tmp_path / "out", "--json").json
    assert pick(facts, LAB[name]) == LAB[name]
    assert "could not be read" not in str(facts["notes"])


@pytest.mark.parametrize("table", ["Socket Thruput\n1 2 3.50\n", "9000.12\n", "a,b\n1.5,2\n"])
def test_no_table_is_dropped_silently(cli, tmp_path, table):
    (tmp_path / "out").write_text((SAMPLES / "netperf-keys.txt").read_text() + table)
    (note,) = cli("inspect", tmp_path / "out", "--json").json["notes"]
    assert "1 line of numbers could not be read" in note and table.splitlines()[-1] in note


def test_a_ping_pong_that_a_loss_ended_is_told_from_one_that_ran_through(cli, tmp_path):
    whole = (SAMPLES / "sockperf-ping-pong.txt").read_text()
    for elapsed, notes in (("2.000", 0), ("9.000", 1)):
        total = f"[Total Run] RunTime={elapsed} sec; SentMessages=900; ReceivedMessages=899"
        (tmp_path / "out").write_text(re.sub(r"\[Total Run\].*", total, whole))
        assert len(cli("inspect", tmp_path / "out", "--json").json["notes"]) == notes


@pytest.mark.parametrize(("rate", "notes"), [(990, 0), (100, 1)])
def test_so_is_a_udp_rr(cli, tmp_path, rate, notes):
    text = f"{BANNER.format('UDP REQUEST/RESPONSE')}TRANSACTION_RATE={rate}\nMEAN_LATENCY=1000\n"
    (tmp_path / "out").write_text(text)
    assert len(cli("inspect", tmp_path / "out", "--json").json["notes"]) == notes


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


@pytest.mark.parametrize(("cut", "trusted"), [(0, 100), (5, 99)])
def test_an_idle_cpu_does_not_end_the_trusted_span(cli, tmp_path, cut, trusted):
    """Unless the file is cut short: then the last round may have been about to come to that CPU."""
    rounds = [window(0, (at, 2, 1), (at + 10, 1, 0), (at + 20, 0, 2)) for at in range(100, 10_001, 100)]
    data = b"".join([rounds[0], window(1, (50, 0, 2)), *rounds[1:]])
    (tmp_path / "trace").write_bytes(data[: len(data) - cut])
    facts = cli("inspect", tmp_path / "trace", "--json").json
    assert facts["runnable_to_running_cycles"]["d3"]["n"] == trusted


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
