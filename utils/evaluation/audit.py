"""Which labels a model doubts: objects with no label, labels of the wrong class, and boxes that are off their object.

The kinds are ObjectLab's (Tkachenko et al., 2023). Here labels and objects are first paired one to one, so that in a
crowd a neighbour can neither vouch for a box nor speak against it.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from boxwright.utils.boxes import Array, Detections, pairwise_iou
from boxwright.utils.data.sources.record import CROWD, REGULAR
from boxwright.utils.data.split import Labels, Split

KINDS = MISSING, WRONG_CLASS, BAD_BOX = "missing", "wrong_class", "bad_box"
LIKELY = 0.5  # the score from which a suspect is counted on the console

_LOWEST_SCORE = 0.2  # that is listed
_LOWEST_CONFIDENCE = 0.02  # that is evidence
_SAME_OBJECT = 0.6  # the IoU of two boxes
_NEAR = 0.1  # the IoU from which a label may be meant for an object


class Suspect(NamedTuple):
    """An object that the model sees, where the labels say something else."""

    image: int
    kind: str
    score: float  # from 0 to 1
    label: int | None  # its place among the image's labels, unless it is missing
    box: Array  # the model's, as are the following
    predicted: int
    confidence: float


class Auditor:
    """Takes a split's detections image by image. A label of a class that the model lacks is never doubted."""

    def __init__(self, split: Split, known_classes: Iterable[int]) -> None:
        self._split = split
        self._known_classes = list(known_classes)
        self._suspects: list[Suspect] = []

    def add(self, image: int, found: Detections) -> None:
        labels = self._split.labels(image)
        can_be_doubted = (labels.flags == REGULAR) & np.isin(labels.classes, self._known_classes)
        for suspect in _disagreements(image, found.select(found.scores > _LOWEST_CONFIDENCE), labels):
            if suspect.score >= _LOWEST_SCORE and (suspect.label is None or can_be_doubted[suspect.label]):
                self._suspects.append(suspect)

    def suspects(self) -> list[Suspect]:
        """Likeliest first."""
        return sorted(self._suspects, key=lambda suspect: (-suspect.score, suspect.image))


def _disagreements(image: int, found: Detections, labels: Labels) -> Iterator[Suspect]:
    overlaps = pairwise_iou(found.boxes, labels.boxes, labels.flags == CROWD)
    objects = _distinct_objects(found.boxes)
    partners = _pair_up(overlaps[objects], found.scores[objects])
    for place, detection in enumerate(objects):
        box, confidence = found.boxes[detection].copy(), float(found.scores[detection])
        label = partners.get(place)
        if label is None:
            kind, score = MISSING, confidence * (1 - overlaps[detection].max(initial=0))
        else:
            iou = overlaps[detection, label]
            agrees = (found.classes == labels.classes[label]) & (overlaps[:, label] > _SAME_OBJECT)
            doubt = np.sqrt(confidence) * max(1 - found.scores[agrees].max(initial=0) / confidence, 0)
            if found.classes[detection] != labels.classes[label] and iou >= _SAME_OBJECT:
                kind, score = WRONG_CLASS, doubt
            else:
                kind, score = BAD_BOX, doubt * np.interp(iou, (0.45, 0.7), (1, 0))
        yield Suspect(image, kind, float(score), label, box, int(found.classes[detection]), confidence)


def _distinct_objects(boxes: Array) -> list[int]:
    """The detections that are not a second opinion on the object of a more confident one, whatever their classes."""
    objects = []
    remaining = np.arange(len(boxes))
    while len(remaining):
        best, others = remaining[:1], remaining[1:]
        objects.append(int(best[0]))
        remaining = others[pairwise_iou(boxes[best], boxes[others], np.array(False))[0] <= _SAME_OBJECT]
    return objects


def _pair_up(overlaps: Array, confidences: Array) -> dict[int, int]:
    """The label of each object that has one, from (objects, labels) IoUs. Close and confident pairs go first."""
    objects, labels = np.nonzero(overlaps > _NEAR)
    order = np.argsort(-(overlaps[objects, labels] ** 2) * confidences[objects], kind="stable")
    partners: dict[int, int] = {}
    taken = set()
    for place, label in zip(objects[order].tolist(), labels[order].tolist(), strict=True):
        if place not in partners and label not in taken:
            partners[place] = label
            taken.add(label)
    return partners
