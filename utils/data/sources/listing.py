"""From the sources of a split (folders, lists of images, files that label it whole) to its images and their labels."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from boxwright.utils import images
from boxwright.utils.data.sources import drawn, label_files, named_images, pairing, paths
from boxwright.utils.data.sources.formats import table
from boxwright.utils.data.sources.record import UNUSABLE, Entry, Finding
from boxwright.utils.data.sources.split_words import split_in
from boxwright.utils.errors import InputError
from boxwright.utils.system import text


def entries(sources: Sequence[Path], roots: Sequence[Path], split: str) -> Iterator[Entry | Finding]:
    """The images of a split in the order of their paths, and what is found out on the way. No image is opened."""
    for source in sources:
        if source.is_dir():
            yield from _folder(source, roots)
        elif label_format := table.of_source(source):
            yield from label_files.entries(source, label_format, roots, split)
        elif "ImageSets" in source.parts[-3:-1]:
            yield from _image_set(source)
        else:
            yield from _list_file(source, roots)


def _folder(source: Path, roots: Sequence[Path]) -> Iterator[Entry | Finding]:
    """Label files with their images' names come first. Labels of other kinds are often the same ones, unconverted."""
    rest = _paired(source)
    seen: list[Entry | Finding] = []
    for item in rest:
        seen.append(item)
        if isinstance(item, Entry) and item.label and not item.label.lower().endswith(table.image_naming_suffixes()):
            return itertools.chain(seen, rest)
    has_labels = any(isinstance(item, Entry) and item.label for item in seen)
    if not has_labels and (box_table := label_files.table_for(source, roots)):
        return label_files.looked_up(seen, box_table, is_own=source in box_table.parents)
    labels = named_images.label_files(source)
    is_part_of_split = not split_in(Path(source.name)) and any(root in source.parents for root in roots)
    if not has_labels and not labels and is_part_of_split:  # as in train/pictures, beside train/json
        return named_images.completed(seen, named_images.label_files(source.parent), only_listed=True)
    return named_images.completed(seen, labels)


def _paired(source: Path) -> Iterator[Entry | Finding]:
    for folder, names in paths.walk(str(source)):
        image_names = []
        for name in names:
            if paths.is_image(name):
                image_names.append(name)
            elif paths.suffix(name) in images.UNSUPPORTED_SUFFIXES:
                yield Finding("unsupported", os.path.join(folder, name))
        if image_names and drawn.is_inside(folder, source):
            yield Finding("drawn", folder)
        elif image_names:
            yield from pairing.pair(folder, image_names)


def _list_file(source: Path, roots: Sequence[Path]) -> Iterator[Entry | Finding]:
    locate = paths.ImageLocator([source.parent, *roots, source.parent / "images"])
    image_paths = []
    for number, line in text.read_lines(source):
        written = line.strip("\"'")
        if paths.suffix(written) in images.UNSUPPORTED_SUFFIXES:
            yield Finding("unsupported", str(source), number, written)
        elif paths.is_image(written):
            image, moved = locate(written)
            image_paths.append(image)
            if moved:
                yield Finding("moved", str(source), number, f"{written} is read as {image}")
        elif not line.startswith("#"):
            cause = f"'{line[:80]}' is not the path of an image"
            raise text.misnamed(source) or InputError(cause, "List one image a line.", source, number)
    yield from pairing.pair_all(image_paths)


def _image_set(source: Path) -> Iterator[Entry | Finding]:
    """A list of stems under `ImageSets/`, whose images are in `JPEGImages/` and whose labels are in `Annotations/`."""
    root = next(folder.parent for folder in source.parents if folder.name == "ImageSets")
    images_by_stem = _images_by_stem(root)
    image_paths = []
    for number, line in text.read_lines(source):
        stem = text.normal(line.replace("\\", "/"))
        without_suffix = stem.rpartition(".")[0]
        if folder_and_name := images_by_stem.get(stem) or images_by_stem.get(without_suffix):
            image_paths.append(os.path.join(*folder_and_name))
        else:
            yield Finding(UNUSABLE, str(source), number, f"no image named '{line[:80]}' is in {root / 'JPEGImages'}.")
    yield from pairing.pair_all(image_paths, table.label_suffixes(in_image_set=True))


def _images_by_stem(root: Path) -> dict[str, tuple[str, str]]:
    """The folder and name of each image, by its path under `JPEGImages/` or the like, without the suffix."""
    found = {}
    tops = [root / name for name in paths.contents(root).folders if name.lower() in paths.IMAGE_FOLDERS]
    for top in tops:
        for folder, names in paths.walk(str(top)):
            prefix = "".join(f"{part}/" for part in Path(folder).relative_to(top).parts)
            for name in filter(paths.is_image, names):
                found[text.normal(prefix + name.rpartition(".")[0])] = folder, name
    return found
