"""The overlapping windows that cover an image. All lengths are in pixels of the image as it was shrunk for tiling."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from boxwright.utils.boxes import Array
from boxwright.utils.framing import Framing
from boxwright.utils.images import Letterbox, Placement, Size, scaled_size

OVERLAP = 0.2  # the least that neighbours share, of a tile's side
_MARGIN = 0.2  # of the overlap: a box that ends this near a seam may go on beyond it


class Span(NamedTuple):
    """A window along one axis."""

    start: int
    end: int
    previous_end: float = -math.inf  # of its neighbours, where it has any
    next_start: float = math.inf


@dataclass(frozen=True)
class Window:
    across: Span
    down: Span
    placement: Placement  # of the window on the canvas
    margin: float = 0
    smallest: float = 0  # it reports only boxes with a side of this length

    @property
    def corners(self) -> Array:
        return np.array([self.across.start, self.down.start, self.across.end, self.down.end], np.float32)

    def cut_from(self, image: Array) -> Array:
        """The window's canvas."""
        return self.placement.apply(image[self.down.start : self.down.end, self.across.start : self.across.end])

    def judge(self, boxes: Array) -> tuple[Array, Array]:
        """Of (n, 4) corners in the image: whether a seam may have cut each, and whether another window sees it better.

        A neighbour sees better what is cut here and begins well inside that neighbour.
        """
        is_cut = np.zeros(len(boxes), bool)
        is_seen_better = (boxes[:, 2:] - boxes[:, :2]).max(1) < self.smallest
        for axis, span in enumerate((self.across, self.down)):
            low, high = boxes[:, axis], boxes[:, axis + 2]
            cut_at_start = (low < span.start + self.margin) & math.isfinite(span.previous_end)
            cut_at_end = (high > span.end - self.margin) & math.isfinite(span.next_start)
            is_cut |= cut_at_start | cut_at_end
            # With twice the margin, two windows that differ a little on a box do not each leave it to the other.
            is_seen_better |= cut_at_start & (high < span.previous_end - 2 * self.margin)
            is_seen_better |= cut_at_end & (low > span.next_start + 2 * self.margin)
        return is_cut, is_seen_better


def cover(size: Size, framing: Framing, stride: int) -> list[Window]:
    """The fewest windows that cover an image, row by row. They all have one size.

    They are trimmed to the multiple of `stride` that keeps the overlap. With a stride of 0 they keep the whole canvas.
    """
    zoom, overlap = framing.window_zoom, _overlap(framing)
    columns, rows = (
        _spans(length, side / zoom, overlap, (stride or side) / zoom)
        for length, side in zip(size, framing.canvas, strict=True)
    )
    extent = columns[0].end, rows[0].end
    # Rounding may take a window a little past the canvas, or past a multiple of the stride.
    scaled, canvas = [], []
    for side, full in zip(scaled_size(extent, zoom), framing.canvas, strict=True):
        step = stride or full
        canvas.append(min(max(math.ceil((side - zoom / 2) / step), 1) * step, full))
        scaled.append(min(side, canvas[-1]))
    placement = Placement(extent, (scaled[0], scaled[1]), (canvas[0], canvas[1]))
    return [Window(across, down, placement, _MARGIN * overlap) for down in rows for across in columns]


def overview(size: Size, framing: Framing, letterbox: Letterbox) -> Window:
    """The whole image as one more window, for the objects that may fit in no other."""
    return Window(Span(0, size[0]), Span(0, size[1]), letterbox.place(size), smallest=_overlap(framing))


def batches(windows: Sequence[Window], most_pixels: int, most_windows: int | None) -> Iterator[list[Window]]:
    """The windows in their order, in batches of one canvas."""
    for canvas, alike in itertools.groupby(windows, lambda window: window.placement.canvas):
        count = min(max(most_pixels // math.prod(canvas), 1), most_windows or len(windows))
        while batch := list(itertools.islice(alike, count)):
            yield batch


def _overlap(framing: Framing) -> float:
    return OVERLAP * min(framing.canvas) / framing.window_zoom


def _spans(length: int, longest: float, overlap: float, step: float) -> list[Span]:
    """Evenly spread windows of a multiple of `step`."""
    if length <= round(longest):
        return [Span(0, length)]
    count = math.ceil((length - overlap) / (longest - overlap))
    needed = (length + (count - 1) * overlap) / count
    side = round(min(math.ceil(needed / step) * step, longest))
    starts = np.linspace(0, length - side, count).round().astype(int).tolist()
    ends = [start + side for start in starts]
    return list(map(Span, starts, ends, [-math.inf, *ends[:-1]], [*starts[1:], math.inf]))
