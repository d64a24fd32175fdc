"""Writing a split's detections as they come: COCO's result file, and YOLO label files."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.utils.boxes import Detections
from boxwright.utils.data.split import Split
from boxwright.utils.media.label_folder import require_no_dataset
from boxwright.utils.media.names import output_stems
from boxwright.utils.report import tables
from boxwright.utils.system import files, ownership

OnImage = Callable[[int, Detections], None]


@contextmanager
def coco_results(path: Path, split: Split, category_ids: dict[str, Any]) -> Iterator[OnImage]:
    """Write detections in COCO's result format as they come."""
    with ownership.unclaimed_if_refused(path.parent):
        ownership.require_ours([path])
    with files.atomic(path, required=True) as file:
        separator = b""

        def write(image: int, found: Detections) -> None:
            nonlocal separator
            for row in _coco_rows(found, split.image_id(image), category_ids):
                file.write(separator + json.dumps(row).encode())
                separator = b",\n"

        file.write(b"[")
        yield write
        file.write(b"]\n")


def _coco_rows(found: Detections, image_id: Any, category_ids: dict[str, Any]) -> Iterator[dict[str, Any]]:
    top_left, bottom_right = found.boxes[:, :2], found.boxes[:, 2:]
    boxes = np.column_stack([top_left, bottom_right - top_left]).astype(float).round(3)
    for box, score, name in zip(boxes.tolist(), found.scores.tolist(), found.names, strict=True):
        yield {"image_id": image_id, "category_id": category_ids[name], "bbox": box, "score": round(score, 8)}


def label_files(folder: Path, split: Split, names: Sequence[str], confidences: bool) -> OnImage:
    """Write `classes.txt` now, and each image's detections as a label file when they come."""
    stems = output_stems([split.path(image) for image in range(len(split))])
    label_stems = set(stems.values())
    with ownership.unclaimed_if_refused(folder.parent):
        require_no_dataset(folder, lambda stem: stem in label_stems)
    tables.write_class_names(folder, names)

    def write(image: int, found: Detections) -> None:
        stem = stems[split.path(image)]
        tables.write_labels(folder / f"{stem}.txt", found, split.size(image), confidences)

    return write
