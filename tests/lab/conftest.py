# SPDX-License-Identifier: MIT
"""Fixtures for tests that run on the lab's real kernels.

`lab` is a healthy lab with KVM and Linux 6.1. Ask for another with `@on(LabConfig(...), ...)` from
tests/support/lab.py, which runs the test once for each. Tests are ordered so that those with the same
configuration share a lab, so a test leaves the nodes as it found them, or else it takes `scratch_lab`.
A kernel's warning fails the test during which it came. A failed test leaves each node's whole console in
its `tmp_path`. A lab of yours that is up and fits is used, and may be taken down.
"""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from tests.support.tracing import equip, restore
from timecapsule.lab import Lab, LabConfig, LabError, using_lab
from timecapsule.lab.config import NODES
from timecapsule.lab.console import read_console


class Labs:
    """Holds the one lab that is up."""

    def __init__(self) -> None:
        self.stack = ExitStack()
        self.lab: Lab | None = None

    def get(self, config: LabConfig) -> Lab:
        if self.lab is None or self.lab.config != config or not self.lab.state.is_up():
            self.release()
            self.lab = self.stack.enter_context(using_lab(config))
        return self.lab

    def release(self) -> None:
        self.lab = None
        with suppress(LabError):  # each test has checked the consoles already
            self.stack.close()

    def discard(self) -> None:
        if self.lab:
            self.lab.down()
        self.release()


@pytest.fixture(scope="session")
def labs() -> Iterator[Labs]:
    holder = Labs()
    yield holder
    holder.release()


@pytest.fixture
def lab_config() -> LabConfig:
    return LabConfig()


def keep_consoles(lab: Lab, folder: Path) -> None:
    """An error quotes only the start of a fault, and the next lab overwrites the rest."""
    for node in NODES:
        if text := read_console(lab.state, node):
            (folder / f"{node}.console").write_text(text)


@pytest.fixture
def lab(labs: Labs, lab_config: LabConfig, request: pytest.FixtureRequest, tmp_path: Path) -> Iterator[Lab]:
    running = labs.get(lab_config)
    failures = request.session.testsfailed
    yield running
    try:
        if running is labs.lab:
            running.check()
            for link in range(lab_config.links):
                running.wire(link)
    except LabError:
        keep_consoles(running, tmp_path)
        labs.discard()
        raise
    if request.session.testsfailed > failures:
        keep_consoles(running, tmp_path)
        labs.discard()


@pytest.fixture
def scratch_lab(lab: Lab, labs: Labs, request: pytest.FixtureRequest, tmp_path: Path) -> Iterator[Lab]:
    """A lab to change at will: the next test gets a new one, which takes a few seconds."""
    yield lab
    try:
        if not request.node.get_closest_marker("kills_a_node"):
            lab.check()
    except LabError:
        keep_consoles(lab, tmp_path)
        raise
    finally:
        labs.discard()


@pytest.fixture
def used_nodes() -> list[str] | None:
    """A module whose tests leave some nodes alone overrides this, as a guest is slow to equip."""
    return None


@pytest.fixture
def equipped_lab(lab: Lab, used_nodes: list[str] | None, request: pytest.FixtureRequest) -> Iterator[Lab]:
    """The shared lab with `traffic` and `recorder` on its nodes. Its network is put back afterwards."""
    failures = request.session.testsfailed
    equip(lab, used_nodes)
    yield lab
    if request.session.testsfailed == failures and lab.state.is_up():
        restore(lab, used_nodes)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    def place(item: pytest.Item) -> tuple[str, bool]:
        """A new lab is slow until the emulator has translated its code, so those that end one come last."""
        if not item.get_closest_marker("lab"):
            return "", False
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return str(parameters.get("lab_config", LabConfig())), "scratch_lab" in item.fixturenames

    for item in items:
        if Path(__file__).parent in item.path.parents and "labs" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.lab)
    items.sort(key=place)
