"""Finding the files that a dataset names, also when it was written on another machine."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from boxwright.utils import images

IMAGE_FOLDERS = frozenset({"images", "jpegimages", "imgs", "img"})
LABEL_FOLDERS = ("labels", "Labels", "Annotations", "annotations")
_END_BYTES = 1 << 16


class Place(NamedTuple):
    path: Path
    moved: bool  # it is somewhere else than was written


class Contents(NamedTuple):
    files: list[str]
    folders: list[str]


def places(written: str, roots: Sequence[Path], or_here: bool = True) -> list[Place]:
    """Where a path may be, likeliest first.

    First comes the path as written, under each root. Then come ever shorter tails of it, which meets stale absolute
    paths and CVAT's `data/` alike. A bare `images` is no evidence of the same folder. With `or_here`, the current
    folder comes last, since it may hold another dataset of the same layout.
    """
    path = os.path.expanduser(written.replace("\\", "/"))
    parts = [part for part in path.split("/") if part not in ("", ".")]
    tails = ["/".join(parts[start:]) for start in range(1, len(parts))]
    tails = [tail for tail in tails if tail.lower() not in IMAGE_FOLDERS]

    under_roots = [absolute(root / path) for root in roots]
    here = absolute(path)
    candidates = under_roots + [absolute(root / tail) for tail in tails for root in roots]
    if or_here:
        candidates.append(here)
    return [Place(place, moved=place not in (*under_roots, here)) for place in dict.fromkeys(candidates)]


def locate(written: str, roots: Sequence[Path], or_here: bool = True) -> Place | None:
    """The likeliest of a path's places that exists."""
    return next((place for place in places(written, roots, or_here) if os.path.exists(place.path)), None)


def absolute(path: str | Path) -> Path:
    """Without `..`, but with its links: the labels of linked images lie beside the link."""
    return Path(os.path.abspath(path))


class ImageLocator:
    """Locates the images of a long list at the cost of one search a folder."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self.roots = roots
        self.found_folders: dict[str, str] = {}  # by the folder as it is written

    def __call__(self, written: str) -> tuple[str, bool]:
        """The image's path, and whether its folder has just been found somewhere else than written."""
        folder, _, name = written.replace("\\", "/").rpartition("/")
        if folder in self.found_folders:
            return os.path.join(self.found_folders[folder], name), False
        place = locate(written, self.roots)
        if place is None:
            return os.path.join(self.roots[0], written), False
        self.found_folders[folder] = str(place.path.parent)
        return str(place.path), place.moved


def contents(folder: str | Path) -> Contents:
    """The sorted names of a folder's files and of its folders, without the hidden ones."""
    files, folders = [], []
    if os.path.isdir(folder):
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name == "__MACOSX":
                    continue
                if entry.is_dir():
                    folders.append(entry.name)
                else:
                    files.append(entry.name)
    return Contents(sorted(files), sorted(folders))


def may_hold_data(name: str) -> bool:
    """Whether a folder inside a dataset may: our own pictures and VOC's masks are images too."""
    return name not in ("runs", "SegmentationClass", "SegmentationObject")


def walk(folder: str, ancestors: frozenset[str] = frozenset()) -> Iterator[tuple[str, list[str]]]:
    """Each folder of a tree with the names of its files. It follows links, but not in circles."""
    real_folder = os.path.realpath(folder)
    if real_folder in ancestors:
        return
    files, folders = contents(folder)
    yield folder, files
    for name in filter(may_hold_data, folders):
        yield from walk(os.path.join(folder, name), ancestors | {real_folder})


def subfolders(top: Path, depth: int) -> list[Path]:
    """The folders that may hold data, down to `depth` levels under `top`."""
    if depth == 0:
        return []
    children = [top / name for name in contents(top).folders if may_hold_data(name)]
    return children + [folder for child in children for folder in subfolders(child, depth - 1)]


def twin_label_folders(image_folder: str | Path) -> list[str]:
    """The folder's path with `labels` or the like in place of an `images` in it, the innermost first."""
    parts = Path(image_folder).parts
    twins = []
    for position in reversed(range(1, len(parts))):
        if parts[position].lower() in IMAGE_FOLDERS:
            twins += [os.path.join(*parts[:position], twin, *parts[position + 1 :]) for twin in LABEL_FOLDERS]
    return twins


def label_folders(image_folder: str | Path) -> list[str]:
    """Where the labels of a folder of images may be: in a twin of an `images` folder above, or beside them."""
    return [*twin_label_folders(image_folder), str(image_folder), os.path.join(image_folder, "labels")]


def suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def can_be_path(written: str) -> bool:
    """JSON can write half of a character, which no file's name has."""
    try:
        os.fsencode(written)
    except UnicodeEncodeError:
        return False
    return True


def is_image(name: str) -> bool:
    return suffix(name) in images.SUFFIXES


def ends(file: Path) -> bytes:
    """The two ends of a file, enough to tell its format. Without zero bytes, UTF-16 looks like ASCII."""
    if not os.path.isfile(file):
        return b""
    with file.open("rb") as stream:
        start = stream.read(_END_BYTES)
        stream.seek(max(file.stat().st_size - _END_BYTES, len(start)))
        return (start + stream.read()).replace(b"\0", b"")
