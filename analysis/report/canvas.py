# SPDX-License-Identifier: MIT
"""A picture that is drawn as SVG and as PNG at once. Lengths are the PNG's pixels, from the top left."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from html import escape
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

DPI = 120
_FINER = 3
"""Slanted lines are drawn so many times larger and then reduced, which smooths them."""
_FAMILIES = "'DejaVu Sans', Verdana, Arial, sans-serif"

Anchor = Literal["start", "middle", "end"]


@dataclass(frozen=True)
class Font:
    points: float = 9
    bold: bool = False
    colour: str = "#000000"

    @property
    def pixels(self) -> float:
        return self.points * DPI / 72

    def width(self, text: str) -> float:
        return _face(self.pixels, self.bold).getlength(text)


@cache
def _face(pixels: float, bold: bool) -> ImageFont.FreeTypeFont:
    """DejaVu Sans as matplotlib ships it, found without the cost of importing that."""
    spec = find_spec("matplotlib")
    assert spec and spec.origin
    path = Path(spec.origin).parent / "mpl-data/fonts/ttf" / f"DejaVuSans{'-Bold' * bold}.ttf"
    return ImageFont.truetype(path, pixels, layout_engine=ImageFont.Layout.BASIC)


@cache
def _glyph(character: str, pixels: float, bold: bool) -> tuple[Image.Image, int, int, float]:
    """Its mask, that mask's corner from the pen, and the pen's advance."""
    face = _face(pixels, bold)
    left, top, right, bottom = map(int, face.getbbox(character, anchor="ls"))
    mask = Image.new("L", (right - left, bottom - top))
    ImageDraw.Draw(mask).text((-left, -top), character, 255, face, "ls")
    return mask, left, top, face.getlength(character)


def _png(image: Image.Image) -> bytes:
    out = io.BytesIO()
    image.save(out, "png", compress_level=2, dpi=(DPI, DPI))
    return out.getvalue()


class Canvas:
    def __init__(self, width: int, height: int) -> None:
        self.width, self.height = width, height
        self._image = Image.new("RGB", (width, height), "white")
        self._elements = [f'<rect width="{width}" height="{height}" fill="white"/>']

    def box(self, left: float, top: float, width: float, height: float, colour: str) -> None:
        x, y, right, bottom = round(left), round(top), round(left + width), round(top + height)
        if right > x and bottom > y:
            self._image.paste(colour, (x, y, right, bottom))
            self._elements.append(
                f'<rect x="{x}" y="{y}" width="{right - x}" height="{bottom - y}" fill="{colour}"/>'
            )

    def line(
        self, xs: Sequence[float], ys: Sequence[float], colour: str, width: float, dash: int = 0
    ) -> None:
        """`dash` is the length of each dash and of each gap, or 0 for a solid line."""
        points = np.column_stack([xs, ys])
        listed = " ".join(f"{x:.1f},{y:.1f}" for x, y in points.tolist())
        self._elements.append(
            f'<polyline points="{listed}" fill="none" stroke="{colour}" stroke-width="{width}" '
            f'stroke-linejoin="round" stroke-dasharray="{dash or "none"}"/>'
        )
        corner = np.floor(points.min(axis=0) - width).astype(int)
        size = np.ceil(points.max(axis=0) + width).astype(int) - corner
        mask = Image.new("L", tuple((size * _FINER).tolist()))
        pen = ImageDraw.Draw(mask)
        for stroke in _dashes(points, dash) if dash else [points]:
            pen.line(((stroke - corner) * _FINER).ravel().tolist(), 255, round(width * _FINER))
        self._image.paste(colour, tuple(corner.tolist()), mask.reduce(_FINER))

    def triangle(self, x: float, y: float, colour: str) -> None:
        """A small mark that points up."""
        corners = [(round(x) + right, round(y) + down) for right, down in ((0, -3), (3, 3), (-3, 3))]
        ImageDraw.Draw(self._image).polygon(corners, colour)
        listed = " ".join(f"{x},{y}" for x, y in corners)
        self._elements.append(f'<polygon points="{listed}" fill="{colour}"/>')

    def pixels(self, left: int, top: int, codes: NDArray[np.uint8], colours: Sequence[str]) -> None:
        """An image of positions in `colours`. The position after the last is transparent."""
        image = Image.fromarray(codes)
        image.putpalette(bytes.fromhex("".join(f"{colour[1:]}ff" for colour in colours) + "00" * 4), "RGBA")
        self._elements.append(
            f'<image x="{left}" y="{top}" width="{image.width}" height="{image.height}" '
            'style="image-rendering:pixelated" '
            f'xlink:href="data:image/png;base64,{base64.b64encode(_png(image)).decode()}"/>'
        )
        image = image.convert("RGBA")
        self._image.paste(image, (left, top), image)

    def text(self, x: float, y: float, text: str, font: Font, anchor: Anchor = "start") -> None:
        """One line, with its middle at the height `y`."""
        baseline = round(y + 0.36 * font.pixels)
        self._text_element(f'x="{x:.1f}" y="{baseline}"', text, font, anchor)
        glyphs = [_glyph(character, font.pixels, font.bold) for character in text]
        x -= sum(advance for *_, advance in glyphs) * {"start": 0, "middle": 0.5, "end": 1}[anchor]
        for mask, left, top, advance in glyphs:
            self._image.paste(font.colour, (round(x) + left, baseline + top), mask)
            x += advance

    def upward_text(self, x: int, y: int, text: str, font: Font) -> None:
        """One line that reads from the bottom up, with its baseline at `x` and its middle at `y`."""
        self._text_element(f'transform="translate({x} {y}) rotate(-90)"', text, font, "middle")
        reach = round(font.width(text) / 2 + font.pixels)
        mask = Image.new("L", (2 * reach, 2 * reach))
        ImageDraw.Draw(mask).text((reach, reach), text, 255, _face(font.pixels, font.bold), "ms")
        self._image.paste(font.colour, (x - reach, y - reach), mask.rotate(90))

    def _text_element(self, where: str, text: str, font: Font, anchor: Anchor) -> None:
        self._elements.append(
            f'<text {where} font-size="{font.pixels:.1f}" font-weight="{"bold" if font.bold else "normal"}" '
            f'fill="{font.colour}" text-anchor="{anchor}">{escape(text, quote=False)}</text>'
        )

    def svg(self) -> bytes:
        opening = (
            '<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink" '
            f'width="{self.width * 72 / DPI:g}pt" height="{self.height * 72 / DPI:g}pt" '
            f'viewBox="0 0 {self.width} {self.height}" font-family="{_FAMILIES}">'
        )
        return "\n".join([opening, *self._elements, "</svg>\n"]).encode()

    def png(self) -> bytes:
        return _png(self._image)


def _dashes(points: NDArray[np.float64], dash: int) -> list[NDArray[np.float64]]:
    along = np.r_[0, np.cumsum(np.hypot(*np.diff(points, axis=0).T))]
    steps = np.arange(0, along[-1], 2 * dash)[:, None] + np.linspace(0, dash, 3)
    return list(np.stack([np.interp(steps, along, each) for each in points.T], axis=2))
