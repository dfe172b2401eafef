# SPDX-License-Identifier: MIT
"""The lab's other kernels: each builds the modules, boots, and gives whole journeys."""

import os
from dataclasses import replace

import pytest

from tests.support.cli import timecapsule
from tests.support.lab import assert_whole, on
from timecapsule import load
from timecapsule.lab import KERNELS, LabConfig, LabError, using_lab
from timecapsule.lab.modules import compile_modules
from timecapsule.lab.supply import find_kernel

FIRST_BUILD = 7200  # seconds, for a test that may have to build `debug`
OPTIONS = {
    "rt": ["PREEMPT_RT"],
    "debug": [
        "KASAN",
        "UBSAN",
        "PROVE_LOCKING",
        "PROVE_RCU",
        "DEBUG_PREEMPT",
        "DEBUG_ATOMIC_SLEEP",
        "PREEMPT",
    ],
}

pytestmark = pytest.mark.timeout(FIRST_BUILD)


@on(LabConfig(kernel="newest"), soak=tuple(LabConfig(kernel=name) for name in ("5.10", "rt", "debug")))
def test_quiet(lab, tmp_path):
    name = lab.config.kernel
    timecapsule("lab", "run", "quiet", "--kernel", name, "-o", tmp_path / "run")
    assert_whole(load(tmp_path / "run"), 11111)
    assert (tmp_path / "run/report/report.html").exists()
    for node in lab.nodes:
        release, *options = lab.run(node, "uname -r; cat /boot/config-$(uname -r)").splitlines()
        version = tuple(map(int, release.split(".")[:2]))
        assert version == (5, 10) if name == "5.10" else version >= (7, 3)
        assert {f"CONFIG_{option}=y" for option in OPTIONS.get(name, ())} <= set(options)


@pytest.mark.soak
@pytest.mark.parametrize("name", KERNELS)
def test_the_modules_compile_without_a_warning(name, tmp_path):
    built = {path.stem for path in compile_modules(find_kernel(name), tmp_path, "KCFLAGS=-Werror")}
    assert built >= {"timecapsule", "timecapsule_guest", "timecapsule_kvm"}


@pytest.mark.soak
def test_a_tree_is_booted_and_its_rebuild_is_noticed(labs, tmp_path):
    """The tree is `debug`'s, through links, but for one file that stands for a new build."""
    built, tree = find_kernel("debug").headers, tmp_path / "linux"
    tree.mkdir()
    for path in built.iterdir():
        (tree / path.name).symlink_to(path)
    (tree / "Module.symvers").unlink()
    (tree / "Module.symvers").write_bytes((built / "Module.symvers").read_bytes())
    labs.discard()
    config = LabConfig(kernel=str(tree), hosts=1)
    with using_lab(config) as lab:
        lab.load_modules()
        assert (
            lab.run("guest-a", "uname -r").strip()
            == (tree / "include/config/kernel.release").read_text().strip()
        )
        os.utime(tree / "Module.symvers")
        with pytest.raises(LabError, match="rebuilt since the lab booted"):
            lab.modules()
        lab.down()
    with (
        pytest.raises(LabError, match=r"both Linux .* CONFIG_LOCALVERSION"),
        using_lab(replace(config, hosts=2, kernel_b="debug")),
    ):
        pass
