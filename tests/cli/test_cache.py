# SPDX-License-Identifier: MIT
"""The cache of builds and of the lab's machines."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from timecapsule.cache import cached, entry


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_it_keeps_no_failed_entry_and_only_the_last_used():
    made = []
    with pytest.raises(ZeroDivisionError):
        cached("kind", "a", lambda _: 1 / 0, keep=2)
    assert not entry("kind", "a").exists()
    for key in "abac":
        cached("kind", key, made.append, keep=2)
    assert len(made) == 3
    assert [key for key in "abc" if entry("kind", key).exists()] == ["a", "c"]


def test_two_kernels_are_built_at_once_and_each_only_once():
    both, made = threading.Barrier(2, timeout=60), []

    def make(folder):
        made.append(folder)
        both.wait()

    with ThreadPoolExecutor(6) as pool:
        folders = set(pool.map(lambda key: cached("kind", key, make, keep=2), "aaabbb"))
    assert len(folders) == len(made) == 2
