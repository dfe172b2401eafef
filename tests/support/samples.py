# SPDX-License-Identifier: MIT
"""Records tests/report/samples/: what sockperf, netperf, ping and xentrace print in the lab.

python -m tests.support.samples

The values in tests/report/test_inspect.py are copied from these files, so new files need new values.
"""

import lzma

from tests.support.kept import TESTS
from tests.support.lab import background
from timecapsule.lab import LabConfig, using_lab

SAMPLES = TESTS / "report/samples"
_LOG = "--full-log /tmp/log >/dev/null; cat /tmp/log"
_COLUMNS = "THROUGHPUT,THROUGHPUT_UNITS,MIN_LATENCY,MEAN_LATENCY,P50_LATENCY,P99_LATENCY,MAX_LATENCY"
# Each runs on host-a, and $to is host-b.
COMMANDS = {
    "sockperf-ping-pong.txt": "sockperf ping-pong --no-rdtsc -i $to -t 2",
    "sockperf-full-log.csv": f"sockperf ping-pong --no-rdtsc -i $to -t 2 --mps 50 {_LOG}",
    "sockperf-full-log-rtt.csv": f"sockperf ping-pong --no-rdtsc -i $to -t 2 --mps 50 --full-rtt {_LOG}",
    "sockperf-under-load-drops.txt": "tc qdisc add dev eth0 root netem loss 5%; "
    "sockperf under-load --no-rdtsc -i $to -t 2 --mps 200 --reply-every 1; tc qdisc del dev eth0 root",
    "sockperf-throughput.txt": "sockperf throughput --no-rdtsc -i $to -t 1 -m 1000",
    "netperf-stream.txt": "netperf -H $to -l 2",
    "netperf-stream-interim.txt": "netperf -H $to -l 3 -f M -D 0.5",
    "netperf-udp-stream-twice.txt": "for _ in 1 2; do netperf -H $to -l 1 -t UDP_STREAM -- -m 1000; done",
    "netperf-udp-rr-cpu.txt": "netperf -H $to -l 2 -t UDP_RR -c -C",
    "netperf-tcp-rr-verbose.txt": "netperf -H $to -l 2 -t TCP_RR -v 2",
    "netperf-tcp-rr-burst.txt": "netperf -H $to -l 2 -t TCP_RR -v 2 -f m -- -r 4096 -b 3",
    **{
        f"netperf-{form}.txt": f"netperf -H $to -l 1 -t TCP_RR -- -{flag} {_COLUMNS}"
        for form, flag in (("csv", "o"), ("keys", "k"), ("columns", "O"))
    },
    "ping.txt": "ping -c 5 -i 0.2 $to",
}

if __name__ == "__main__":
    SAMPLES.mkdir(exist_ok=True)
    with (
        using_lab(LabConfig()) as lab,
        background(lab, "host-b", "netserver -D", ready="Starting"),
        background(lab, "host-b", "sockperf server --no-rdtsc", ready="to block on socket"),
    ):
        for name, command in COMMANDS.items():
            (SAMPLES / name).write_text(lab.run("host-a", f"to={lab.address('host-b')}; {command}"))
    with using_lab(LabConfig(hypervisor="xen", hosts=1, host_cpus=2)) as lab:
        pings = f"ping -c 20 -i 0.05 {lab.address('guest-a')}"
        lab.run("host-a", f"xentrace -D -e 0x2f000 -T 2 /tmp/trace & {pings}; wait")
        lab.run("host-a", "xenalyze --dump-all /tmp/trace >/tmp/dump")
        for source, name in (("/tmp/trace", "xentrace.xz"), ("/tmp/dump", "xenalyze.txt.xz")):
            path = lab.pull("host-a", source, SAMPLES / name)
            path.write_bytes(lzma.compress(path.read_bytes()))
