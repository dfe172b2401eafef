# SPDX-License-Identifier: MIT
"""A kernel that is too old is refused by its version, before any of its other headers is read."""

import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
REFUSAL = "needs Linux 5.10 or later, or RHEL 8.4 or later"


@pytest.mark.parametrize(
    ("linux", "rhel", "refused"),
    [("5, 4", None, True), ("4, 18", "8, 3", True), ("4, 18", "8, 4", False), ("5, 10", None, False)],
)
def test_the_oldest_that_builds(tmp_path, linux, rhel, refused):
    lines = [
        "#define KERNEL_VERSION(a, b, c) (((a) << 16) + ((b) << 8) + (c))",
        f"#define LINUX_VERSION_CODE KERNEL_VERSION({linux}, 0)",
    ]
    if rhel:
        lines += [
            "#define RHEL_RELEASE_VERSION(a, b) (((a) << 8) + (b))",
            f"#define RHEL_RELEASE_CODE RHEL_RELEASE_VERSION({rhel})",
        ]
    (tmp_path / "linux").mkdir()
    (tmp_path / "linux/version.h").write_text("\n".join(lines))
    command = ["sh", ROOT / "kmod/features.sh", ROOT, "cc", "-nostdinc", f"-I{tmp_path}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert (REFUSAL if refused else "linux/ftrace.h") in done.stderr
    assert (done.stderr.count("\n") == 1) == refused
