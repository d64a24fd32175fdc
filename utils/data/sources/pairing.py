"""Giving each image of a folder its label file."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from boxwright.utils.data.sources import paths
from boxwright.utils.data.sources.formats import table
from boxwright.utils.data.sources.record import Entry, Finding
from boxwright.utils.system import text

_NOT_LABELS = re.compile(r"(?i)_?(labelmap|classes|labels|readme.*|license|notes|train|val|valid|test|trainval)\.txt")


class LabelFile(NamedTuple):
    """A path in two parts, so that a million files share one string for their folder."""

    folder: str
    name: str

    @property
    def path(self) -> str:
        return f"{self.folder}{os.sep}{self.name}"


def label_files(image_folder: str | Path, suffixes: Sequence[str] = ()) -> dict[str, LabelFile]:
    """The label files that may belong to a folder of images, by stem. Case counts only where it tells two apart.

    Of several files for one image, the first that is not empty wins: by the order of `suffixes`, then of the folders.
    """
    suffixes = suffixes or table.label_suffixes()
    names_by_folder = {folder: paths.contents(folder).files for folder in paths.label_folders(image_folder)}
    found: dict[str, LabelFile] = {}
    for suffix, folder in itertools.product(suffixes, names_by_folder):
        for name in names_by_folder[folder]:
            if not name.lower().endswith(suffix):
                continue
            stem = text.normal(name[: -len(suffix)])
            if stem not in found or (suffix not in table.SHARED_SUFFIXES and _is_empty(found[stem].path)):
                found[stem] = LabelFile(folder, name)
    folded = {stem.casefold(): file for stem, file in found.items()}
    return folded if len(folded) == len(found) else found


def pair(folder: str, image_names: Iterable[str], suffixes: Sequence[str] = ()) -> Iterator[Entry | Finding]:
    """Some images of one folder, in order, each with its label file. Then the label files of no image at all."""
    labels = label_files(folder, suffixes)
    owners: dict[str, str] = {}  # the first image of each label file
    for name in image_names:
        image = f"{folder}{os.sep}{name}"
        stem = _label_stem(name, labels)
        if stem is None:
            yield Entry(image)
            continue
        owner = owners.setdefault(stem, name)
        if owner != name:
            yield Finding("shared_label", image, detail=f"so does {owner}")
        yield Entry(image, labels[stem].path)

    if len(owners) < len(labels):
        # The folder may hold the images of other splits too.
        owned = {_label_stem(name, labels) for name in paths.contents(folder).files if paths.is_image(name)}
        for stem in sorted(labels.keys() - owned - owners.keys()):
            if _is_one_images_label(labels[stem]):
                yield Finding("no_image", labels[stem].path)


def pair_all(image_paths: list[str], suffixes: Sequence[str] = ()) -> Iterator[Entry | Finding]:
    """Images of any folders, folder by folder."""
    image_paths.sort(key=lambda path: os.path.dirname(path) + "\0" + path)
    for folder, group in itertools.groupby(image_paths, os.path.dirname):
        yield from pair(folder, map(os.path.basename, group), suffixes)


def has_labels(folder: Path) -> bool:
    """Whether an image of this folder has a label file of its own."""
    names = filter(paths.is_image, paths.contents(folder).files)
    return any(isinstance(item, Entry) and item.label for item in pair(str(folder), names))


def _is_empty(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) == 0


def _label_stem(image_name: str, labels: dict[str, LabelFile]) -> str | None:
    """`a.jpg` is labelled by `a.txt`, or as some tools have it, by `a.jpg.txt`."""
    name = text.normal(image_name)
    stem = name.rpartition(".")[0]
    if stem in labels:
        return stem
    return next((other for other in (stem.casefold(), name, name.casefold()) if other in labels), None)


def _is_one_images_label(file: LabelFile) -> bool:
    is_readable = table.recognise_label_file(file.path) is not None
    return is_readable and not _NOT_LABELS.fullmatch(file.name) and not table.recognise(Path(file.path))
