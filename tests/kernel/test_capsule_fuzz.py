# SPDX-License-Identifier: MIT
import subprocess
from pathlib import Path

import pytest


@pytest.mark.parametrize("runs", [300_000, pytest.param(20_000_000, marks=pytest.mark.soak)])
def test_the_capsule_parser_survives_fuzzing(runs, tmp_path):
    fuzzer, source = tmp_path / "fuzzer", Path(__file__).with_name("fuzz_capsule.c")
    sanitizers = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run(["clang", "-O1", "-g", *sanitizers, "-o", fuzzer, source], check=True)
    done = subprocess.run(
        [fuzzer, f"-runs={runs}", "-seed=1", "-max_len=300"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    assert f"Done {runs} runs" in done.stderr
