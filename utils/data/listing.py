"""From the sources of a split (folders, list files, VOC image sets, COCO files) to its images and their labels."""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import images, text
from ..errors import InputError
from . import paths
from .formats import coco
from .record import UNUSABLE, Entry, Finding

_NOT_LABELS = re.compile(r"_?(classes|labels|readme.*|license|notes|train|val|valid|test|trainval)\.txt", re.IGNORECASE)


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


def label_files(image_folder: str | Path, suffixes: Sequence[str] = (".txt", ".xml")) -> dict[str, tuple[str, str]]:
    """The label files that may belong to a folder of images, as (folder, name) by stem. The likeliest one wins."""
    found = {}
    for folder in reversed(paths.label_folders(image_folder)):
        for name in reversed(paths.contents(folder)[0]):
            if name[-4:].lower() in suffixes:
                found[text.normal(name[:-4])] = folder, name
    return found


def _label_key(name: str, labels: dict[str, tuple[str, str]]) -> str | None:
    """`a.jpg` is labelled by `a.txt`, or as some tools have it, by `a.jpg.txt`."""
    name = text.normal(name)
    stem = name.rpartition(".")[0]
    return stem if stem in labels else name if name in labels else None


def _entry(image: str, label: tuple[str, str] | None) -> Entry:
    return Entry(image, f"{label[0]}{os.sep}{label[1]}" if label else "")


def _folder(source: Path) -> Iterator[Entry | Finding]:
    for folder, names in paths.walk(str(source)):
        pictures = [name for name in names if paths.suffix(name) in images.SUFFIXES]
        unsupported = [name for name in names if paths.suffix(name) in images.UNSUPPORTED_SUFFIXES]
        yield from (Finding("unsupported", os.path.join(folder, name)) for name in unsupported)
        labels = label_files(folder) if pictures else {}
        owners: dict[str, str] = {}
        for name in pictures:
            key, image = _label_key(name, labels), f"{folder}{os.sep}{name}"
            if key is not None and owners.setdefault(key, name) != name:
                yield Finding("shared_label", image, 0, f"so does {owners[key]}")
            yield _entry(image, None if key is None else labels[key])
        for key in sorted(labels.keys() - owners.keys()):
            if not _NOT_LABELS.fullmatch(labels[key][1]):
                yield Finding("no_image", os.path.join(*labels[key]))


def _list_file(source: Path, roots: Sequence[Path]) -> Iterator[Entry | Finding]:
    locate = paths.ImageLocator([source.parent, *roots, source.parent / "images"])
    listed = []
    for number, line in text.read_lines(source):
        written = line.strip("\"'")
        if paths.suffix(written) in images.UNSUPPORTED_SUFFIXES:
            yield Finding("unsupported", str(source), number, written)
        elif paths.suffix(written) in images.SUFFIXES:
            image, moved = locate(written)
            listed.append(image)
            if moved:
                yield Finding("moved", str(source), number, f"{written} is read as {image}")
        elif not line.startswith("#"):
            raise InputError(f"'{line[:80]}' is not the path of an image", "List one image a line.", source, number)
    labels_of = functools.lru_cache(maxsize=16)(label_files)
    previous = Entry("")
    for image in sorted(listed):
        folder, _, name = image.rpartition(os.sep)
        key = _label_key(name, labels := labels_of(folder))
        entry = _entry(image, None if key is None else labels[key])
        if entry.label and entry.label == previous.label and image != previous.image:
            yield Finding("shared_label", image, 0, f"so does {previous.image}")
        yield (previous := entry)


def _image_set(source: Path) -> Iterator[Entry | Finding]:
    """A list of stems under `ImageSets/`, whose images are in `JPEGImages/` and whose labels are in `Annotations/`."""
    root = next(folder.parent for folder in source.parents if folder.name == "ImageSets")
    pictures: dict[str, tuple[str, str]] = {}
    for top in (name for name in paths.contents(root)[1] if name.lower() in paths.IMAGE_FOLDERS):
        for folder, names in paths.walk(str(root / top)):
            prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root / top).parts)
            pictures |= {
                text.normal(prefix + name.rpartition(".")[0]): (folder, name)
                for name in names
                if paths.suffix(name) in images.SUFFIXES
            }
    listed = []
    for number, line in text.read_lines(source):
        stem = text.normal(line.replace("\\", "/"))
        if picture := pictures.get(stem) or pictures.get(stem.rpartition(".")[0]):
            listed.append(picture)
        else:
            yield Finding(UNUSABLE, str(source), number, f"no image named '{line[:80]}' is in {root / 'JPEGImages'}.")
    labels_of = functools.lru_cache(maxsize=16)(lambda folder: label_files(folder, [".xml"]) or label_files(folder))
    for folder, name in sorted(listed):
        key = _label_key(name, labels := labels_of(folder))
        yield _entry(os.path.join(folder, name), None if key is None else labels[key])
