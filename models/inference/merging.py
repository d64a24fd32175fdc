"""From the detections of overlapping windows to those of the image.

Boxes of two windows are one object if they agree in the part that both windows see. That matches a whole box with its
duplicate and a piece with the next piece, and never an object with the one that it touches.
"""

import dataclasses
import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from boxwright.models.inference.suppression import ScoredBoxes, Suppression
from boxwright.models.inference.tiles import Window
from boxwright.utils.boxes import Array, Detections, areas, pairwise_iou

_AGREEMENT = 0.5  # the IoU in the shared part above which two boxes are one object, unless NMS is stricter
# A piece extends a box only if it has this share of the box's score. Windows report that far below the confidence that
# is asked for, so a box is the same whatever that confidence is.
_WEAKEST_PIECE = 0.25


class _Sightings(NamedTuple):
    """What all windows found, most confident first."""

    corners: Array  # (n, 4) in the image
    scores: Array
    classes: Array
    windows: Array  # (n,) which one found it
    is_cut: Array  # (n,) whether it may go on beyond that window


def for_windows(suppression: Suppression) -> Suppression:
    """The settings for each window, from those for the image."""
    return dataclasses.replace(
        suppression,
        confidence=suppression.confidence * _WEAKEST_PIECE,
        max_detections=max(suppression.cap, suppression.usual_cap),
        negligible=max(suppression.confidence, suppression.negligible),
    )


def merge(windows: Sequence[Window], found: Sequence[Detections], suppression: Suppression) -> ScoredBoxes:
    """One box for each object, with its best score. `found` is in each window's own pixels."""
    sightings = _gather(windows, found)
    partners = _partners(windows, sightings, suppression)
    corners = sightings.corners.copy()
    is_absorbed = np.zeros(len(corners), bool)
    is_confident = sightings.scores > suppression.confidence
    for leader in sorted(partners):
        if is_confident[leader] and not is_absorbed[leader]:
            corners[leader] = _outline(sightings, _absorb(leader, sightings, partners, is_absorbed))
    kept = is_confident & ~is_absorbed
    return ScoredBoxes(corners[kept], sightings.scores[kept], sightings.classes[kept])


def _gather(windows: Sequence[Window], found: Sequence[Detections]) -> _Sightings:
    parts = []
    for number, (window, own) in enumerate(zip(windows, found, strict=True)):
        corners = own.boxes + window.corners[[0, 1, 0, 1]]
        is_cut, is_seen_better = window.judge(corners)
        columns = corners, own.scores, own.classes, np.full(len(own), number), is_cut
        parts.append([column[~is_seen_better] for column in columns])
    joined = _Sightings(*(np.concatenate(column) for column in zip(*parts, strict=True)))
    order = np.argsort(-joined.scores, kind="stable")
    return _Sightings(*(column[order] for column in joined))


def _partners(windows: Sequence[Window], sightings: _Sightings, suppression: Suppression) -> dict[int, list[int]]:
    """For each sighting that has any, those of other windows that agree with it."""
    by_window = np.argsort(sightings.windows, kind="stable")
    occupied, starts = np.unique(sightings.windows[by_window], return_index=True)
    members = np.split(by_window, starts[1:])
    partners = defaultdict(list)
    for first, second, shared in _overlapping(np.array([windows[number].corners for number in occupied])):
        ours, our_parts = _parts_in(shared, members[first], sightings)
        theirs, their_parts = _parts_in(shared, members[second], sightings)
        agree = pairwise_iou(our_parts, their_parts, np.zeros(len(theirs), bool)) > min(suppression.iou, _AGREEMENT)
        if not suppression.agnostic:
            agree &= sightings.classes[ours, None] == sightings.classes[theirs]
        rows, columns = agree.nonzero()
        for one, other in zip(ours[rows].tolist(), theirs[columns].tolist(), strict=True):
            partners[one].append(other)
            partners[other].append(one)
    return dict(partners)


def _overlapping(corners: Array) -> Iterator[tuple[int, int, Array]]:
    """Each pair of (n, 4) windows that share a part, and the corners of that part."""
    for first, own in enumerate(corners):
        later = corners[first + 1 :]
        shared = np.hstack([np.maximum(later[:, :2], own[:2]), np.minimum(later[:, 2:], own[2:])])
        for at in np.flatnonzero((shared[:, 2:] > shared[:, :2]).all(1)).tolist():
            yield first, first + 1 + at, shared[at]


def _parts_in(region: Array, chosen: Array, sightings: _Sightings) -> tuple[Array, Array]:
    """Those of some sightings that reach into a region, and their corners within it."""
    parts = sightings.corners[chosen].clip(region[[0, 1, 0, 1]], region[[2, 3, 2, 3]])
    reaches = areas(parts) > 0
    return chosen[reaches], parts[reaches]


def _absorb(leader: int, sightings: _Sightings, partners: dict[int, list[int]], is_absorbed: Array) -> list[int]:
    """Mark the less confident sightings of the leader's object, one a window. Returns those that give it its shape.

    The search goes on from piece to piece, so an object may span any number of windows.
    """
    shaping, used_windows = [leader], {sightings.windows[leader]}
    weakest = _WEAKEST_PIECE * sightings.scores[leader]
    waiting = sorted((partner, leader) for partner in partners[leader])
    while waiting:
        sighting, reached_from = heapq.heappop(waiting)
        if sighting < leader or is_absorbed[sighting] or sightings.windows[sighting] in used_windows:
            continue
        is_absorbed[sighting] = True
        used_windows.add(sightings.windows[sighting])
        if sightings.is_cut[reached_from] and sightings.scores[sighting] > weakest:
            shaping.append(sighting)
            for partner in partners[sighting]:
                heapq.heappush(waiting, (partner, sighting))
    return shaping


def _outline(sightings: _Sightings, shaping: list[int]) -> Array:
    """The most confident whole box of an object, or else the box around its pieces."""
    whole = [sighting for sighting in shaping if not sightings.is_cut[sighting]]
    corners = sightings.corners[[min(whole)] if whole else shaping]
    return np.concatenate([corners[:, :2].min(0), corners[:, 2:].max(0)])
