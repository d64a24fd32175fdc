"""Files that label many images: which images they mean, and which of them belong to a split."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from boxwright.utils import images
from boxwright.utils.data.sources import drawn, paths
from boxwright.utils.data.sources.formats import table
from boxwright.utils.data.sources.formats.kinds import WholeSplitFormat
from boxwright.utils.data.sources.record import UNUSABLE, Entry, Finding
from boxwright.utils.data.sources.split_words import SPLITS, split_in
from boxwright.utils.errors import InputError, blame
from boxwright.utils.system import console, text

_SAMPLE = 64  # images by which the folder of a label file's images is told
_SEARCH_DEPTH = 2
_ADDED_SUFFIXES = ["", *sorted(images.SUFFIXES), *sorted(map(str.upper, images.SUFFIXES))]


def entries(
    source: Path, label_format: WholeSplitFormat, roots: Sequence[Path], split: str
) -> Iterator[Entry | Finding]:
    """The images that a file names, with their boxes. If it holds several splits, those of `split`."""
    label = str(source)
    with blame(source), text.naming_true_content(source):
        items = _of_split(source, label_format, split)
        first_items = list(itertools.islice(items, _SAMPLE))
        sample = [item.image for item in first_items if isinstance(item, Entry)]
        folders = _image_folders(source, label_format, roots, sample)
        is_elsewhere = bool(sample) and not any(_locate(written, folders) for written in sample)
        if is_elsewhere and (folder := _folder_with(sample, source, roots, split)):
            yield Finding("moved", label, detail=f"its images are read from {folder}")
            folders.insert(0, folder)
        elif is_elsewhere and drawn.is_output_folder(source.parent):
            cause = "the images that it labels are not found, and pictures with boxes drawn on them are no data"
            raise InputError(cause, "Put the file into the folder of the original images, and give that as --data.")

        locate = paths.ImageLocator(folders)
        for item in itertools.chain(first_items, items):
            if isinstance(item, Finding):
                yield item
            elif not paths.can_be_path(item.image):
                yield Finding(UNUSABLE, label, detail=f"{item.image!a} is not the name of a file. Correct it.")
            else:
                image = _image_path(item.image, locate)
                yield item._replace(image=image, label=label, boxes=item.boxes or [], format=label_format.name)


def splits_in(source: Path) -> tuple[str, ...]:
    """The splits that a file divides its images into. There are none if it does not divide them."""
    return _splits_in(source, source.stat().st_ctime_ns) if table.may_have_subsets(source) else ()


@functools.lru_cache(maxsize=8)
def _splits_in(source: Path, changed: int) -> tuple[str, ...]:
    label_format = table.of_source(source)
    assert label_format is not None
    with blame(source), text.naming_true_content(source):
        found = {_split_of(item) for item in label_format.read(source) if isinstance(item, Entry)}
    return tuple(split for split in SPLITS if split in found) if len(found) > 1 else ()


def _split_of(entry: Entry) -> str:
    """A subset that is named for neither val nor test, such as CVAT's `default`, is trained on."""
    split = split_in(Path(entry.subset))
    return split if split in SPLITS else "train"


def _of_split(source: Path, label_format: WholeSplitFormat, split: str) -> Iterator[Entry | Finding]:
    divided = splits_in(source)
    if divided and split not in divided:
        raise InputError(f"it has subsets for {' and '.join(divided)}, and none for {split}", "Add or rename one.")
    for item in label_format.read(source):
        if isinstance(item, Finding) or not item.subset:
            belongs = isinstance(item, Finding) or not divided or split == "train"
        else:
            belongs = not divided or _split_of(item) == split
            # Each subset may have a folder of its own. If it has not, the rest of the path is still found.
            item = item._replace(image=os.path.join(item.subset, item.image))
        if belongs:
            yield item


def _spellings(written: str) -> list[str]:
    """Open Images' ids and the frames of CVAT's videos have no suffix."""
    return [written] if paths.is_image(written) else [written + suffix for suffix in _ADDED_SUFFIXES]


def _locate(written: str, folders: Sequence[Path], or_here: bool = True) -> paths.Place | None:
    return next(filter(None, (paths.locate(name, folders, or_here) for name in _spellings(written))), None)


def _image_path(written: str, locate: paths.ImageLocator) -> str:
    if not paths.is_image(written):
        for name in _spellings(written):
            if os.path.isfile(path := locate(name)[0]):
                return path
    return locate(written)[0]


def _image_folders(
    source: Path, label_format: WholeSplitFormat, roots: Sequence[Path], sample: list[str]
) -> list[Path]:
    """Where COCO's own layout, YOLOv5's, CVAT's and Roboflow's keep the images of a label file, and where it says."""
    split = source.stem.removeprefix("instances_")
    inner_folders = (split, f"images/{split}", f"{split}/images", "", "images", "data")
    usual = [base / inner for inner in inner_folders for base in (source.parent, source.parent.parent)] + list(roots)
    stated = label_format.image_folder(source) if label_format.image_folder else ""
    stated_folders = [source.parent / stated] if stated else []
    if not drawn.is_output_folder(source.parent):
        return usual + stated_folders

    def has_drawn_pictures(folder: Path) -> bool:
        place = _locate(sample[0], [folder], or_here=False) if sample else None
        return place is not None and drawn.output_folder_of(place.path.parent) is not None

    return stated_folders + list(itertools.filterfalse(has_drawn_pictures, usual))


def _folder_with(sample: list[str], label_file: Path, roots: Sequence[Path], split: str) -> Path | None:
    """The folder near a label file that has the most of these images. Of equals, the one named for the same split."""
    tops = [label_file.parent, *(root for root in roots if root in label_file.parents)]
    if label_file.parent.name in paths.LABEL_FOLDERS:
        tops.append(label_file.parent.parent)
    nearby = dict.fromkeys(folder for top in tops for folder in paths.subfolders(top, _SEARCH_DEPTH))
    counts = {}
    for folder in nearby:
        count = sum(_locate(written, [folder], or_here=False) is not None for written in sample)
        if count and not drawn.output_folder_of(folder):
            counts[folder] = count
    best = [folder for folder in counts if counts[folder] == max(counts.values())]
    named_split = split if splits_in(label_file) else split_in(Path(label_file.name))
    best = [folder for folder in best if split_in(Path(*folder.parts[-2:])) == named_split] or best
    # With `x/a.jpg` written, a folder and its `x` are the same find.
    best = [folder for folder in best if folder.parent not in best]
    if len(best) > 1:
        cause = f"its images could be those in any of {console.listing(best)}"
        raise InputError(cause, f"Move the right folder to {label_file.with_suffix('')}.")
    return best[0] if best else None


def table_for(folder: Path, roots: Sequence[Path]) -> Path | None:
    """The nearest table of boxes in or above a folder of images, unless it is named for another split."""
    root = next((root for root in roots if root == folder or root in folder.parents), folder)
    levels = [folder, *folder.parents][: len(folder.parts) - len(root.parts) + 1]
    own_splits = ("", split_in(folder.relative_to(root)))
    for level in levels:
        places = [level, *(level / name for name in paths.contents(level).folders if name in paths.LABEL_FOLDERS)]
        found = [
            file for place in places for file in table.box_tables(place) if split_in(Path(file.name)) in own_splits
        ]
        found = [file for file in found if split_in(Path(file.name))] or found
        if len(found) > 1:
            remedy = "Write a yaml that names one of them as 'train', and give that as --data."
            raise InputError(f"several files could label it: {console.listing(found)}", remedy, folder)
        if found:
            return found[0]
    return None


def looked_up(unlabelled: Iterable[Entry | Finding], file: Path, is_own: bool) -> Iterator[Entry | Finding]:
    """A folder's images, each with its rows of a table. If the table `is_own`, no other folder has images of it."""
    label_format = table.of_source(file)
    assert label_format is not None
    by_name: dict[str, list[Entry]] = defaultdict(list)
    with blame(file), text.naming_true_content(file):
        for item in label_format.read(file):
            if isinstance(item, Finding):
                yield item
            else:
                by_name[_parts(item.image)[-1]].append(item)
    used = set()
    for item in unlabelled:
        rows = _rows_of(item.image, by_name) if isinstance(item, Entry) else None
        if isinstance(item, Entry) and rows:
            used.add(rows.image)
            item = rows._replace(image=item.image, label=str(file), format=label_format.name)
        yield item
    for rows in itertools.chain.from_iterable(by_name.values()):
        if is_own and rows.image not in used:
            yield Finding("no_image", str(file), rows.boxes[0].line if rows.boxes else 0, rows.image)


def _rows_of(image: str, by_name: dict[str, list[Entry]]) -> Entry | None:
    """Of the table's images with this file name, the one whose folders are most like this one's."""
    *folders, name = _parts(image)
    own_split = split_in(Path(*folders[-2:]))

    def likeness(entry: Entry) -> int:
        pairs = zip(reversed(folders), reversed(_parts(entry.image)[:-1]), strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

    def is_of_other_folder(entry: Entry) -> bool:
        written_folders = _parts(entry.image)[:-1]
        split = split_in(Path(*written_folders[-2:]))
        return bool(own_split and split and split != own_split)

    namesakes = by_name.get(name) or by_name.get(name.rpartition(".")[0], [])
    return max(itertools.filterfalse(is_of_other_folder, namesakes), key=likeness, default=None)


def _parts(path: str) -> list[str]:
    return text.normal(path).replace("\\", "/").split("/")
