"""Planning a sample: every random choice of augmentation, as a few numbers, and the boxes that result.

Coordinates are continuous: pixel (0, 0) covers the square from (0, 0) to (1, 1).
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from boxwright.utils.boxes import Array, areas
from boxwright.utils.images import Size
from boxwright.utils.options.hyp import Hyp

MIN_SIDE = 2
MIN_AREA_LEFT = 0.1
MAX_ASPECT = 100
_MIN_ZOOM = 0.05
_CORNERS = np.array([[0, 2, 2, 0], [1, 1, 3, 3]])  # the x, then the y, of each corner of a box


class Source(NamedTuple):
    """What planning needs to know of a shrunk image."""

    size: Size
    boxes: Array  # (n, 4) corners in its pixels
    classes: Array
    window: int = 0  # if it is a window of an image: the side of a full one, which it may fall short of

    def scale_to(self, frame: Size) -> float:
        """The factor that fits it into a frame."""
        width, height = (self.window, self.window) if self.window else self.size
        return min(frame[0] / width, frame[1] / height)


class Piece(NamedTuple):
    source: int  # which of the sample's sources
    matrix: Array  # 3 x 3, from the source's pixels to the output's
    clip: tuple[int, int, int, int]  # the corners of the part of the source that is drawn
    zoom: float  # the output's pixels for one of the source's, leaving shear and perspective aside


class Plan(NamedTuple):
    sources: Sequence[Source]
    layers: list[list[Piece]]  # one, or two that are blended
    first_weight: float  # of the first layer in that blend
    colour_factors: Array  # hue, saturation and value are multiplied by these


def source_count(hyp: Hyp, mosaic: bool, random: np.random.Generator) -> int:
    """How many images a sample takes: one, four for a mosaic, or eight for a blend of two."""
    for_mosaic, for_mixup = random.random(2).tolist()
    if not mosaic or for_mosaic >= hyp.mosaic:
        return 1
    return 8 if for_mixup < hyp.mixup else 4


def plan_sample(sources: Sequence[Source], size: Size, frame: Size, hyp: Hyp, random: np.random.Generator) -> Plan:
    """Plan an output of `size`, in which each source is fitted into `frame` before the zoom."""
    flips = [-1 if random.random() < chance else 1 for chance in (hyp.fliplr, hyp.flipud)]
    layers = []
    for first in range(0, len(sources), 4):
        view, zoom = _view(size, flips, hyp, random)
        if len(sources) > 1:
            layers.append(_mosaic(sources, first, frame, view, zoom, random))
        else:
            layers.append([_centred(sources[0], frame, view, zoom)])
    colour_factors = 1 + random.uniform(-1, 1, 3) * (hyp.hsv_h, hyp.hsv_s, hyp.hsv_v)
    weight = random.beta(32, 32) if len(layers) > 1 else 1
    return Plan(sources, layers, weight, colour_factors)


def plan_targets(plans: Sequence[Plan], size: Size) -> Array:
    """The boxes that are still worth learning in outputs of `size`, as (n, 6): which plan, class, and corners.

    A whole batch is done at once, because NumPy takes longer to start on a few boxes than to move them.
    """
    placed = [(number, piece) for number, plan in enumerate(plans) for layer in plan.layers for piece in layer]
    sources = [plans[number].sources[piece.source] for number, piece in placed]
    boxes = np.concatenate([source.boxes for source in sources])
    classes = np.concatenate([source.classes for source in sources])

    def for_each_box(of_pieces: list[Any]) -> Array:
        return np.array(of_pieces).repeat([len(source.boxes) for source in sources], 0)

    clips = for_each_box([piece.clip for _, piece in placed])
    visible = np.minimum(np.maximum(boxes, clips[:, [0, 1, 0, 1]]), clips[:, [2, 3, 2, 3]])
    moved, in_front = transform_corners(visible, for_each_box([piece.matrix for _, piece in placed]))
    moved = np.minimum(np.maximum(moved, 0), size * 2)

    widths, heights = (moved[:, 2:] - moved[:, :2]).T
    shorter, longer = np.minimum(widths, heights), np.maximum(widths, heights)
    zooms = for_each_box([piece.zoom for _, piece in placed])
    enough = (areas(moved) > MIN_AREA_LEFT * areas(boxes) * zooms**2) & (areas(visible) > 0)
    kept = in_front & enough & (shorter > MIN_SIDE) & (longer < MAX_ASPECT * shorter)
    owners = for_each_box([number for number, _ in placed])
    targets: Array = np.column_stack([owners, classes, moved])[kept].astype(np.float32)
    return targets


def transform_corners(boxes: Array, matrices: Array) -> tuple[Array, Array]:
    """The upright boxes around (n, 4) that went through (n, 3, 3), and whether each is in front of the horizon."""
    points = matrices[:, :, :2] @ boxes[:, _CORNERS] + matrices[:, :, 2:]
    points = np.ascontiguousarray(points.T)  # (corner, coordinate, n): NumPy is slow to reduce a short last axis
    flat = points[:, :2] / np.maximum(points[:, 2:], 1e-3)
    return np.concatenate([flat.min(0), flat.max(0)]).T, points[:, 2].min(0) > 1e-3


def _placement(scale_x: float, scale_y: float, x: float, y: float) -> Array:
    return np.array([[scale_x, 0, x], [0, scale_y, y], [0, 0, 1]])


def _view(size: Size, flips: list[int], hyp: Hyp, random: np.random.Generator) -> tuple[Array, float]:
    """The matrix from a scene around the origin to the output, and its zoom."""
    tilt_x, tilt_y = random.uniform(-1, 1, 2) * hyp.perspective
    degrees = random.uniform(-1, 1) * hyp.degrees
    zoom = random.uniform(-1, 1) * hyp.scale
    shear_x, shear_y = random.uniform(-1, 1, 2) * hyp.shear
    shift_x, shift_y = random.uniform(-1, 1, 2) * hyp.translate
    zoom = max(1 + zoom, _MIN_ZOOM)
    cos, sin = zoom * math.cos(math.radians(degrees)), zoom * math.sin(math.radians(degrees))
    turn = np.array([[cos, sin, 0], [-sin, cos, 0], [tilt_x, tilt_y, 1]])
    shear = np.array([[1, math.tan(math.radians(shear_x)), 0], [math.tan(math.radians(shear_y)), 1, 0], [0, 0, 1]])
    return _placement(flips[0], flips[1], (0.5 + shift_x) * size[0], (0.5 + shift_y) * size[1]) @ shear @ turn, zoom


def _centred(source: Source, frame: Size, view: Array, zoom: float) -> Piece:
    width, height = source.size
    scale = source.scale_to(frame)
    matrix = view @ _placement(scale, scale, -width * scale / 2, -height * scale / 2)
    return Piece(0, matrix, (0, 0, width, height), zoom * scale)


def _mosaic(
    sources: Sequence[Source], first: int, frame: Size, view: Array, zoom: float, random: np.random.Generator
) -> list[Piece]:
    """Four sources that meet at a point, within a scene that reaches one frame from the origin."""
    reach_x, reach_y = frame
    meet_x, meet_y = random.uniform(-reach_x / 2, reach_x / 2), random.uniform(-reach_y / 2, reach_y / 2)
    pieces = []
    for corner, number in enumerate((first + random.permutation(4)).tolist()):
        width, height = sources[number].size
        scale = sources[number].scale_to(frame)
        is_lower, is_right = divmod(corner, 2)
        left = meet_x if is_right else meet_x - width * scale
        top = meet_y if is_lower else meet_y - height * scale
        x1, y1 = max(math.floor((-reach_x - left) / scale), 0), max(math.floor((-reach_y - top) / scale), 0)
        x2, y2 = min(math.ceil((reach_x - left) / scale), width), min(math.ceil((reach_y - top) / scale), height)
        matrix = view @ _placement(scale, scale, left, top)
        pieces.append(Piece(number, matrix, (x1, y1, x2, y2), zoom * scale))
    return pieces
