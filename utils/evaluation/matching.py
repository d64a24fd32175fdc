"""Matching one image's detections to its truths by COCO's rules.

COCO matches 40 times over: at 10 IoU thresholds in each of 4 ranges of area. Here those are the bits of one integer,
16 to a range, so one pass over the overlapping pairs does all 40.
"""

import itertools

import numpy as np

from boxwright.utils.boxes import Array, areas
from boxwright.utils.data.sources.record import CROWD, REGULAR
from boxwright.utils.data.split import Labels

THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = np.array([[0, 1e10], [0, 32**2], [32**2, 96**2], [96**2, 1e10]])  # all, small, medium, large

_RANGE_SHIFTS = 1 << (16 * np.arange(len(AREA_RANGES)))
_ALL_THRESHOLDS = (1 << len(THRESHOLDS)) - 1
_ALL = int(_RANGE_SHIFTS.sum()) * _ALL_THRESHOLDS


def in_ranges(area: Array) -> Array:
    """(n, ranges): whether each area is in each range."""
    inside: Array = (area[:, None] >= AREA_RANGES[:, 0]) & (area[:, None] <= AREA_RANGES[:, 1])
    return inside


def counted(truths: Labels) -> Array:
    """(n, ranges): whether each truth has to be found there. Otherwise it is ignored."""
    result: Array = in_ranges(truths.areas) & (truths.flags == REGULAR)[:, None]
    return result


def ranks_in_class(classes: Array) -> Array:
    """How many earlier detections have the same class."""
    order = np.argsort(classes, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
    return ranks


def match(boxes: Array, classes: Array, truths: Labels, overlaps: Array) -> tuple[Array, Array]:
    """Which detections are true, and which are neither true nor false. They must be sorted by falling score.

    `overlaps` is (detections, truths). Both results are (detections, ranges) uint16, with a bit for each threshold.
    """
    detection, truth = np.nonzero((overlaps >= THRESHOLDS[0]) & (classes[:, None] == truths.classes))
    overlap = overlaps[detection, truth]
    order = np.lexsort((-truth, -overlap, detection))  # a later truth wins a tie
    reaches = ((1 << np.searchsorted(THRESHOLDS, overlap, "right")) - 1) * _RANGE_SHIFTS.sum()
    counts = (counted(truths) @ _RANGE_SHIFTS * _ALL_THRESHOLDS).tolist()
    reusable, taken = (truths.flags == CROWD).tolist(), [0] * len(counts)

    true, matched = np.zeros((2, len(boxes)), "<i8")
    pairs = zip(detection[order].tolist(), truth[order].tolist(), reaches[order].tolist(), strict=True)
    for number, group in itertools.groupby(pairs, lambda pair: pair[0]):
        candidates, unmatched = list(group), _ALL
        for ignored in (0, _ALL):  # ignored truths are tried only when no other matches
            for _, candidate, reach in candidates:
                won = unmatched & reach & (counts[candidate] ^ ignored) & ~taken[candidate]
                unmatched ^= won
                taken[candidate] |= 0 if reusable[candidate] else won
            (matched if ignored else true)[number] = _ALL ^ unmatched
    outside = ~in_ranges(areas(boxes)) @ _RANGE_SHIFTS * _ALL_THRESHOLDS
    neither = (matched & ~true) | (outside & ~matched)
    shape = -1, len(AREA_RANGES)
    return true.view("<u2").reshape(shape), neither.astype("<i8").view("<u2").reshape(shape)
