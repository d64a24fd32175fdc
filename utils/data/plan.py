"""Planning a sample: every random choice of augmentation, as a few numbers, and the boxes that result.

Coordinates are continuous: pixel (0, 0) covers the square from (0, 0) to (1, 1).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..boxes import Array, areas
from ..hyp import Hyp
from ..images import Size

MIN_SIDE = 2
MIN_AREA_LEFT = 0.1
MAX_ASPECT = 100
_MIN_ZOOM = 0.05
_CORNERS = np.array([[0, 2, 2, 0], [1, 1, 3, 3]])  # the x, then the y, of each corner of a box


@dataclass(frozen=True)
class Source:
    """What planning needs to know of a shrunk image."""

    size: Size
    boxes: Array  # (n, 4) corners in its pixels
    classes: Array


@dataclass(frozen=True)
class Tile:
    source: int  # which of the sample's sources
    matrix: Array  # 3 x 3, from the source's pixels to the output's
    clip: tuple[int, int, int, int]  # the corners of the part of the source that is drawn


@dataclass(frozen=True)
class Plan:
    layers: list[list[Tile]]  # one, or two that are blended
    first_weight: float  # of the first layer in that blend
    gains: Array  # hue, saturation and value are multiplied by these
    boxes: Array  # (n, 4) corners in the output's pixels
    classes: Array


def source_count(hyp: Hyp, mosaic: bool, random: np.random.Generator) -> int:
    """How many images a sample takes: one, four for a mosaic, or eight for a blend of two."""
    for_mosaic, for_mixup = random.random(2)
    return 1 if not mosaic or for_mosaic >= hyp.mosaic else 8 if for_mixup < hyp.mixup else 4


def plan_sample(sources: Sequence[Source], size: Size, side: int, hyp: Hyp, random: np.random.Generator) -> Plan:
    """Plan an output of `size`, in which each source has the long side `side` before the zoom."""
    flips = [-1 if random.random() < chance else 1 for chance in (hyp.fliplr, hyp.flipud)]
    layers, boxes, classes = [], [], []
    for first in range(0, len(sources), 4):
        view, zoom = _view(size, flips, hyp, random)
        tiles = _mosaic(sources, first, side, view, random) if len(sources) > 1 else [_centred(sources[0], side, view)]
        moved, kept = _move_boxes(tiles, sources, size, zoom * side)
        layers.append(tiles)
        boxes.append(moved[kept])
        classes.append(np.concatenate([sources[tile.source].classes for tile in tiles])[kept])
    gains = 1 + random.uniform(-1, 1, 3) * (hyp.hsv_h, hyp.hsv_s, hyp.hsv_v)
    weight = random.beta(32, 32) if len(layers) > 1 else 1
    return Plan(layers, weight, gains, np.concatenate(boxes), np.concatenate(classes))


def transform_corners(boxes: Array, matrices: Array) -> tuple[Array, Array]:
    """The upright boxes around (n, 4) that went through (n, 3, 3), and whether each is in front of the horizon."""
    points = matrices[:, :, :2] @ boxes[:, _CORNERS] + matrices[:, :, 2:]
    flat = points[:, :2] / np.maximum(points[:, 2:], 1e-3)
    return np.concatenate([flat.min(2), flat.max(2)], 1), points[:, 2].min(1) > 1e-3


def _placement(scale_x: float, scale_y: float, x: float, y: float) -> Array:
    return np.array([[scale_x, 0, x], [0, scale_y, y], [0, 0, 1]])


def _view(size: Size, flips: list[int], hyp: Hyp, random: np.random.Generator) -> tuple[Array, float]:
    """The matrix from a scene around the origin to the output, and its zoom."""
    spans = (
        hyp.perspective,
        hyp.perspective,
        hyp.degrees,
        hyp.scale,
        hyp.shear,
        hyp.shear,
        hyp.translate,
        hyp.translate,
    )
    tilt_x, tilt_y, degrees, zoom, shear_x, shear_y, shift_x, shift_y = (random.uniform(-1, 1, 8) * spans).tolist()
    zoom = max(1 + zoom, _MIN_ZOOM)
    cos, sin = zoom * math.cos(math.radians(degrees)), zoom * math.sin(math.radians(degrees))
    turn = np.array([[cos, sin, 0], [-sin, cos, 0], [tilt_x, tilt_y, 1]])
    shear = np.array([[1, math.tan(math.radians(shear_x)), 0], [math.tan(math.radians(shear_y)), 1, 0], [0, 0, 1]])
    return _placement(flips[0], flips[1], (0.5 + shift_x) * size[0], (0.5 + shift_y) * size[1]) @ shear @ turn, zoom


def _centred(source: Source, side: int, view: Array) -> Tile:
    (width, height), scale = source.size, side / max(source.size)
    return Tile(0, view @ _placement(scale, scale, -width * scale / 2, -height * scale / 2), (0, 0, width, height))


def _mosaic(sources: Sequence[Source], first: int, side: int, view: Array, random: np.random.Generator) -> list[Tile]:
    """Four sources that meet at a point, within a scene that reaches `side` from the origin."""
    meet_x, meet_y = random.uniform(-side / 2, side / 2, 2).tolist()
    tiles = []
    for corner, number in enumerate((first + random.permutation(4)).tolist()):
        (width, height), scale = sources[number].size, side / max(sources[number].size)
        left = meet_x if corner % 2 else meet_x - width * scale
        top = meet_y if corner // 2 else meet_y - height * scale
        x1, y1 = max(math.floor((-side - left) / scale), 0), max(math.floor((-side - top) / scale), 0)
        x2, y2 = min(math.ceil((side - left) / scale), width), min(math.ceil((side - top) / scale), height)
        tiles.append(Tile(number, view @ _placement(scale, scale, left, top), (x1, y1, x2, y2)))
    return tiles


def _move_boxes(tiles: list[Tile], sources: Sequence[Source], size: Size, side: float) -> tuple[Array, Array]:
    """The boxes of all tiles in the output, where a source is `side` long, and which are still worth learning."""
    own = [sources[tile.source] for tile in tiles]
    boxes, counts = np.concatenate([source.boxes for source in own]), [len(source.boxes) for source in own]
    low, high = np.array([(tile.clip[:2] * 2, tile.clip[2:] * 2) for tile in tiles]).repeat(counts, 0).swapaxes(0, 1)
    zoom = np.array([side / max(source.size) for source in own]).repeat(counts)
    visible = np.minimum(np.maximum(boxes, low), high)
    moved, in_front = transform_corners(visible, np.array([tile.matrix for tile in tiles]).repeat(counts, 0))
    moved = np.minimum(np.maximum(moved, 0), size * 2)
    sides = moved[:, 2:] - moved[:, :2]
    shorter, longer = sides.min(1), sides.max(1)
    enough = (areas(moved) > MIN_AREA_LEFT * areas(boxes) * zoom**2) & (areas(visible) > 0)
    return moved, in_front & enough & (shorter > MIN_SIDE) & (longer < MAX_ASPECT * shorter)
