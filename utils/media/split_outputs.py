"""Writing a split's detections as they come: COCO's result file, and YOLO label files."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.utils.boxes import Detections
from boxwright.utils.data.split import Split
from boxwright.utils.media.names import output_stems
from boxwright.utils.report import tables
from boxwright.utils.system import files

OnImage = Callable[[int, Detections], None]


@contextmanager
def coco_results(path: Path, split: Split, category_ids: dict[str, Any]) -> Iterator[OnImage]:
    """Write detections in COCO's result format as they come."""
    with files.atomic(path) as file:

        def write(image: int, found: Detections) -> None:
            boxes = (
                np.column_stack([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]])
                .astype(float)
                .round(3)
                .tolist()
            )
            for box, score, name in zip(boxes, found.scores.tolist(), found.names, strict=True):
                row = {
                    "image_id": split.image_id(image),
                    "category_id": category_ids[name],
                    "bbox": box,
                    "score": round(score, 8),
                }
                file.write((b",\n" if file.tell() > 1 else b"") + json.dumps(row).encode())

        file.write(b"[")
        yield write
        file.write(b"]\n")


def label_files(folder: Path, split: Split, names: Sequence[str], confidences: bool) -> OnImage:
    tables.write_class_names(folder, names)
    stems = output_stems([split.path(image) for image in range(len(split))])
    return lambda image, found: tables.write_labels(
        folder / f"{stems[split.path(image)]}.txt", found, split.size(image), confidences
    )
