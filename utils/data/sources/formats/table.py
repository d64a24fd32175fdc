"""The table of label formats, and which of them a file is in. Nothing outside this folder names a format."""

import os
import re
from pathlib import Path

from boxwright.utils.data.sources import paths
from boxwright.utils.data.sources.formats import coco, voc, yolo
from boxwright.utils.data.sources.formats.kinds import PerImageFormat, WholeSplitFormat
from boxwright.utils.errors import InputError

# Where an image has label files of several formats, the earlier format wins.
FORMATS: list[PerImageFormat | WholeSplitFormat] = [
    yolo.FORMAT,
    voc.FORMAT,
    coco.FORMAT,
]

# An image with such a file is labelled, though no format reads the file. It must not be taken for a background.
UNREAD_SUFFIXES = {".json": "a JSON file for each image (LabelMe, CreateML)"}


def per_image_formats() -> list[PerImageFormat]:
    return [label_format for label_format in FORMATS if isinstance(label_format, PerImageFormat)]


def whole_split_formats() -> list[WholeSplitFormat]:
    return [label_format for label_format in FORMATS if isinstance(label_format, WholeSplitFormat)]


def label_suffixes(in_image_set: bool = False) -> list[str]:
    """The suffixes of the label files that are read, best first. VOC's lists of images prefer VOC's labels."""
    suffixes = [label_format.suffix for label_format in per_image_formats()]
    if in_image_set:
        suffixes.insert(0, voc.FORMAT.suffix)
    return list(dict.fromkeys(suffixes))


def is_numbered(name: str) -> bool:
    """Whether the format of this name has numbers for classes."""
    return any(label_format.numbered for label_format in per_image_formats() if label_format.name == name)


def of_label_file(path: str) -> PerImageFormat:
    """The format of one image's label file. One whose signature matches comes before one that has none."""
    suffix = paths.suffix(path)
    candidates = [label_format for label_format in per_image_formats() if label_format.suffix == suffix]
    for label_format in candidates:
        if label_format.signature and re.search(label_format.signature, paths.ends(Path(path))):
            return label_format
    for label_format in candidates:
        if not label_format.signature:
            return label_format
    what = UNREAD_SUFFIXES.get(suffix, f"this kind of {suffix} file")
    known = ", ".join(label_format.name for label_format in FORMATS)
    raise InputError(f"{what} is not read", f"Export the labels as one of: {known}.")


def recognise(file: Path) -> WholeSplitFormat | None:
    """The format of a file that was come upon, if it labels a whole split."""
    for label_format in whole_split_formats():
        has_name = paths.suffix(file.name) == label_format.suffix
        is_ignored = file.name.startswith(label_format.ignored_prefixes)
        if has_name and not is_ignored and re.search(label_format.signature, paths.ends(file)):
            return label_format
    return None


def of_source(source: Path) -> WholeSplitFormat | None:
    """The format of what was named as a split. It is None for a folder and for a list of images."""
    if source.is_dir():
        return None
    suffix = paths.suffix(source.name)
    if recognised := recognise(source):
        return recognised
    if suffix == ".txt":
        return None
    # The suffix is enough here: the reader will say what is wrong with the file.
    return next((label_format for label_format in whole_split_formats() if label_format.suffix == suffix), None)


def labelled_by(source: Path) -> Path:
    """The one file that labels a folder of images, if one does, else the source itself."""
    for label_format in whole_split_formats():
        for file in label_format.files_for(source) if label_format.files_for else []:
            if os.path.isfile(file):
                return file
    return source
