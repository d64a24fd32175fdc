"""Finding the files that a dataset names, also when it was written on another machine."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

IMAGE_FOLDERS = frozenset({"images", "jpegimages", "imgs", "img"})
LABEL_FOLDERS = ("labels", "Labels", "Annotations", "annotations")


def places(written: str, roots: Sequence[Path], or_here: bool = True) -> Iterator[tuple[Path, bool]]:
    """Where a path may be, likeliest first, each with whether that is somewhere else than it says.

    First comes the path as written, under each root. Then come ever shorter tails of it, which meets stale absolute
    paths and CVAT's `data/` alike. A bare `images` is no evidence of the same folder. The current folder comes last,
    since it may hold another dataset of the same layout.
    """
    path = os.path.expanduser(written.replace("\\", "/"))
    parts = [part for part in path.split("/") if part not in ("", ".")]
    tails = ["/".join(parts[start:]) for start in range(1, len(parts))]
    tails = [tail for tail in tails if tail.lower() not in IMAGE_FOLDERS]
    as_written = [Path(os.path.abspath(root / path)) for root in (*roots, Path.cwd())]
    elsewhere = [Path(os.path.abspath(root / tail)) for tail in tails for root in roots]
    ordered = dict.fromkeys([*as_written[:-1], *elsewhere, *(as_written[-1:] if or_here else [])])
    return ((place, place not in as_written) for place in ordered)


def locate(written: str, roots: Sequence[Path], or_here: bool = True) -> tuple[Path | None, bool]:
    return next(
        ((place, moved) for place, moved in places(written, roots, or_here) if os.path.exists(place)), (None, False)
    )


class ImageLocator:
    """Locates the images of a long list at the cost of one search a folder."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self.roots = roots
        self.folders: dict[str, str] = {}

    def __call__(self, written: str) -> tuple[str, bool]:
        """The image's path, and whether its folder has just been found somewhere else than written."""
        folder, _, name = written.replace("\\", "/").rpartition("/")
        if folder in self.folders:
            return os.path.join(self.folders[folder], name), False
        place, moved = locate(written, self.roots)
        if place is None:
            return os.path.join(self.roots[0], written), False
        self.folders[folder] = str(place.parent)
        return str(place), moved


def contents(folder: str | Path) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's files and of its folders, without the hidden ones."""
    found: tuple[list[str], list[str]] = [], []
    if os.path.isdir(folder):
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and entry.name != "__MACOSX":
                    found[entry.is_dir()].append(entry.name)
    return sorted(found[0]), sorted(found[1])


def may_hold_data(name: str) -> bool:
    """Whether a folder inside a dataset may: our own pictures and VOC's masks are images too."""
    return name not in ("runs", "SegmentationClass", "SegmentationObject")


def walk(folder: str, ancestors: frozenset[str] = frozenset()) -> Iterator[tuple[str, list[str]]]:
    """Each folder of a tree with the names of its files. It follows links, but not in circles."""
    real = os.path.realpath(folder)
    if real not in ancestors:
        names, folders = contents(folder)
        yield folder, names
        for name in filter(may_hold_data, folders):
            yield from walk(os.path.join(folder, name), ancestors | {real})


def label_folders(image_folder: str | Path) -> list[str]:
    """Where the labels of a folder of images may be: in a twin of an `images` folder above, or beside them."""
    parts = Path(image_folder).parts
    twins = [
        os.path.join(*parts[:position], twin, *parts[position + 1 :])
        for position in reversed(range(1, len(parts)))
        if parts[position].lower() in IMAGE_FOLDERS
        for twin in LABEL_FOLDERS
    ]
    return [*twins, str(image_folder), os.path.join(image_folder, "labels")]


def suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()
