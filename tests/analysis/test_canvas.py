# SPDX-License-Identifier: MIT
"""A plot's two forms show the same."""

import io
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from timecapsule.analysis.report.canvas import Canvas, Font
from timecapsule.analysis.report.panel import round_ticks


def test_each_shape_is_in_both_forms():
    canvas, words = Canvas(200, 100), "<b> & µ → 漢"
    canvas.box(0, 0, 10, 10, "#ff0000")
    canvas.line([20, 60], [5, 5], "#0000ff", 4, dash=10)
    canvas.pixels(70, 0, np.array([[0, 1]], np.uint8), ["#00ff00"])
    canvas.triangle(80, 5, "#000000")
    canvas.text(100, 50, words, Font(), "end")
    image = Image.open(io.BytesIO(canvas.png()))
    expected = {5: "ff0000", 25: "0000ff", 35: "ffffff", 45: "0000ff", 80: "000000"}
    assert {x: bytes(image.getpixel((x, 5))).hex() for x in expected} == expected
    assert [bytes(image.getpixel((x, 0))).hex() for x in (70, 71)] == ["00ff00", "ffffff"]
    inked = np.flatnonzero((np.array(image)[40:60] < 255).any(axis=(0, 2)))
    assert inked[0] < 30 < 90 < inked[-1] <= 100
    shapes = ElementTree.fromstring(canvas.svg())[1:]
    assert [each.tag.partition("}")[2] for each in shapes] == ["rect", "polyline", "image", "polygon", "text"]
    assert shapes[-1].text == words


@pytest.mark.parametrize(
    ("low", "high", "labels"),
    [
        (0, 157, "0 50 100 150"),
        (0, 1.05, "0.0 0.5 1.0"),
        (3600.0000011, 3600.0000042, "3600.000002 3600.000003 3600.000004"),
    ],
)
def test_ticks_are_round_and_told_apart(low, high, labels):
    assert list(round_ticks(low, high, 5).values()) == labels.split()
