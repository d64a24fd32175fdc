"""Fitting the anchor head's anchors to a dataset."""

import numpy as np

from boxwright.models.detector import Detector
from boxwright.models.heads.anchor import AnchorHead
from boxwright.models.spec import ModelSpec
from boxwright.utils.boxes import Array
from boxwright.utils.data.split import Split
from boxwright.utils.system import console

GOOD_RECALL = 0.98
# New anchors cost a trained head what it knows, and a short run does not win that back.
TRAINED_RECALL = 0.8
_SAMPLE = 5000
_MUTATIONS = 500
_MIN_SIDE = 2


def fit_anchors(model: Detector, split: Split, threshold: float, enough: float = GOOD_RECALL) -> ModelSpec:
    """The model's spec, with new anchors if it has only their number, or if too few boxes match one."""
    head, spec = model.head, model.spec
    if not isinstance(head, AnchorHead):
        return spec
    boxes, image_sizes = split.sample_boxes(_SAMPLE)
    sizes = (boxes[:, 2:] - boxes[:, :2]) * model.image_size / image_sizes.max(1, keepdims=True)
    sizes = sizes[sizes.max(1) >= _MIN_SIDE]
    if not len(sizes):
        return spec
    before = _recall(sizes, head.anchors.numpy(), threshold)
    anchors = (
        head.anchors.numpy() if spec.head.anchors and before > enough else cluster(sizes, len(head.anchors), threshold)
    )
    after = _recall(sizes, anchors, threshold)
    if spec.head.anchors and after <= before:
        console.say(f"Anchors: kept; {before:.1%} of the boxes match one.")
        return spec
    console.say(f"Anchors: fitted to the data; {after:.1%} of the boxes match one, against {before:.1%} before.")
    remaining = iter(sorted(anchors.round(2).tolist(), key=lambda anchor: anchor[0] * anchor[1]))
    finest_first = sorted(range(len(head.strides)), key=head.strides.__getitem__)
    rows = {
        level: tuple(side for _ in range(head.anchor_counts[level]) for side in next(remaining))
        for level in finest_first
    }
    return spec.with_head(anchors=tuple(rows[level] for level in sorted(rows)), anchor_count=0)


def cluster(sizes: Array, count: int, threshold: float) -> Array:
    """(count, 2) anchors for (n, 2) sizes: k-means on logarithms, since a match goes by ratios, then mutation."""
    random, points = np.random.default_rng(0), np.log(sizes)
    centres = points[points.sum(1).argsort()[((np.arange(count) + 0.5) / count * len(points)).astype(int)]]
    for _ in range(30):
        nearest = ((points[:, None] - centres) ** 2).sum(2).argmin(1)
        centres = np.array([points[nearest == k].mean(0) if (nearest == k).any() else centres[k] for k in range(count)])

    def fitness(anchors: Array) -> float:
        closeness = _closeness(sizes, anchors)
        return float((closeness * (closeness > 1 / threshold)).mean())

    best: Array = np.exp(centres)
    best_fitness = fitness(best)
    for _ in range(_MUTATIONS):
        child = (best * np.exp(random.normal(0, 0.1 * random.random(), best.shape))).clip(min=_MIN_SIDE)
        if (child_fitness := fitness(child)) > best_fitness:
            best, best_fitness = child, child_fitness
    return best


def _closeness(sizes: Array, anchors: Array) -> Array:
    """For each size, the worse side's ratio to its best anchor, from 0 to 1."""
    gaps = np.abs(np.log(sizes.T)[:, None] - np.log(anchors.T)[:, :, None])
    result: Array = np.exp(-gaps.max(0).min(0))
    return result


def _recall(sizes: Array, anchors: Array, threshold: float) -> float:
    return float((_closeness(sizes, anchors) > 1 / threshold).mean())
