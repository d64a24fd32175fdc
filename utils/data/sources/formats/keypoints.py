"""Telling a YOLO pose row, which is a box and then keypoints, from a polygon. Both are only numbers."""

from collections import Counter
from typing import NamedTuple

from boxwright.utils.errors import InputError

_VISIBILITIES = (0, 1, 2)  # not labelled, hidden and visible
_MARGIN = 0.1  # of a box's size, by which its keypoints may lie outside it
_BOX = 4  # numbers


class LongRow(NamedTuple):
    """What is tallied of a row that has more numbers than a box."""

    length: int
    read_as_polygon: bool
    looks_like_pose: bool


def has_visibilities(values: list[float]) -> bool:
    """Whether the box is followed by triples of x, y and visibility, which cannot be a polygon's points."""
    cannot_be_polygon = len(values) % 2 == 1 or 2 in values[_BOX + 2 :: 3]
    return _may_be_triples(values) and cannot_be_polygon


def looks_like_pose(values: list[float]) -> bool:
    """Whether the row makes sense as a box with points in it, and little sense as an outline."""
    x, y, width, height = values[:_BOX]
    reach_x, reach_y = width * (0.5 + _MARGIN), height * (0.5 + _MARGIN)

    def is_in_box(point_x: float, point_y: float) -> bool:
        return abs(point_x - x) <= reach_x and abs(point_y - y) <= reach_y

    step = 3 if _may_be_triples(values) else 2
    points = zip(values[_BOX::step], values[_BOX + 1 :: step], strict=True)
    if not all(point == (0, 0) or is_in_box(*point) for point in points):
        return False
    # As an outline, it would start in its own middle, or shoot out to the point (width, height).
    xs, ys = values[0::2], values[1::2]
    starts_in_middle = min(xs) < x < max(xs) and min(ys) < y < max(ys)
    return starts_in_middle or not is_in_box(width, height)


def review(tally: Counter[LongRow]) -> None:
    """Refuse a split whose polygons are likelier poses. One row proves little, but all poses have one length."""
    lengths = {row.length for row in tally}
    like_poses = sum(count for row, count in tally.items() if row.looks_like_pose)
    if len(lengths) == 1 and like_poses > tally.total() / 2 and any(row.read_as_polygon for row in tally):
        extra = lengths.pop() - _BOX
        shapes = " or ".join(f"'kpt_shape: [{extra // step}, {step}]'" for step in (2, 3) if extra % step == 0)
        raise InputError(
            "its label rows look like boxes followed by keypoints, which would be misread as polygons",
            f"To use the boxes, put {shapes} into the dataset's yaml. If they are polygons, put 'kpt_shape: [0, 2]'.",
        )


def _may_be_triples(values: list[float]) -> bool:
    visibilities = values[_BOX + 2 :: 3]
    is_whole = len(values) > _BOX and (len(values) - _BOX) % 3 == 0
    return is_whole and all(visibility in _VISIBILITIES for visibility in visibilities)
