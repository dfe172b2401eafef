# SPDX-License-Identifier: MIT
import pytest

from tests.support.scene import Scene


@pytest.fixture
def scene(tmp_path):
    """Four nodes whose clocks are known from pings."""
    scene = Scene(tmp_path)
    scene.pings(100, 400_000, 900_000)
    return scene
