"""From the sources of a split (folders, lists of images, files that label it whole) to its images and their labels."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from boxwright.utils import images
from boxwright.utils.data.sources import pairing, paths
from boxwright.utils.data.sources.formats import table
from boxwright.utils.data.sources.formats.kinds import WholeSplitFormat
from boxwright.utils.data.sources.record import UNUSABLE, Entry, Finding
from boxwright.utils.errors import InputError, blame
from boxwright.utils.system import text


def entries(sources: Sequence[Path], roots: Sequence[Path]) -> Iterator[Entry | Finding]:
    """The images of a split in the order of their paths, and what is found out on the way. No image is opened."""
    for source in sources:
        if source.is_dir():
            yield from _folder(source)
        elif label_format := table.of_source(source):
            yield from _label_file(source, label_format, roots)
        elif "ImageSets" in source.parts[-3:-1]:
            yield from _image_set(source)
        else:
            yield from _list_file(source, roots)


def _folder(source: Path) -> Iterator[Entry | Finding]:
    for folder, names in paths.walk(str(source)):
        image_names = []
        for name in names:
            if paths.is_image(name):
                image_names.append(name)
            elif paths.suffix(name) in images.UNSUPPORTED_SUFFIXES:
                yield Finding("unsupported", os.path.join(folder, name))
        if image_names:
            yield from pairing.pair(folder, image_names)


def _label_file(source: Path, label_format: WholeSplitFormat, roots: Sequence[Path]) -> Iterator[Entry | Finding]:
    """A file that names the images of a whole split, and holds their boxes."""
    locate = paths.ImageLocator([*_usual_image_folders(source), *roots])
    label = str(source)
    with blame(source):
        for item in label_format.read(source):
            if isinstance(item, Finding):
                yield item
            else:
                image, _ = locate(item.image)
                yield item._replace(image=image, label=label, boxes=item.boxes or [], format=label_format.name)


def _usual_image_folders(label_file: Path) -> list[Path]:
    """Where COCO's own layout, YOLOv5's, CVAT's and Roboflow's keep the images of a split's label file."""
    split = label_file.stem.removeprefix("instances_")
    inner_folders = (split, f"images/{split}", f"{split}/images", "", "images", "data")
    return [base / inner for inner in inner_folders for base in (label_file.parent, label_file.parent.parent)]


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
            raise InputError(f"'{line[:80]}' is not the path of an image", "List one image a line.", source, number)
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
