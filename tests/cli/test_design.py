# SPDX-License-Identifier: MIT
"""From a file's [study] to its cells and the order of their runs."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from timecapsule.cli.experiment.design import load_design
from timecapsule.cli.experiment.file import parse_experiment
from timecapsule.errors import UserError

FILE = """
nodes = { a = "a", b = "b" }
workload = { duration = "30s" }
prepare = [{ node = "a", command = "echo ${delay}ms" }]
[study]
"""
VARY = 'vary = { "workload.size" = [64, 1400], delay = [0, 5, "a b"] }\n'


@pytest.fixture
def design(tmp_path):
    def load(text, *settings):
        (tmp_path / "x.toml").write_text(FILE + text)
        return load_design(tmp_path / "x.toml", settings)

    return load


def test_each_cell_is_an_experiment(design):
    found = design(VARY)
    assert [(cell.experiment.workload.size, cell.experiment.values["delay"]) for cell in found.cells] == [
        (size, delay) for size in (64, 1400) for delay in ("0", "5", "a b")
    ]
    assert found.cells[4].settings == {"workload.size": 1400, "delay": 5}
    assert found.describe().startswith(
        "18 runs: 6 cells, 3 times each. They measure for 9 min. Allow about 12"
    )
    assert design("[study.vary]\nworkload.size = [64, 1400]\ndelay = [0, 5, 'a b']") == found


def test_any_key_can_be_varied(design):
    vary = 'probes = [[], ["ip_rcv"]], "nodes.b.trace" = [false], "prepare.1.node" = ["b"]'
    vary += ', workload.protocol = ["tcp"]'
    last = design(f"vary = {{ {vary} }}").cells[-1].experiment
    assert (last.probes, last.nodes["b"].trace, last.prepare[0].node) == (["ip_rcv"], False, "b")
    assert last.workload.mode == "ping-pong"  # a default follows the varied key


def test_repeats_are_interleaved_by_the_seed_and_more_only_add_runs(design):
    runs = design(VARY + "repeats = 5").runs
    orders = [tuple(run.cell for run in runs if run.repeat == repeat) for repeat in range(1, 6)]
    assert [run.repeat for run in runs] == sorted(run.repeat for run in runs)
    assert all(sorted(order) == list(range(6)) for order in orders) and len(set(orders)) > 3
    assert design(VARY + "repeats = 2").runs == runs[:12] != design(VARY + "repeats = 2\nseed = 1").runs


def test_a_key_that_is_set_is_not_varied(design):
    found = design(VARY, "values.delay=7", "study.repeats=1")
    assert (list(found.vary), len(found.runs)) == (["workload.size"], 2)
    assert found.cells[0].experiment.values == {"delay": "7"}


@pytest.mark.timeout(30)
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("repeats = 1001", "that is 1,001 runs; make at most 1,000"),
        ("[study.vary]\n" + "".join(f"v{n} = [1, 2, 3]\n" for n in range(40)), "make at most 1,000"),
        ("repeats = 0", "study: repeats: should be greater than or equal to 1"),
        ("repeets = 2", "did you mean 'repeats'?"),
        ('vary = { "workload.size" = 64 }', "'workload.size': should be a list of values"),
        ('vary = { "workload.size" = [] }', "should be a list of values"),
        ('vary = { "workload.size" = [64, 64] }', "has a value twice"),
        ('vary = { "workload.size" = [64, -1] }', "with workload.size=-1: workload.size: should be greater"),
        ('vary = { "workload.sise" = [64] }', "did you mean 'size'?"),
        ("vary = { size = [64] }", "no command uses $size; did you mean 'workload.size'?"),
        ("vary = { del = [64] }", "no command uses $del"),
        ('vary = { delay = [1], "values.delay" = [2] }', "is there twice"),
        ("vary = { delay = [[1]] }", "values.delay: should be a valid string"),
        ("vary = { delay = [2026-01-01] }", "study: vary.delay"),
        ('vary = { "values.a-b" = [1] }', "values.a-b: cannot name a shell variable"),
        ('vary = { "a b" = [1] }', "not a key"),
        ('vary = { "study.repeats" = [1] }', "cannot be varied"),
        ('vary = { "prepare.2.node" = ["a"] }', "no table prepare.2"),
    ],
    ids=lambda text: text[:40],
)
def test_a_wrong_study_gets_one_line(design, text, message):
    with pytest.raises(UserError) as caught:
        design(text)
    assert message in str(caught.value) and "x.toml" in str(caught.value) and "\n" not in str(caught.value)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.text("a \n'\"$`\\;*é(){}#-", max_size=8))
def test_a_value_reaches_a_command_as_text(text):
    exports = parse_experiment({"nodes": {"a": "a"}, "values": {"v": text, "on": True}}).exports
    assert subprocess.check_output(["sh", "-c", exports + 'printf %s "$v$on"'], text=True) == text + "true"
