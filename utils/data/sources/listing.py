"""From the sources of a split (folders, lists of images, files that label it whole) to its images and their labels."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from boxwright.utils import images
from boxwright.utils.data.sources import discover, drawn, pairing, paths
from boxwright.utils.data.sources.formats import table
from boxwright.utils.data.sources.formats.kinds import WholeSplitFormat
from boxwright.utils.data.sources.record import UNUSABLE, Entry, Finding
from boxwright.utils.errors import InputError, blame
from boxwright.utils.system import console, text

_SAMPLE = 64  # images by which the folder of a label file's images is told
_SEARCH_DEPTH = 2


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
        if image_names and drawn.is_inside(folder, source):
            yield Finding("drawn", folder)
        elif image_names:
            yield from pairing.pair(folder, image_names)


def _label_file(source: Path, label_format: WholeSplitFormat, roots: Sequence[Path]) -> Iterator[Entry | Finding]:
    """A file that names the images of a whole split, and holds their boxes."""
    label = str(source)
    with blame(source), text.naming_true_content(source):
        items = iter(label_format.read(source))
        first_items = list(itertools.islice(items, _SAMPLE))
        sample = [item.image for item in first_items if isinstance(item, Entry)]
        folders = [*_usual_image_folders(source), *roots]
        is_elsewhere = bool(sample) and not any(paths.locate(written, folders) for written in sample)
        if is_elsewhere and (folder := _folder_with(sample, source, roots)):
            yield Finding("moved", label, detail=f"its images are read from {folder}")
            folders.insert(0, folder)

        locate = paths.ImageLocator(folders)
        for item in itertools.chain(first_items, items):
            if isinstance(item, Finding):
                yield item
            elif not paths.can_be_path(item.image):
                yield Finding(UNUSABLE, label, detail=f"{item.image!a} is not the name of a file. Correct it.")
            else:
                image, _ = locate(item.image)
                yield item._replace(image=image, label=label, boxes=item.boxes or [], format=label_format.name)


def _folder_with(sample: list[str], label_file: Path, roots: Sequence[Path]) -> Path | None:
    """The folder near a label file that has the most of these images. Of equals, the one named for the same split."""
    tops = [label_file.parent, *(root for root in roots if root in label_file.parents)]
    if label_file.parent.name in paths.LABEL_FOLDERS:
        tops.append(label_file.parent.parent)
    nearby = dict.fromkeys(folder for top in tops for folder in paths.subfolders(top, _SEARCH_DEPTH))
    counts = {}
    for folder in nearby:
        count = sum(paths.locate(written, [folder], or_here=False) is not None for written in sample)
        if count and not drawn.output_folder_of(folder):
            counts[folder] = count
    best = [folder for folder in counts if counts[folder] == max(counts.values())]
    split = discover.split_in(Path(label_file.name))
    best = [folder for folder in best if discover.split_in(Path(*folder.parts[-2:])) == split] or best
    # With `x/a.jpg` written, a folder and its `x` are the same find.
    best = [folder for folder in best if folder.parent not in best]
    if len(best) > 1:
        cause = f"its images could be those in any of {console.listing(best)}"
        raise InputError(cause, f"Move the right folder to {label_file.with_suffix('')}.")
    return best[0] if best else None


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
