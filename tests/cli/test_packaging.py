# SPDX-License-Identifier: MIT
"""Building the Python package. tests/lab/test_install.py installs one."""

import shutil
import subprocess
import sys
from pathlib import Path

TOP = Path(__file__).parents[2]


def test_a_checkout_without_symbolic_links_is_refused(tmp_path):
    for name in ("pyproject.toml", "README.md", "setup.py"):
        shutil.copy(TOP / name, tmp_path)
    shutil.copytree(TOP / "LICENSES", tmp_path / "LICENSES")
    package = shutil.copytree(TOP / "python/timecapsule", tmp_path / "python/timecapsule", symlinks=True)
    for link in [path for path in package.iterdir() if path.is_symlink()]:
        target = link.readlink()
        link.unlink()
        link.write_text(str(target))  # as git does
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", "."]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode and "this checkout has no symbolic links" in done.stdout + done.stderr
    assert not list(tmp_path.glob("*.whl"))
