"""What a user would call right and wrong in one image, at one confidence: the matter of the confusion matrix."""

import numpy as np

from boxwright.utils.boxes import Array
from boxwright.utils.data.sources.record import REGULAR
from boxwright.utils.data.split import Labels

MISTAKE_CONFIDENCE = 0.25
MISTAKE_IOU = 0.5
BACKGROUND = -1
OUTCOMES = ("found", "missed", "false", "wrong_class")


def pair_up(classes: Array, truths: Labels, overlaps: Array) -> list[tuple[int, int]]:
    """(true class, predicted class) of every truth and detection. Matches of the right class go first, then by IoU."""
    regular, near = truths.flags == REGULAR, overlaps >= MISTAKE_IOU
    detection, truth = np.nonzero(near & regular)
    order = np.lexsort((-overlaps[detection, truth], classes[detection] != truths.classes[truth]))
    free_detections = dict(enumerate(classes.tolist()))
    free_truths = {number: true_class for number, true_class in enumerate(truths.classes.tolist()) if regular[number]}
    pairs = []
    for found, wanted in zip(detection[order].tolist(), truth[order].tolist(), strict=True):
        if found in free_detections and wanted in free_truths:
            pairs.append((free_truths.pop(wanted), free_detections.pop(found)))
    excused = (near & ~regular & (classes[:, None] == truths.classes)).any(1)
    pairs += [(BACKGROUND, predicted) for number, predicted in free_detections.items() if not excused[number]]
    return pairs + [(true_class, BACKGROUND) for true_class in free_truths.values()]


def outcome(true_class: int, predicted: int) -> int:
    """A pair's place in OUTCOMES."""
    return 0 if true_class == predicted else 1 if predicted == BACKGROUND else 2 if true_class == BACKGROUND else 3
