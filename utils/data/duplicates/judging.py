"""The rules by which two images that look alike are near-duplicates, or only two photos of one scene."""

from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np

from boxwright.utils.boxes import Array, pairwise_iou, to_centres
from boxwright.utils.data.duplicates.alignment import Overlay, differences_at, overlay
from boxwright.utils.data.duplicates.frames import Sign
from boxwright.utils.data.duplicates.neighbours import Neighbour, View
from boxwright.utils.data.duplicates.thumbnails import SIDE, grey_square, thumbnails_of
from boxwright.utils.data.sources.index import Index

Kind = Literal["copy", "same_objects", "same_video"]
KINDS: tuple[Kind, ...] = ("copy", "same_objects", "same_video")  # the closest first

_MOST_MISFITS = 3  # after which less alike neighbours are not tried
_SAME_VIEW_SIMILARITY = 0.8
_COPY_SIMILARITY = 0.9
_COPY_DIFFERENCE = 0.75  # most copies stay under 0.5 everywhere, and a table with its parts rearranged passes 0.9
_SAME_OBJECT_IOU = 0.3
_SAME_OBJECTS_SHARE = 0.7
_CLOSE_LOOK_SIDE = 384
_CHANGED_OBJECTS_SHARE = 0.25
_FRAME_CORRELATION = 0.5  # of two whole thumbnails


class Images:
    """An index with its thumbnails. Images are given by their rows."""

    def __init__(self, index: Index) -> None:
        self.index = index
        self.thumbnails = thumbnails_of(index)

    def boxes(self, row: int) -> Array:
        """(n, 4) corners in shares of the image, of all classes."""
        start, end = self.index.box_starts[row : row + 2]
        shares: Array = self.index.boxes[start:end] / np.tile(self.index.sizes[row], 2)
        return shares


def confirmed(
    ours: Images, row: int, theirs: Images, neighbours: Iterable[Neighbour]
) -> Iterator[tuple[int, Kind, float]]:
    """Those of an image's neighbours that are near-duplicates of it: each one's row, kind and similarity."""
    misfits = 0
    for twin, view in neighbours:
        if misfits == _MOST_MISFITS:
            return
        laid = overlay(ours.thumbnails[row], theirs.thumbnails[twin], view)
        if laid is None:
            misfits += 1
            continue
        looks_equal = laid.similarity >= _COPY_SIMILARITY and laid.worst_spot <= _COPY_DIFFERENCE
        if laid.similarity >= _SAME_VIEW_SIMILARITY and _are_same(laid.moved(ours.boxes(row)), theirs.boxes(twin)):
            yield twin, "copy" if looks_equal else "same_objects", laid.similarity
        elif looks_equal and _differ_at_boxes(ours, row, theirs, twin, laid):
            misfits += 1
        elif looks_equal:
            yield twin, "copy", laid.similarity


def are_frames(sign: Sign, thumbnail: Array, other: Array) -> bool:
    """The less their names tell, the more alike they must be. Two videos may both have a `frame_000001`."""
    if sign is Sign.FILE:
        return True
    if sign is Sign.TWO_NUMBERS:
        laid = overlay(thumbnail, other, View())
        return laid is not None and laid.similarity >= _SAME_VIEW_SIMILARITY
    ours, theirs = thumbnail - thumbnail.mean(), other - other.mean()
    return bool((ours * theirs).sum() > _FRAME_CORRELATION * np.linalg.norm(ours) * np.linalg.norm(theirs))


def _are_same(boxes: Array, others: Array) -> bool:
    """This tells the next frame from another photo by a fixed camera, in which only the background is the same."""
    if not len(boxes) or not len(others):
        return len(boxes) == len(others)
    overlaps = pairwise_iou(boxes, others, np.zeros(len(others), bool)) >= _SAME_OBJECT_IOU
    matched = overlaps.any(0).sum() + overlaps.any(1).sum()
    return bool(matched >= _SAME_OBJECTS_SHARE * (len(boxes) + len(others)))


def _differ_at_boxes(ours: Images, row: int, theirs: Images, twin: int, laid: Overlay) -> bool:
    """Equal thumbnails with other boxes: a copy that is labelled differently, or objects too small to show in them."""
    shortest_side = int(min(*ours.index.sizes[row], *theirs.index.sizes[twin]))
    side = min(shortest_side // 2, _CLOSE_LOOK_SIDE)
    if side <= SIDE:
        return False
    centres = to_centres(np.concatenate([laid.moved(ours.boxes(row)), theirs.boxes(twin)]))[:, :2]
    pictures = grey_square(ours.index, row, side), grey_square(theirs.index, twin, side)
    is_changed = differences_at(centres, *pictures, laid) > _COPY_DIFFERENCE
    return bool(is_changed.mean() > _CHANGED_OBJECTS_SHARE)
