"""Telling the pictures that our commands draw from data. A model trained on painted boxes learns the paint."""

import functools
import os
from pathlib import Path

from boxwright.utils.data.sources import paths
from boxwright.utils.system.ownership import LEDGER, Ledger

# An output folder of release 56a8097 has no ledger, and is known by what only such commands write.
_SIGNS = (LEDGER, "train_batch0.jpg", "val_batch0_pred.jpg")
_DETECTIONS_HEADER = b"source,frame,time,class,confidence"
_MOST_LEVELS = 3  # between an output folder and the pictures in it
_SAMPLE = 64  # images of a folder that are looked up in a ledger


def output_folder_of(image_folder: str | Path) -> Path | None:
    """The output folder of ours in which the images of this folder were drawn, if they were."""
    folder = Path(image_folder)
    for output_folder in [folder, *folder.parents][: _MOST_LEVELS + 1]:
        if is_output_folder(output_folder):
            return output_folder if _were_drawn(folder, output_folder) else None
    return None


def is_inside(image_folder: str | Path, top: Path) -> bool:
    """Whether these are drawn pictures, in an output folder that was put somewhere under `top`."""
    output_folder = output_folder_of(image_folder)
    return output_folder is not None and top in output_folder.parents


def is_output_folder(folder: Path) -> bool:
    has_sign = any(os.path.exists(os.path.join(folder, name)) for name in _SIGNS)
    is_where_detect_writes = folder.parts[-3:-1] == ("runs", "detect")
    return has_sign or is_where_detect_writes or _DETECTIONS_HEADER in paths.ends(folder / "predictions.csv")


def _were_drawn(folder: Path, output_folder: Path) -> bool:
    """Crops are not painted. Nor are the originals that a user keeps beside predicted labels."""
    inner_parts = folder.relative_to(output_folder).parts
    top = inner_parts[0] if inner_parts else ""
    if top == "crops":
        return False
    ledger_file = output_folder / LEDGER
    if os.path.isfile(ledger_file) and ledger_file.stat().st_size:
        ledger = _read_ledger(output_folder, ledger_file.stat().st_mtime_ns)
        names = [name for name in paths.contents(folder).files if paths.is_image(name)]
        return any(ledger.lists(folder / name) for name in names[:_SAMPLE])
    # Where detect.py itself made `images`, by mirroring its source's tree, `labels` mirrors that tree too.
    return top.lower() not in paths.IMAGE_FOLDERS or os.path.isdir(output_folder / "labels" / top)


@functools.lru_cache(maxsize=1)
def _read_ledger(output_folder: Path, modified: int) -> Ledger:
    """One reading serves all subfolders, until the time of modification changes."""
    return Ledger(output_folder)
