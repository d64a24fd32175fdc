"""From the sources of a split (folders, list files, VOC image sets, COCO files) to its images and their labels."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from boxwright.utils import images
from boxwright.utils.data.sources import paths
from boxwright.utils.data.sources.formats import coco
from boxwright.utils.data.sources.record import UNUSABLE, Entry, Finding
from boxwright.utils.errors import InputError
from boxwright.utils.system import text

Place = tuple[str, str]  # a folder and a name in it
_LABEL_SUFFIXES = (".txt", ".xml", ".json")  # the last is there to be refused, and not taken for a background
_NOT_LABELS = re.compile(
    r".*\.json|_?(labelmap|classes|labels|readme.*|license|notes|train|val|valid|test|trainval)\.txt", re.IGNORECASE
)


def format_name(source: Path) -> str:
    if source.is_dir():
        return "folder"
    if paths.suffix(source.name) == ".json":
        return "COCO JSON"
    return "VOC image set" if "ImageSets" in source.parts[-3:-1] else "list file"


def entries(sources: Sequence[Path], roots: Sequence[Path]) -> Iterator[Entry | Finding]:
    """The images of a split in the order of their paths, and what is found out on the way. No image is opened."""
    for source in sources:
        match format_name(source):
            case "folder":
                yield from _folder(source)
            case "COCO JSON":
                yield from coco.Annotations(source).entries(roots)
            case "VOC image set":
                yield from _image_set(source)
            case _:
                yield from _list_file(source, roots)


def label_files(image_folder: str | Path, suffixes: Sequence[str] = _LABEL_SUFFIXES) -> dict[str, Place]:
    """The label files that may belong to a folder of images, by stem. Case counts only where it tells two apart.

    Of several files for one image, the first that is not empty wins: by the order of `suffixes`, then of the folders.
    """
    found: dict[str, Place] = {}
    listings = [(folder, paths.contents(folder)[0]) for folder in paths.label_folders(image_folder)]
    for suffix, (folder, names) in itertools.product(suffixes, listings):
        for name in (name for name in names if name.lower().endswith(suffix)):
            stem = text.normal(name[: -len(suffix)])
            if stem not in found or (suffix != ".json" and _is_empty(found[stem])):
                found[stem] = folder, name
    folded = {stem.casefold(): place for stem, place in found.items()}
    return folded if len(folded) == len(found) else found


def _is_empty(place: Place) -> bool:
    return os.path.isfile(path := os.path.join(*place)) and not os.path.getsize(path)


def _label_key(name: str, labels: dict[str, Place]) -> str | None:
    """`a.jpg` is labelled by `a.txt`, or as some tools have it, by `a.jpg.txt`."""
    name = text.normal(name)
    if (stem := name.rpartition(".")[0]) in labels:
        return stem
    return next((key for key in (stem.casefold(), name, name.casefold()) if key in labels), None)


def _pair(folder: str, pictures: Iterable[str], labels: dict[str, Place]) -> Iterator[Entry | Finding]:
    """Some images of one folder, in order, each with its label file. Then the label files of no image at all."""
    owners: dict[str, str] = {}
    for name in pictures:
        key, image = _label_key(name, labels), f"{folder}{os.sep}{name}"
        if key is not None and owners.setdefault(key, name) != name:
            yield Finding("shared_label", image, 0, f"so does {owners[key]}")
        yield Entry(image, "" if key is None else os.sep.join(labels[key]))
    if len(owners) < len(labels):
        # The folder may hold the images of other splits too.
        owned = {_label_key(name, labels) for name in filter(_is_picture, paths.contents(folder)[0])}
        unowned = sorted(key for key in labels if key not in owned and key not in owners)
        strays = (labels[key] for key in unowned if not _NOT_LABELS.fullmatch(labels[key][1]))
        yield from (Finding("no_image", os.sep.join(place)) for place in strays)


def _pair_all(listed: list[str], suffixes: Sequence[str] = _LABEL_SUFFIXES) -> Iterator[Entry | Finding]:
    listed.sort(key=lambda path: os.path.dirname(path) + "\0" + path)
    for folder, group in itertools.groupby(listed, os.path.dirname):
        yield from _pair(folder, map(os.path.basename, group), label_files(folder, suffixes))


def _is_picture(name: str) -> bool:
    return paths.suffix(name) in images.SUFFIXES


def _folder(source: Path) -> Iterator[Entry | Finding]:
    for folder, names in paths.walk(str(source)):
        pictures = []
        for name in names:
            if _is_picture(name):
                pictures.append(name)
            elif paths.suffix(name) in images.UNSUPPORTED_SUFFIXES:
                yield Finding("unsupported", os.path.join(folder, name))
        if pictures:
            yield from _pair(folder, pictures, label_files(folder))


def _list_file(source: Path, roots: Sequence[Path]) -> Iterator[Entry | Finding]:
    locate = paths.ImageLocator([source.parent, *roots, source.parent / "images"])
    listed = []
    for number, line in text.read_lines(source):
        written = line.strip("\"'")
        if paths.suffix(written) in images.UNSUPPORTED_SUFFIXES:
            yield Finding("unsupported", str(source), number, written)
        elif _is_picture(written):
            image, moved = locate(written)
            listed.append(image)
            if moved:
                yield Finding("moved", str(source), number, f"{written} is read as {image}")
        elif not line.startswith("#"):
            raise InputError(f"'{line[:80]}' is not the path of an image", "List one image a line.", source, number)
    yield from _pair_all(listed)


def _image_set(source: Path) -> Iterator[Entry | Finding]:
    """A list of stems under `ImageSets/`, whose images are in `JPEGImages/` and whose labels are in `Annotations/`."""
    root = next(folder.parent for folder in source.parents if folder.name == "ImageSets")
    pictures: dict[str, Place] = {}
    for top in (name for name in paths.contents(root)[1] if name.lower() in paths.IMAGE_FOLDERS):
        for folder, names in paths.walk(str(root / top)):
            prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root / top).parts)
            pictures |= {
                text.normal(prefix + name.rpartition(".")[0]): (folder, name) for name in names if _is_picture(name)
            }
    listed = []
    for number, line in text.read_lines(source):
        stem = text.normal(line.replace("\\", "/"))
        if picture := pictures.get(stem) or pictures.get(stem.rpartition(".")[0]):
            listed.append(os.path.join(*picture))
        else:
            yield Finding(UNUSABLE, str(source), number, f"no image named '{line[:80]}' is in {root / 'JPEGImages'}.")
    yield from _pair_all(listed, (".xml", ".txt"))
