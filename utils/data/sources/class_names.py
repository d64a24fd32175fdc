"""Finding the class names of a dataset whose description gives none."""

import os
from pathlib import Path

from boxwright.utils.data.sources import paths
from boxwright.utils.data.sources.formats import darknet, table
from boxwright.utils.errors import InputError
from boxwright.utils.system import console

Names = tuple[str, ...]
_NAME_FILES = ("classes.txt", "_classes.txt", "_darknet.labels", "labels.txt", "labelmap.txt")


def discover(root: Path, splits: dict[str, tuple[Path, ...]], class_count: int | None = None) -> Names | None:
    """The class names in a file at the dataset's top or among its labels, else numbers if their count is known."""
    sources = [source for sources in splits.values() for source in sources]
    if sources and all(map(_lists_its_classes, sources)):
        return None
    files_by_names = {names: file for file in _name_files(root, sources) if (names := _read(file))}
    if len(files_by_names) > 1:
        cause = f"these files name different classes: {console.listing(files_by_names.values())}"
        raise InputError(cause, "Keep one, or write a yaml with 'names'.", root)
    if files_by_names:
        names, file = files_by_names.popitem()
        if len(set(names)) < len(names) or class_count not in (None, len(names)):
            raise InputError("its names repeat, or their number is not the dataset's nc", "List each class once.", file)
        console.notice(f"the class names are read from {file}.")
        return names
    return numbered(class_count) if class_count else None


def numbered(class_count: int) -> Names:
    console.notice("the dataset names no classes, so they are named by number.")
    return tuple(str(number) for number in range(class_count))


def _lists_its_classes(source: Path) -> bool:
    label_format = table.of_source(source)
    return label_format is not None and label_format.categories is not None


def _name_files(root: Path, sources: list[Path]) -> list[Path]:
    folders = [root, root / "labels", root / "data"]
    for source in filter(Path.is_dir, sources):
        for image_folder in (source, source / "images"):
            folders += map(Path, paths.label_folders(image_folder))
    files = [folder / name for folder in folders for name in _NAME_FILES if os.path.isfile(folder / name)]
    for folder in (root, root / "data"):
        files += sorted(folder.glob("[!.]*.names"))
    return files


def _read(file: Path) -> Names:
    lines = darknet.read_names(file)
    if file.name != "labelmap.txt":
        return lines
    names = [line.partition(":")[0] for line in lines if not line.startswith("#")]  # CVAT adds colours
    return tuple(name for name in names if name != "background")
