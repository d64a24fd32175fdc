"""Keeping predicted labels out of a dataset, where they would pass for ground truth."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from boxwright.utils import images
from boxwright.utils.data.sources import paths
from boxwright.utils.errors import InputError
from boxwright.utils.system import ownership

_LABEL_SUFFIXES = (".txt", ".xml")


def require_no_dataset(folder: Path, gets_label: Callable[[str], bool]) -> None:
    """Refuse a folder for label files if it holds somebody's labels, or is where their images' labels are looked for.

    `gets_label` tells whether a label file of that stem will be written.
    """
    for place, names in paths.walk(str(folder)):
        ownership.require_ours(Path(place, name) for name in names if paths.suffix(name) in _LABEL_SUFFIXES)
        for spelling in {Path(os.path.abspath(place)), Path(place).resolve()}:
            for image in _images_labelled_by(spelling, gets_label):
                if not ownership.is_ours(image):
                    raise InputError(
                        f"it is the label folder of {image.parent}, where predictions would pass for ground truth",
                        "Give another --project or --name.",
                        place,
                    )


def _images_labelled_by(folder: Path, gets_label: Callable[[str], bool]) -> Iterator[Path]:
    """The inverse of `paths.label_folders`. A mere neighbour counts only if it shares a name with a label file."""
    for twin in _image_twins(folder):
        for place, names in paths.walk(str(twin)):
            yield from (Path(place, name) for name in names if paths.suffix(name) in images.SUFFIXES)
    for neighbours in (folder, folder.parent):
        names, _ = paths.contents(neighbours)
        for name in names:
            if paths.suffix(name) in images.SUFFIXES and gets_label(Path(name).stem):
                yield neighbours / name


def _image_twins(folder: Path) -> Iterator[Path]:
    """For `a/labels/b`, the folders like `a/images/b`."""
    for labels in (folder, *folder.parents):
        if labels.name in paths.LABEL_FOLDERS:
            _, siblings = paths.contents(labels.parent)
            for sibling in siblings:
                if sibling.lower() in paths.IMAGE_FOLDERS:
                    yield labels.parent / sibling / folder.relative_to(labels)
