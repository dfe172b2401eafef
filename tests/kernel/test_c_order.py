# SPDX-License-Identifier: MIT
"""The lint of the C files' order, on a copy of the sources with a fault planted in it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def check(top):
    return subprocess.run([sys.executable, ROOT / "scripts/c_order.py", top], capture_output=True, text=True)


def test_the_sources_are_in_order():
    done = check(ROOT)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("path", "planted", "complaint"),
    [
        ("kmod/flight.h", '#include "fingerprint.h"', "kmod/flight.h: includes fingerprint"),
        ("kmod/filter.c", "\ttc_verdicts_start(NULL, 0);", "uses tc_verdicts_start of verdict"),
        ("kmod/flight.c", "\ttc_leg_find(skb);", "uses tc_leg_find of leg"),
        ("kmod/ring.c", "\ttc_running = false;", "uses tc_running of session"),
        ("kmod/hook.c", "\tmutex_lock(&tc_session_lock);", "uses tc_session_lock of session"),
        ("kmod/hook.h", "extern struct tc_hook tc_drop_hooks[];", "uses tc_drop_hooks of drop"),
        ("recorder/util.c", "\tcapture_status();", "recorder/util.c: uses capture_status of capture"),
        ("recorder/status.c", '#include "rings.h"', "recorder/status.c: includes rings"),
        ("recorder/unlisted.c", "", "disagree about unlisted"),
    ],
)
def test_a_planted_fault_is_found(tmp_path, path, planted, complaint):
    for folder in ("kmod", "recorder"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    with (tmp_path / path).open("a") as source:
        print(planted, file=source)
    done = check(tmp_path)
    assert done.returncode == 1
    assert complaint in done.stderr
    assert done.stderr.count("\n") == 1
