"""Telling the pictures that our commands draw from data. A model trained on painted boxes learns the paint."""

import os
from pathlib import Path

from boxwright.utils.data.sources import paths

# Every output folder has the first. Those of release 56a8097 are known by what only our commands write.
_SIGNS = (".boxwright", "train_batch0.jpg", "val_batch0_pred.jpg")
_DETECTIONS_HEADER = b"source,frame,time,class,confidence"
_MOST_LEVELS = 3  # between an output folder and the pictures in it


def output_folder_of(image_folder: str | Path) -> Path | None:
    """The output folder of ours in which the images of this folder were drawn, if they were."""
    folder = Path(image_folder)
    for output_folder in [folder, *folder.parents][: _MOST_LEVELS + 1]:
        if _is_output_folder(output_folder):
            inner_parts = folder.relative_to(output_folder).parts
            return None if inner_parts and _is_unpainted(output_folder, inner_parts[0]) else output_folder
    return None


def is_inside(image_folder: str | Path, top: Path) -> bool:
    """Whether these are drawn pictures, in an output folder that was put somewhere under `top`."""
    output_folder = output_folder_of(image_folder)
    return output_folder is not None and top in output_folder.parents


def _is_output_folder(folder: Path) -> bool:
    has_sign = any(os.path.exists(os.path.join(folder, name)) for name in _SIGNS)
    is_where_detect_writes = folder.parts[-3:-1] == ("runs", "detect")
    return has_sign or is_where_detect_writes or _DETECTIONS_HEADER in paths.ends(folder / "predictions.csv")


def _is_unpainted(output_folder: Path, name: str) -> bool:
    """Crops are not painted. Nor is an `images` that a user keeps beside predicted labels.

    Where detect.py itself made `images`, by mirroring its source's tree, `labels` mirrors that tree too.
    """
    is_mirrored = os.path.isdir(output_folder / "labels" / name)
    return name == "crops" or (name.lower() in paths.IMAGE_FOLDERS and not is_mirrored)
