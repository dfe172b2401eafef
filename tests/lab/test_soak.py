# SPDX-License-Identifier: MIT
"""The parts of `make soak`, and its account of those that have passed."""

import subprocess

import pytest

from tests.support import soak


def test_every_soak_test_is_in_exactly_one_part():
    parts = {test: soak.parts_of(test) for test in soak.soak_tests()}
    assert {test: names for test, names in parts.items() if len(names) != 1} == {}
    assert {name for (name,) in parts.values()} == set(soak.PARTS)


def test_the_docs_name_every_part():
    text = (soak.TOP / "docs/lab.md").read_text()
    assert [part for part in soak.PARTS if f"`{part}`" not in text] == []


@pytest.fixture
def commit(tmp_path, monkeypatch):
    """Makes commits in a project whose one part passes until out/broken exists."""

    def make():
        subprocess.run(["git", "add", "."], cwd=tmp_path, check=True)
        author = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        subprocess.run(["git", *author, "commit", "-q", "--allow-empty", "-m", "x"], cwd=tmp_path, check=True)

    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / ".gitignore").write_text("out/\n")
    monkeypatch.setattr(soak, "TOP", tmp_path)
    monkeypatch.setattr(soak, "PYTEST", ["sh", "-c", "! test -e out/broken", "sh"])
    monkeypatch.setattr(soak, "soak_tests", list)
    monkeypatch.setattr(soak, "PARTS", {"only": ""})
    return make


def test_a_pass_counts_only_for_its_own_clean_commit(commit, tmp_path):
    commit()
    assert (soak.main(["status"]), soak.passed()) == (0, [])
    assert (soak.main([]), soak.passed()) == (0, ["only"])
    commit()
    assert soak.passed() == []

    (tmp_path / "edit").touch()
    assert soak.main(["only"]) == 0
    (tmp_path / "edit").unlink()
    assert soak.passed() == []

    soak.main(["only"])
    (tmp_path / "edit").touch()
    assert soak.passed() == []


def test_a_failure_takes_back_a_pass(commit, tmp_path):
    commit()
    soak.main(["only"])
    (tmp_path / "out/broken").touch()
    assert (soak.main(["only"]), soak.passed()) == (1, [])
