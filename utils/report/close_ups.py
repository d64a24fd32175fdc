"""Parts of pictures in which a label is judged against a detection: enlarged views with boxes, and captions."""

import math
from collections.abc import Iterable

import numpy as np
from PIL import Image, ImageDraw

from boxwright.utils import images
from boxwright.utils.boxes import Array
from boxwright.utils.report.drawing import font_of
from boxwright.utils.report.fonts import legible

Colour = tuple[int, int, int]

PAPER = (28, 28, 28)
WHITE = (255, 255, 255)
LABEL_COLOUR = (60, 220, 255)  # this and the model's differ to colour-blind eyes too
MODEL_COLOUR = (255, 170, 0)
LINE_HEIGHT = 21
_FONT_SIZE = 17
_CONTEXT = 2.2  # the side of a close-up, in sides of the boxes that it is about
_LEAST_CONTEXT = 40  # pixels of the image


class View:
    """A part of an image at some scale. Boxes are given in pixels of the whole image."""

    def __init__(self, pixels: Array, window: tuple[int, int, int, int], long_side: int) -> None:
        left, top, right, bottom = self.window = window
        part = pixels[top:bottom, left:right]
        self.scale = long_side / max(images.size_of(part))
        size = images.scaled_size(images.size_of(part), self.scale)
        self.picture = Image.fromarray(images.resize(part, size))
        self._pen = ImageDraw.Draw(self.picture)
        self._tag_corners: list[tuple[float, float]] = []

    @classmethod
    def whole(cls, pixels: Array, long_side: int) -> "View":
        return cls(pixels, (0, 0, *images.size_of(pixels)), long_side)

    @classmethod
    def around(cls, pixels: Array, boxes: Array, long_side: int) -> "View":
        """A square around (n, 4) corners, as far as the image has room for it."""
        size = np.array(images.size_of(pixels))
        low, high = boxes[:, :2].min(0), boxes[:, 2:].max(0)
        sides = np.minimum(max(math.ceil(_CONTEXT * (high - low).max()), _LEAST_CONTEXT), size)
        left, top = ((low + high - sides) / 2).clip(0, size - sides).round().astype(int).tolist()
        width, height = sides.tolist()
        return cls(pixels, (left, top, left + width, top + height), long_side)

    def outline(self, box: Array, colour: Colour, width: int, outside: int = 0) -> None:
        """A line of one pixel is plain, and a wider one has a dark edge, to show on any ground."""
        corners = self._place(box) + np.array([-1, -1, 1, 1]) * outside
        if width > 1:
            self._pen.rectangle((corners + np.array([-1, -1, 1, 1])).tolist(), outline=PAPER, width=width + 2)
        self._pen.rectangle(corners.tolist(), outline=colour, width=width)

    def tag(self, box: Array, text: str) -> None:
        """A few characters above a box's left corner, as far as the picture and the earlier tags allow."""
        left, top, _, _ = self._place(box).tolist()
        font = font_of(text, _FONT_SIZE)
        width = font.getlength(text) + 10
        left, top = max(min(left, self.picture.width - width), 0), max(top - LINE_HEIGHT - 3, 0)
        step = width if left < self.picture.width / 2 else -width
        while any(abs(left - x) < width - 1 and abs(top - y) < LINE_HEIGHT for x, y in self._tag_corners):
            left += step
        self._tag_corners.append((left, top))
        self._pen.rectangle((left, top, left + width, top + LINE_HEIGHT), WHITE, outline=PAPER)
        self._pen.text((left + 5, top), text, PAPER, font)

    def _place(self, box: Array) -> Array:
        left, top, _, _ = self.window
        corners: Array = (box - (left, top, left, top)) * self.scale
        return corners


def caption(parts: Iterable[tuple[str, Colour]], width: int) -> Image.Image:
    """One line of texts, each in its colour. What does not fit is cut off."""
    line = Image.new("RGB", (width, LINE_HEIGHT), PAPER)
    pen = ImageDraw.Draw(line)
    left = 0.0
    for part, colour in parts:
        text = legible(part)
        font = font_of(text, _FONT_SIZE)
        pen.text((left, 0), text, colour, font)
        left += font.getlength(text)
    return line
