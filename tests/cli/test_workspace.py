# SPDX-License-Identifier: MIT
"""Jobs, undo steps and the run's folder, with this machine's own shell as the node."""

import queue
import shlex
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest

from timecapsule.analysis.formats.manifest import write_manifest
from timecapsule.cli.node import builds
from timecapsule.cli.node.shell import Shell, side_by_side
from timecapsule.cli.node.workspace import Event, Workspace, add_undo, start_job
from timecapsule.cli.run import runfolder
from timecapsule.errors import UserError

ODD = ["a b", "it's", '"$(echo no)"', "`echo no`; }", "two\nlines", "\\n*", "é✓", "-n", ""]


@pytest.fixture
def events():
    return queue.Queue()


@pytest.fixture
def space(tmp_path, events):
    space = Workspace(Shell("node"), str(tmp_path), events)
    space.create({})
    yield space
    space.put_back(keep_captures=False)
    space.close()


def alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    return stat.exists() and ") Z" not in stat.read_text()


def test_odd_characters_arrive_as_text(space, events):
    space.run(start_job("odd", shlex.join(["printf", "%s|", *ODD]) + "; exit 3"))
    assert events.get(timeout=30) == Event("node", "exit", "odd", 3)
    assert space.run("cat out/odd.txt") == "|".join([*ODD, ""])


def test_a_job_that_does_not_start_is_quoted(space):
    with pytest.raises(UserError, match=r"^node: server did not start: no such port$"):
        space.run(start_job("server", "echo no such port; exit 1"), "await_job server false")


def test_a_job_is_not_killed_while_its_status_is_being_written(space):
    """The job holds open the moment at which its status file exists and is empty."""
    status = space.run(
        start_job("slow", "trap ': >jobs/slow.status; sleep 1; exit 7' TERM; : >ready; sleep 600 & wait"),
        "await_job slow test -e ready",
        "stop_job slow TERM 300",
        "cat jobs/slow.status",
    )
    assert status == "7\n"


@pytest.mark.timeout(60)
def test_putting_back_ends_children_and_undoes_in_reverse(space, tmp_path):
    log = tmp_path / "log"
    child = space.run(
        *(add_undo(name, f"echo {name} >>{log}") for name in "12"),
        add_undo("3", "echo busy; false"),
        start_job("stubborn", "(trap '' TERM; exec sleep 600) & echo $! >child; wait"),
        "await_job stubborn test -s child",
        "cat child",
    )
    assert alive(int(child))
    assert space.put_back(keep_captures=False) == ["could not undo 3: busy"]
    assert log.read_text() == "2\n1\n"
    assert not Path(space.folder).exists()
    while alive(int(child)):
        time.sleep(0.01)


def test_a_node_that_loses_us_puts_itself_back_and_keeps_its_capture(space, events, tmp_path):
    space.run(add_undo("1", f": >{tmp_path}/undone"), ": >out/node.tcap")
    space._watch.stdin.close()
    assert events.get(timeout=30) == Event("node", "lost")
    assert (tmp_path / "undone").exists()
    assert [path.name for path in Path(space.folder).iterdir()] == ["out"]
    assert Path(space.folder, "out/node.tcap").exists()


def test_ctrl_c_lets_the_step_in_hand_end_before_anything_is_undone():
    ended = []

    def step(_):
        time.sleep(0.1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)
        ended.append(True)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        side_by_side(step, ["node"])
    signal.signal(signal.SIGINT, handler)
    assert ended


def test_the_probe_gets_its_answers_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        where = ["127.0.0.1", str(spare.getsockname()[1])]
    probe = builds.probe_program()

    def answers():
        done = subprocess.run(
            [probe, "path", *where, "1", "1472"], capture_output=True, text=True, check=True
        )
        return done.stdout.replace("tcp-again", "tcp").splitlines()

    with subprocess.Popen([probe, "serve", *where]) as server:
        try:
            while server.poll() is None and f":{int(where[1]):04X} " not in Path("/proc/net/udp").read_text():
                time.sleep(0.01)
            assert answers() == ["udp 1", "udp 1472", "tcp 1", "tcp 1472"]
        finally:
            server.kill()


def test_a_run_is_replaced_only_when_asked_and_other_folders_never(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "a web page"}')
    with pytest.raises(UserError, match="is not a run"):
        runfolder.claim(tmp_path, force=True)
    write_manifest(tmp_path, {"nodes": {}, "experiment": {}})
    with pytest.raises(UserError, match="--force"):
        runfolder.claim(tmp_path, force=False)
    assert (tmp_path / "manifest.json").exists()
    runfolder.claim(tmp_path, force=True)
    assert not any(tmp_path.iterdir())


def test_a_nodes_files_stay_inside_the_run():
    places = [
        runfolder.destination(Path("r"), "a", name) for name in ("a.2.tcap", "client.txt", "b.tcap", "../x")
    ]
    assert places == [
        Path("r/captures/a.2.tcap"),
        Path("r/workload/client.txt"),
        Path("r/logs/a.b.tcap"),
        None,
    ]


def test_starting_over_undoes_one_runs_steps_and_keeps_the_modules(space, events, tmp_path):
    log = tmp_path / "log"
    for _ in range(2):
        space.run(
            *(add_undo(name, f"echo {name} >>{log}") for name in ("00-module", "1-prepare")),
            start_job("server", "exec sleep 600"),
            start_job("recorder", "echo recording; : >out/node.1.tcap"),
        )
        assert events.get(timeout=30) == Event("node", "exit", "recorder", 0)
        assert space.start_over() == []
        assert (
            space.run("find out jobs undo -type f ! -name .keep | sort")
            == "out/recorder.txt\nundo/00-module\n"
        )
    assert log.read_text() == "1-prepare\n1-prepare\n"
