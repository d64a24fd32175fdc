"""The AP of many resamples of a split's images, from the matches that its own AP was computed from.

Matching happens inside an image, so a resample changes no match. It only says how many times each image counts.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from boxwright.utils.boxes import Array
from boxwright.utils.evaluation.matching import THRESHOLDS
from boxwright.utils.evaluation.metrics import RECALLS, ClassMatches, Metrics, at_threshold

RESAMPLES = 1000
_SEED = 0
_MOST_CELLS = 1_500_000  # in an array with a column for each resample, which bounds the memory


def resampled_aps(models: Sequence[Metrics], resamples: int = RESAMPLES) -> Array:
    """(models, resamples, labelled classes): AP50-95 of models that were scored on one split, on the same resamples.

    It is NaN where a resample holds no object of the class.
    """
    first = models[0]
    classes = np.flatnonzero(first.truths).tolist()
    curves = {number: [_Curves(metrics.matches[number]) for metrics in models] for number in classes}
    at_a_time = max(_MOST_CELLS // max(first.image_count, first.truths.max()), 1)
    parts = []
    for copies in draw_resamples(first.image_count, resamples, at_a_time):
        aps = np.empty((len(models), copies.shape[1], len(classes)))
        for column, number in enumerate(classes):
            truths = copies.numpy()[first.matches[number].truth_images].sum(0).astype(int)
            recalls = _RecallTable(truths)
            for model, class_curves in enumerate(curves[number]):
                aps[model, :, column] = class_curves.average_precision(copies, recalls)
            aps[:, truths == 0, column] = np.nan
        parts.append(aps)
    return np.concatenate(parts, 1)


def draw_resamples(image_count: int, resamples: int, at_a_time: int) -> Iterator[Tensor]:
    """(images, some resamples): how many times each image is drawn. They are the same at every call."""
    random = np.random.default_rng(_SEED)
    for first in range(0, resamples, at_a_time):
        draws = (random.integers(image_count, size=image_count) for _ in range(min(at_a_time, resamples - first)))
        copies = np.array([np.bincount(drawn, minlength=image_count) for drawn in draws], np.float32)
        yield torch.from_numpy(copies).T.contiguous()


class _RecallTable:
    """How many of COCO's RECALLS a number of true positives reaches, given the (resamples,) truths of a class."""

    def __init__(self, truths: Array) -> None:
        distinct, rows = np.unique(truths, return_inverse=True)
        recalls = np.arange(distinct[-1] + 1)[:, None] / np.maximum(distinct, 1)
        self._table = np.searchsorted(RECALLS, recalls, "right").astype(np.uint8)
        self._columns = rows

    def reached(self, found: Array) -> Array:
        """For (n, resamples) counts of true positives."""
        cells = (found * self._table.shape[1]).astype(int) + self._columns
        reached: Array = self._table.take(cells)
        return reached


class _Curves:
    """One model's precision-recall curves of one class, at every IoU threshold.

    Precision rises along a run of true positives, so a curve is needed only at its peaks, where such a run ends.
    Most detections match at no threshold. They are counted once for all curves, in stretches that each end at a match.
    """

    def __init__(self, matches: ClassMatches) -> None:
        self._images = matches.images
        self._matched = np.flatnonzero(matches.true | matches.ignored)
        self._curves = []
        for threshold in range(len(THRESHOLDS)):
            true = np.flatnonzero(at_threshold(matches.true, threshold))
            if len(true):
                peaks = true[np.append(np.diff(true) > 1, True)]
                self._curves.append((peaks, true, np.flatnonzero(at_threshold(matches.ignored, threshold))))

    def average_precision(self, copies: Tensor, recalls: _RecallTable) -> Array:
        """(resamples,), from the (images, resamples) copies of each image."""
        area = np.zeros(copies.shape[1])
        if not self._curves:
            return area
        up_to_match = _running_sums(_sums(copies, self._images, self._matched + 1))
        for peaks, true, ignored in self._curves:
            found = self._count(copies, true, peaks)
            counted = up_to_match[np.searchsorted(self._matched, peaks)]
            if len(ignored):
                counted -= self._count(copies, ignored, peaks)
            area += _sum_over_recalls(found / np.maximum(counted, 1), recalls.reached(found))
        return area / (len(RECALLS) * len(THRESHOLDS))

    def _count(self, copies: Tensor, detections: Array, peaks: Array) -> Array:
        """(peaks, resamples): how many copies there are of some detections, as far as each peak."""
        return _running_sums(_sums(copies, self._images[detections], np.searchsorted(detections, peaks, "right")))


def _sums(copies: Tensor, images: Array, ends: Array) -> Array:
    """(ends, resamples): the copies of `images`, summed over the stretches between `ends`, with none of them stored."""
    rows = torch.from_numpy(images[: ends[-1]].astype(np.int64))
    starts = torch.from_numpy(np.append(0, ends[:-1]))
    return functional.embedding_bag(rows, copies, starts, mode="sum").numpy()


def _running_sums(rows: Array) -> Array:
    return _accumulate(np.add, rows)


def _accumulate(operation: np.ufunc, rows: Array) -> Array:
    """`operation.accumulate`, in place. NumPy's own goes column by column, which takes several times as long."""
    earlier = rows[0]
    for row in rows[1:]:
        earlier = operation(earlier, row, out=row)
    return rows


def _sum_over_recalls(precision: Array, reached: Array) -> Array:
    """(resamples,) sums of the best precision at or beyond each of RECALLS. Both arguments are (peaks, resamples)."""
    envelope = _accumulate(np.maximum, precision[::-1])[::-1]
    newly_reached = np.diff(reached, axis=0, prepend=np.uint8(0))
    sums: Array = (envelope * newly_reached).sum(0, np.float64)
    return sums
