"""What a user would call right and wrong in the boxes that detect.py gives. Every box counts, at one IoU."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from boxwright.utils.boxes import Array, Detections, pairwise_iou
from boxwright.utils.data.sources.record import CROWD, REGULAR
from boxwright.utils.data.split import Labels
from boxwright.utils.evaluation.confidence import Counts, count_above, stack_counts

MATCH_IOU = 0.5
BACKGROUND = -1  # the class of what is not there, or was not found
OUTCOMES = ("found", "missed", "false", "wrong_class")

# In the place of a truth's number, for a detection that has none.
_UNMATCHED = -1
_EXCUSED = -2  # it lies on a crowd or a difficult object of its class, and is neither true nor false


class Pair(NamedTuple):
    """A label and the detection of its object, by their numbers in one image. Either may be absent."""

    truth: int | None
    detection: int | None
    true_class: int
    predicted: int

    @property
    def outcome(self) -> str:
        if self.detection is None:
            return "missed"
        if self.truth is None:
            return "false"
        return "found" if self.predicted == self.true_class else "wrong_class"


@dataclass(frozen=True)
class Mistakes:
    """The account of a split. Only `counts` covers every confidence."""

    names: Sequence[str]  # the dataset's classes, and then those that only the model has
    confidence: float
    counts: Counts
    confusion: Counter[tuple[int, int]]  # by true and predicted class
    outcomes: Array  # (images, OUTCOMES)
    unreadable_images: int

    @property
    def by_image(self) -> Array:
        """(images,): how many mistakes each has."""
        total: Array = self.outcomes.sum(1) - self.outcomes[:, OUTCOMES.index("found")]
        return total

    def worst_first(self) -> list[int]:
        return list(np.argsort(-self.by_image, kind="stable").tolist())


class MistakeCounter:
    """Counts image by image. The first `class_count` of `names` are the dataset's.

    Nobody has labelled the others, so a detection of one counts only where it is an object's wrong class.
    """

    def __init__(self, names: Sequence[str], class_count: int, image_count: int, confidence: float) -> None:
        self.names = names
        self.class_count = class_count
        self.confidence = confidence
        self.truths = np.zeros(class_count, np.int64)
        self.true: dict[int, Array] = {}  # by class, the positives above each confidence
        self.false: dict[int, Array] = {}
        self.confusion: Counter[tuple[int, int]] = Counter()
        self.outcomes = np.zeros((image_count, len(OUTCOMES)), np.int32)
        self.unreadable_images = 0

    def add(self, image: int, found: Detections | None, truths: Labels) -> None:
        """Count one image's detections, down to the lowest confidence. None stands for an unreadable image."""
        if found is None:
            self.unreadable_images += 1
            found = Detections(np.zeros((0, 4)), np.zeros(0, np.float32), np.zeros(0, int), [])
        np.add.at(self.truths, truths.trainable.classes, 1)
        overlaps = _overlaps(found, truths)
        partners = _match_by_score(found.classes, truths, overlaps)

        is_false = (partners == _UNMATCHED) & (found.classes < self.class_count)
        for totals, chosen in ((self.true, partners >= 0), (self.false, is_false)):
            for number in np.unique(found.classes[chosen]).tolist():
                scores = found.scores[chosen & (found.classes == number)]
                totals[number] = totals.get(number, 0) + count_above(scores)

        confident = found.scores > np.float32(self.confidence)
        classes = found.classes[confident]
        for pair in _pair_up(classes, partners[confident], truths, overlaps[confident], self.class_count):
            self.confusion[pair.true_class, pair.predicted] += 1
            self.outcomes[image, OUTCOMES.index(pair.outcome)] += 1

    def absorb(self, other: "MistakeCounter") -> None:
        """Add what another rank has counted."""
        for totals, more in ((self.true, other.true), (self.false, other.false)):
            for number, counts in more.items():
                totals[number] = totals.get(number, 0) + counts
        self.truths += other.truths
        self.confusion += other.confusion
        self.outcomes += other.outcomes
        self.unreadable_images += other.unreadable_images

    def mistakes(self) -> Mistakes:
        counts = stack_counts(self.truths, self.true, self.false)
        return Mistakes(self.names, self.confidence, counts, self.confusion, self.outcomes, self.unreadable_images)


def pair_up(found: Detections, truths: Labels, class_count: int) -> list[Pair]:
    """The account of one image, as `MistakeCounter` makes it of the detections above its confidence."""
    overlaps = _overlaps(found, truths)
    return _pair_up(found.classes, _match_by_score(found.classes, truths, overlaps), truths, overlaps, class_count)


def _overlaps(found: Detections, truths: Labels) -> Array:
    return pairwise_iou(found.boxes.astype(np.float64), truths.boxes.astype(np.float64), truths.flags == CROWD)


def _match_by_score(classes: Array, truths: Labels, overlaps: Array) -> Array:
    """(n,): the truth of each detection, from (n, truths) IoUs. The detections are sorted by falling score.

    Each takes the free truth of its class that it overlaps most, so no match depends on a less confident detection.
    """
    fits = (overlaps >= MATCH_IOU) & (classes[:, None] == truths.classes)
    is_free = truths.flags == REGULAR
    partners = np.where((fits & ~is_free).any(1), _EXCUSED, _UNMATCHED)
    for detection in np.flatnonzero(fits.any(1)).tolist():
        candidates = np.flatnonzero(fits[detection] & is_free)
        if candidates.size:
            truth = candidates[overlaps[detection, candidates].argmax()]
            partners[detection] = truth
            is_free[truth] = False
    return partners


def _pair_up(classes: Array, partners: Array, truths: Labels, overlaps: Array, class_count: int) -> list[Pair]:
    """Every truth and detection that counts.

    What is left after the matches of the right class is paired by IoU alone: those objects got the wrong class.
    """
    true_classes, predicted = truths.classes.tolist(), classes.tolist()
    matches = [(truth, detection) for detection, truth in enumerate(partners.tolist()) if truth >= 0]
    is_spare = partners == _UNMATCHED
    is_missed = truths.flags == REGULAR
    is_missed[partners[partners >= 0]] = False

    near_detections, near_truths = np.nonzero((overlaps >= MATCH_IOU) & is_spare[:, None] & is_missed)
    for place in np.argsort(-overlaps[near_detections, near_truths], kind="stable"):
        detection, truth = int(near_detections[place]), int(near_truths[place])
        if is_spare[detection] and is_missed[truth]:
            matches.append((truth, detection))
            is_spare[detection] = is_missed[truth] = False
    false = np.flatnonzero(is_spare & (classes < class_count)).tolist()
    return [
        *(Pair(truth, detection, true_classes[truth], predicted[detection]) for truth, detection in matches),
        *(Pair(None, detection, BACKGROUND, predicted[detection]) for detection in false),
        *(Pair(truth, None, true_classes[truth], BACKGROUND) for truth in np.flatnonzero(is_missed).tolist()),
    ]
