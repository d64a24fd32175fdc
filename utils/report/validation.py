"""The reports of a validation: the table on the console, and the files."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.utils.boxes import Detections
from boxwright.utils.data.samples.batches import Batch, ValidationBatches
from boxwright.utils.evaluation.metrics import CONFIDENCES, Metrics
from boxwright.utils.evaluation.mistakes import MISTAKE_CONFIDENCE, OUTCOMES
from boxwright.utils.report import drawing, plots, tables
from boxwright.utils.system import console, files

WORST_IMAGES = 16
_MOST_CLASSES = 50
_COLUMNS = {"precision": "precision", "recall": "recall", "map50": "mAP50", "map": "mAP50-95"}


def number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def show(metrics: Metrics, every_class: bool = False) -> None:
    summary = metrics.summary()
    classes = {name: row for name, row in summary["per_class"].items() if row["boxes"]}
    listed = list(classes.items()) if every_class or 1 < len(classes) <= _MOST_CLASSES else []
    rows = [
        (name, row["images"], row["boxes"], *(number(row[key]) for key in _COLUMNS))
        for name, row in [("all", summary), *listed]
    ]
    console.table([("class", "images", "boxes", *_COLUMNS.values()), *rows], ">")
    if metrics.map is None:
        console.notice("this split has no labels, so mAP is unavailable.")
    else:
        console.say(f"  Precision and recall are at confidence {summary['best_f1_confidence']:g}, where F1 is best.")
    if metrics.crowded_images:
        console.notice(
            f"more than {metrics.cap} objects of one class are in {console.count(metrics.crowded_images, 'image')}. "
            "COCO's mAP counts only that "
            "many detections, so it understates this model. Raise the limit with --metric-cap."
        )


def write(folder: Path, metrics: Metrics, batches: ValidationBatches) -> None:
    files.write_json(folder / "metrics.json", metrics.summary() | {"milliseconds_an_image": metrics.milliseconds})
    split = batches.store.split
    tables.write_csv(
        folder / "images.csv",
        ("image", *OUTCOMES),
        ((split.path(image), *metrics.outcomes[image]) for image in _worst_first(metrics)),
    )
    tables.write_csv(
        folder / "thresholds.csv",
        ("class", "confidence", "precision", "recall", "false_per_image"),
        _thresholds(metrics),
    )


def draw(
    folder: Path, metrics: Metrics, batches: ValidationBatches, detect: Callable[[Batch], list[Detections]]
) -> None:
    """The plots, the first batch, and the worst images with their labels on the left and predictions on the right."""

    def tiles(batch: Batch) -> Iterator[tuple[Any, Any]]:
        for pixels, (image,), found in zip(batch.images.numpy(), batch.sources, detect(batch), strict=True):
            found, placement = found.select(found.scores >= MISTAKE_CONFIDENCE), batches.placement(image)
            labels = batches.store.split.labels(image).trainable
            truths = drawing.as_detections(placement.to_canvas(labels.boxes), labels.classes, metrics.names)
            yield (
                drawing.Panel(pixels, truths),
                drawing.Panel(
                    pixels, Detections(placement.to_canvas(found.boxes), found.scores, found.classes, found.names), True
                ),
            )

    if metrics.truths.any():
        plots.curves(folder, metrics)
        plots.confusion(folder / "confusion_matrix.png", metrics)
    truths, predictions = zip(*tiles(batches.gather(batches.members(0)[: drawing.SHEET_IMAGES])), strict=True)
    drawing.write_sheet(folder / "val_batch0_labels.jpg", truths)
    drawing.write_sheet(folder / "val_batch0_pred.jpg", predictions)
    for earlier in (folder / "worst").glob("[0-9][0-9]_*.jpg"):
        earlier.unlink()
    for rank, image in enumerate(_worst_first(metrics)[:WORST_IMAGES].tolist(), 1):
        if metrics.outcomes[image, 1:].any():
            name = f"{rank:02}_{Path(batches.store.split.path(image)).stem[:60]}.jpg"
            drawing.write_sheet(folder / "worst" / name, next(tiles(batches.gather([image]))))


def _worst_first(metrics: Metrics) -> Any:
    return np.argsort(-metrics.outcomes[:, 1:].sum(1), kind="stable")


def _thresholds(metrics: Metrics) -> Iterator[tuple[Any, ...]]:
    """Every twentieth of confidence, for all classes pooled and then for each."""
    true, false = metrics.true_by_confidence, metrics.false_by_confidence
    for name, hits, misses, truths in [
        ("all", true.sum(0), false.sum(0), metrics.truths.sum()),
        *zip(metrics.names, true, false, metrics.truths, strict=True),
    ]:
        for at in range(50, len(CONFIDENCES) - 1, 50):
            detected = hits[at] + misses[at]
            yield (
                name,
                CONFIDENCES[at],
                hits[at] / detected if detected else None,
                hits[at] / truths if truths else None,
                misses[at] / len(metrics.outcomes),
            )
