"""From matched detections to COCO's twelve numbers, and the curves of each class."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from boxwright.utils.boxes import Array, pairwise_iou
from boxwright.utils.data.sources.record import CROWD
from boxwright.utils.data.split import Labels
from boxwright.utils.evaluation import matching, mistakes
from boxwright.utils.evaluation.matching import AREA_RANGES, THRESHOLDS

RECALLS = np.linspace(0, 1, 101)
CONFIDENCES = np.arange(1001) / 1000
METRIC_COLUMNS = {
    "precision": "metrics/precision",
    "recall": "metrics/recall",
    "map50": "metrics/mAP_0.5",
    "map": "metrics/mAP_0.5:0.95",
}

# All that is kept of a detection: 26 bytes. Its key sorts by falling score, and then by image.
_RECORD = np.dtype(
    [("key", "<u8"), ("rank", "<u2"), ("true", "<u2", len(AREA_RANGES)), ("neither", "<u2", len(AREA_RANGES))]
)
_SIZES = ("small", "medium", "large")


def fitness(map50: float, map50_95: float) -> float:
    """The one number that decides best.pt, patience and evolution."""
    return 0.1 * map50 + 0.9 * map50_95


@dataclass
class Metrics:
    """A class with no truths has NaN, and is left out of every mean. A mean of nothing is None."""

    names: Sequence[str]
    cap: int
    truths: Array  # (classes,)
    images: Array  # (classes,) that hold the class
    average_precision: Array  # (classes, area ranges, thresholds)
    average_recall: Array  # (classes, 6): at 1, 10 and `cap` detections, then small, medium and large
    precision_by_recall: Array  # (classes, RECALLS) at IoU 0.5
    true_by_confidence: Array  # (classes, CONFIDENCES): detections at or above each, at IoU 0.5
    false_by_confidence: Array
    confusion: Counter[tuple[int, int]]  # by true and predicted class; -1 is the background
    outcomes: Array  # (images, OUTCOMES)
    crowded_images: int  # with more objects of one class than `cap`
    losses: dict[str, float] = field(default_factory=dict)
    milliseconds: dict[str, float] = field(default_factory=dict)  # an image, by stage

    @property
    def map(self) -> float | None:
        return _mean(self.average_precision[:, 0])

    @property
    def map50(self) -> float | None:
        return _mean(self.average_precision[:, 0, 0])

    @property
    def fitness(self) -> float | None:
        return None if self.map is None or self.map50 is None else fitness(self.map50, self.map)

    def curves(self) -> dict[str, Array]:
        """Precision, recall and F1 as (classes, CONFIDENCES). With nothing detected, nothing is wrong."""
        true, false = self.true_by_confidence, self.false_by_confidence
        truths = np.where(self.truths, self.truths, np.nan)[:, None]
        precision = np.where(true + false, true / np.maximum(true + false, 1), 1) + 0 * truths
        return {"precision": precision, "recall": true / truths, "f1": 2 * true / (true + false + truths)}

    def summary(self) -> dict[str, Any]:
        """The content of `metrics.json`. Precision and recall are at the confidence with the best mean F1."""
        curves, precisions = self.curves(), self.average_precision
        best = int(np.nansum(curves["f1"], 0).argmax())
        # A class that is never detected has earned no precision.
        precision = curves["precision"][:, best] * (self.true_by_confidence[:, best] > 0)
        recall = curves["recall"][:, best]

        def of(classes: slice) -> dict[str, float | None]:
            columns = {
                "map": precisions[:, 0],
                "map50": precisions[:, 0, 0],
                "map75": precisions[:, 0, 5],
                "precision": precision,
                "recall": recall,
            }
            return {key: _mean(column[classes]) for key, column in columns.items()}

        recalls = ("ar1", "ar10", "ar100", *(f"ar_{size}" for size in _SIZES))
        return {
            **of(slice(None)),
            **{f"map_{size}": _mean(precisions[:, area]) for area, size in enumerate(_SIZES, 1)},
            **{key: _mean(self.average_recall[:, column]) for column, key in enumerate(recalls)},
            "best_f1_confidence": float(CONFIDENCES[best]) if self.truths.any() else None,
            "fitness": self.fitness,
            "metric_cap": self.cap,
            "images": len(self.outcomes),
            "boxes": int(self.truths.sum()),
            "per_class": {
                name: {
                    "images": int(self.images[number]),
                    "boxes": int(self.truths[number]),
                    **of(slice(number, number + 1)),
                }
                for number, name in enumerate(self.names)
            },
        }


class Scorer:
    """Matches image by image, and keeps one flat record for each detection."""

    def __init__(self, names: Sequence[str], image_count: int, cap: int = 100) -> None:
        self.names, self.cap = names, cap
        self.records: dict[int, bytearray] = defaultdict(bytearray)  # by class
        self.truths = np.zeros((len(names), len(AREA_RANGES)), np.int64)
        self.images = np.zeros(len(names), np.int64)
        self.confusion: Counter[tuple[int, int]] = Counter()
        self.outcomes = np.zeros((image_count, len(mistakes.OUTCOMES)), np.int32)
        self.crowded_images = 0

    def add(self, image: int, id_rank: int, boxes: Array, scores: Array, classes: Array, truths: Labels) -> None:
        """Score one image. `id_rank` is its place in the order of ids, which decides between equal scores."""
        order = np.argsort(-scores, kind="stable")
        boxes, scores, classes = boxes[order].astype(np.float64), scores[order].astype(np.float32), classes[order]
        overlaps = pairwise_iou(boxes, truths.boxes.astype(np.float64), truths.flags == CROWD)

        confident = scores >= mistakes.MISTAKE_CONFIDENCE
        for pair in mistakes.pair_up(classes[confident], truths, overlaps[confident]):
            self.confusion[pair] += 1
            self.outcomes[image, mistakes.outcome(*pair)] += 1
        counted = matching.counted(truths)
        np.add.at(self.truths, truths.classes, counted)
        in_image = np.bincount(truths.classes[counted[:, 0]], minlength=len(self.names))
        self.images += in_image > 0
        self.crowded_images += bool((in_image > self.cap).any())

        ranks = matching.ranks_in_class(classes)
        kept = ranks < self.cap
        records, classes = np.empty(kept.sum(), _RECORD), classes[kept]
        records["key"], records["rank"] = _key(scores[kept]) | np.uint64(id_rank), ranks[kept]
        records["true"], records["neither"] = matching.match(boxes[kept], classes, truths, overlaps[kept])
        content, start = records[np.argsort(classes, kind="stable")].tobytes(), 0
        for number, count in sorted(Counter(classes.tolist()).items()):
            self.records[number] += content[start : (start := start + count * _RECORD.itemsize)]

    def absorb(self, other: "Scorer") -> None:
        """Add what another rank has scored."""
        for number in list(other.records):
            self.records[number] += other.records.pop(number)
        self.truths += other.truths
        self.images += other.images
        self.confusion += other.confusion
        self.outcomes += other.outcomes
        self.crowded_images += other.crowded_images

    def metrics(self) -> Metrics:
        count = len(self.names)
        metrics = Metrics(
            self.names,
            self.cap,
            self.truths[:, 0],
            self.images,
            np.full((count, len(AREA_RANGES), len(THRESHOLDS)), np.nan),
            np.full((count, 6), np.nan),
            np.full((count, len(RECALLS)), np.nan),
            np.zeros((count, len(CONFIDENCES)), np.int32),
            np.zeros((count, len(CONFIDENCES)), np.int32),
            self.confusion,
            self.outcomes,
            self.crowded_images,
        )
        for number in range(count):
            self._measure(metrics, number, np.frombuffer(self.records[number], _RECORD))
        return metrics

    def _measure(self, metrics: Metrics, number: int, records: Array) -> None:
        order = np.argsort(records["key"], kind="stable")
        for area in np.flatnonzero(self.truths[number]).tolist():
            true, neither = records["true"][order, area], records["neither"][order, area]
            for threshold in range(len(THRESHOLDS)):
                hits = np.flatnonzero((true & 1 << threshold)[neither & 1 << threshold == 0])
                curve = _precision_by_recall(hits, self.truths[number, area])
                metrics.average_precision[number, area, threshold] = curve.mean()
                if area == threshold == 0:
                    metrics.precision_by_recall[number] = curve
        del order

        limits = [(0, 1), (0, 10), *((area, self.cap) for area in range(len(AREA_RANGES)))]
        for column, (area, most) in enumerate(limits):
            if truths := self.truths[number, area]:
                true = records["true"][:, area][records["rank"] < most]
                metrics.average_recall[number, column] = (
                    np.unpackbits(true[true > 0].view(np.uint8)).sum() / len(THRESHOLDS) / truths
                )
        true, neither = records["true"][:, 0] & 1 > 0, records["neither"][:, 0] & 1 > 0
        for counts, mask in ((metrics.true_by_confidence, true), (metrics.false_by_confidence, ~true & ~neither)):
            keys = records["key"][mask]
            keys.sort()
            counts[number] = np.searchsorted(
                keys, _key(CONFIDENCES.astype(np.float32)) | np.uint64(0xFFFFFFFF), "right"
            )


def _key(scores: Array) -> Array:
    """Floats of one sign order as their bits do."""
    key: Array = (~scores.view(np.uint32)).astype(np.uint64) << np.uint64(32)
    return key


def _precision_by_recall(hits: Array, truths: int) -> Array:
    """The best precision at or beyond each of RECALLS, from the places of the true detections among all."""
    found = np.arange(1, len(hits) + 1)
    envelope = np.maximum.accumulate((found / (hits + 1))[::-1])[::-1]
    return np.append(envelope, 0)[np.searchsorted(found / truths, RECALLS)]


def _mean(values: Array) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.mean()) if known.size else None
