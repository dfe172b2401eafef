# SPDX-License-Identifier: MIT
"""Reading experiment files, and the messages for wrong ones."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from timecapsule.cli.experiment.file import Experiment, NodeSpec, Workload, parse_experiment
from timecapsule.cli.experiment.loading import load_experiment
from timecapsule.errors import UserError

NODES = '[nodes]\nhost-a = "root@one"\nguest-a = { host = "host-a", domain = "wéb 1" }\n'


def load(tmp_path, content):
    path = tmp_path / "x.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_experiment(path)


def test_nodes_alone_are_enough(tmp_path):
    experiment = load(tmp_path, NODES)
    workload = experiment.workload
    assert (workload.tool, workload.mode, workload.protocol) == ("sockperf", "under-load", "udp")
    assert experiment.nodes["host-a"].ssh == "root@one"


def test_keys_can_be_set_beside_the_file(tmp_path, monkeypatch):
    load(tmp_path, NODES + "[[background]]\nrate = 5\n")
    monkeypatch.chdir("/")
    given = ["workload.size=1400", "workload.duration=2s", "filter=udp[8] = 1", "nodes.host-a.trace=false"]
    given += ["background.1.rate = 7", 'probes=["ip_rcv"]', "modules=built"]
    found = load_experiment(tmp_path / "x.toml", given)
    assert (found.workload.size, found.workload.duration, found.filter) == (1400, 2, "udp[8] = 1")
    assert (found.nodes["host-a"].ssh, found.nodes["host-a"].trace) == ("root@one", False)
    assert (found.background[0].rate, found.probes, str(found.modules)) == (7, ["ip_rcv"], "/built")


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("points", "write KEY=VALUE"),
        ("=1", "write KEY=VALUE"),
        ("", "write KEY=VALUE"),
        ("workload.sise=1", "did you mean 'size'"),
        ("nodes.guest-a.host.x=1", "no table nodes.guest-a.host"),
        ("sample=many", "sample: should be a valid integer"),
    ],
)
def test_a_wrong_setting(tmp_path, setting, cause):
    load(tmp_path, NODES)
    with pytest.raises(UserError, match=cause):
        load_experiment(tmp_path / "x.toml", [setting])


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    assert load(tmp_path, NODES.replace("\n", "\r\n").encode("utf-8-sig")) == load(tmp_path, NODES)


def test_paths_are_relative_to_the_file(tmp_path):
    assert load(tmp_path, 'modules = "built"\n' + NODES).modules == tmp_path / "built"


@pytest.mark.parametrize(("text", "seconds"), [('"500ms"', 0.5), ('"2 h"', 7200), ("3", 3), ('"1.5m"', 90)])
def test_durations(tmp_path, text, seconds):
    assert load(tmp_path, f"{NODES}[workload]\nduration = {text}").workload.duration == seconds


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("smaple = 4\n" + NODES, "unknown key 'smaple'; did you mean 'sample'?"),
        (NODES + "[workload]\ndurration = 1", "workload: unknown key 'durration'; did you mean 'duration'?"),
        (NODES + "[worklaod]", "did you mean 'workload'?"),
        (NODES + 'b = { shh = "b" }', "nodes.b: unknown key 'shh'; did you mean 'ssh'?"),
        (NODES + "[[background]]\n[[background]]\nstrat = 1", "background[2]: unknown key 'strat'"),
        (NODES + '[workload]\nfilter = "udp"', "'filter' belongs at the top of the file"),
        (NODES + 'filter = "udp"', "'filter' belongs at the top of the file"),
        (NODES + "sample = 3", "'sample' belongs at the top of the file"),
        (NODES + "[background]\nstart = 1", "write it [[background]]"),
        (NODES + "[[background]]\nstart = 2\nstop = 1", "'stop' must be later than 'start'"),
        (NODES + '[workload]\nclient = "gust-a"', "no node 'gust-a' in [nodes]; did you mean 'guest-a'?"),
        (NODES + '[workload]\ntool = "iperf"', "workload.tool: should be 'sockperf'"),
        (NODES + '[workload]\nmode = "TCP_RR"', "sockperf has no mode 'TCP_RR'; use ping-pong"),
        (NODES + '[workload]\ntool = "command"', "give both or neither"),
        (NODES + '[workload]\nduration = "soon"', "'soon' is not a duration"),
        (NODES + "[workload]\nduration = 10s", "line 5"),
        (NODES + "[workload]\nduration = nan", "workload.duration"),
        (NODES + "[workload]\nport = 70000", "workload.port: should be less than or equal to 65534"),
        (NODES + '[workload]\ncommand = "a\\u0000b"', "NUL"),
        (NODES + '"../b" = "b"', "cannot name a capture file"),
        (NODES + 'b = "-p 22 b"', "no SSH destination"),
        (NODES + 'b = { domain = "b" }', "give 'ssh', or both 'host' and 'domain'"),
        ("", "nodes: is missing"),
        (NODES.encode("utf-16"), "save it as UTF-8"),
        pytest.param(b"#" * (2 << 20), "larger than 1 MiB", id="huge"),
    ],
)
def test_a_wrong_file_gets_one_line(tmp_path, content, message):
    with pytest.raises(UserError) as caught:
        load(tmp_path, content)
    assert message in str(caught.value)
    assert str(caught.value).startswith(str(tmp_path / "x.toml")) and "\n" not in str(caught.value)


KEYS = st.sampled_from([*Experiment.model_fields, *Workload.model_fields, *NodeSpec.model_fields, "a"])
VALUES = st.recursive(
    st.integers() | st.floats() | st.booleans() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=80, derandomize=True, deadline=None)
@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_table_is_read_or_refused_in_one_line(data):
    try:
        assert parse_experiment({"nodes": {"a": "a"}, **data}).nodes
    except UserError as error:
        assert "\n" not in str(error)


def test_the_command_prints_that_line_and_no_traceback(tmp_path):
    (tmp_path / "x.toml").write_text("pionts = 1\n" + NODES)
    command = [sys.executable, "-m", "timecapsule.cli.main", "run", "x.toml", "-o", "run"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "timecapsule: x.toml: unknown key 'pionts'; did you mean 'points'?\n"
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["study", "values", "late"])
def test_a_node_may_have_the_name_of_a_key_that_came_later(tmp_path, name):
    assert load(tmp_path, f'{NODES}{name} = "root@two"').nodes[name].ssh == "root@two"
