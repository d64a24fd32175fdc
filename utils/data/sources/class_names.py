"""Lists of class names: finding one, checking it, and seeing that all of a dataset's lists agree."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from boxwright.utils.data.sources import paths
from boxwright.utils.data.sources.formats import darknet, table
from boxwright.utils.data.sources.record import checked_names
from boxwright.utils.errors import InputError, blame
from boxwright.utils.system import console, text

Names = tuple[str, ...]
_PLAIN_LISTS = ("classes.txt", "_classes.txt", "_darknet.labels", "labels.txt")
_NAME_FILES = (*_PLAIN_LISTS, "labelmap.txt")
# What tools export along with numbered labels.
_OWN_NAME_FILES = (*_PLAIN_LISTS, "obj.names", "classes.names", "data.yaml", "dataset.yaml")
_LEVELS_ABOVE_LABELS = 2  # from part/labels/train to part
_RENUMBER = "Renumber the labels to one list, or remove the file that is out of date."


def discover(root: Path, splits: dict[str, tuple[Path, ...]], class_count: int | None = None) -> Names | None:
    """The class names in a file at the dataset's top or among its labels, else numbers if their count is known."""
    sources = [source for sources in splits.values() for source in sources]
    if sources and all(map(_lists_its_classes, sources)):
        return None
    names_by_file = {file: names for file in _name_files(root, sources) if (names := _read(file))}
    if not names_by_file:
        return numbered(class_count) if class_count else None
    file = _longest_of_agreeing(names_by_file)
    with blame(file):
        names = checked_names(names_by_file[file])
    if class_count not in (None, len(names)):
        raise InputError(f"it names {len(names)} classes, and nc is {class_count}", "Make the two agree.", file)
    console.notice(f"the class names are read from {file}.")
    return names


def numbered(class_count: int) -> Names:
    console.notice("the dataset names no classes, so they are named by number.")
    return tuple(str(number) for number in range(class_count))


def from_yaml(written: Any) -> list[str]:
    """The value of `names`, which is a list or a mapping from 0, as a list."""
    names = written
    if isinstance(written, dict):
        numbers = [str(number) for number in range(len(written))]
        if set(written) != set(numbers):
            cause = f"the numbers of the names are not 0 to {len(written) - 1}"
            raise InputError(cause, "Number them from 0, without gaps.")
        names = [written[number] for number in numbers]
    if not isinstance(names, list) or not names or not all(isinstance(name, str) and name for name in names):
        raise InputError("names is not a list of names", "Write it as [cat, dog], with quotes around odd ones.")
    return list(names)


def check_numbering(
    label_folders: Iterable[str], names: Names | None, description: Path, roots: Sequence[Path]
) -> None:
    """Refuse labels whose class numbers come with a list that gives them another meaning than they have here."""
    folders = dict.fromkeys(folder for inner in label_folders for folder in _folders_around(Path(inner), roots))
    files = [folder / name for folder in folders for name in _OWN_NAME_FILES if os.path.isfile(folder / name)]
    names_by_file = {}
    for file in files:
        is_other_description = file.suffix == ".yaml" and file.parent in (description.parent, *roots)
        with suppress(InputError):  # a file that nobody named, and that is no list of names, says nothing
            if not is_other_description and (own_names := _read(file)):
                names_by_file[file] = tuple(map(text.normal, own_names))
    if not names_by_file:
        return
    file = _longest_of_agreeing(names_by_file)
    if names is None:
        return

    numbers = {name.casefold(): number for number, name in enumerate(names)}
    renamed = []
    for own_number, own_name in enumerate(names_by_file[file]):
        if own_number < len(names) and names[own_number].casefold() == own_name.casefold():
            continue
        if own_name.casefold() in numbers:
            cause = f"'{own_name}' is class {own_number} here, and {numbers[own_name.casefold()]} in {description}"
            raise InputError(cause, _RENUMBER, file)
        if own_number < len(names):
            renamed.append(f"{own_name} as {names[own_number]}")
    if renamed:
        console.warn(f"{file} has other names than {description}. Its classes are read: {console.listing(renamed)}.")


def _folders_around(label_folder: Path, roots: Sequence[Path]) -> list[Path]:
    """Where a list of names may have come with these labels. Above the dataset's top lie other datasets."""
    folders = []
    for folder in [label_folder, *label_folder.parents]:
        folders.append(folder)
        if folder in roots:
            return folders
    return folders[: _LEVELS_ABOVE_LABELS + 1]


def _longest_of_agreeing(names_by_file: dict[Path, Names]) -> Path:
    """Lists agree if each is the start of the longest: labelling tools add classes at the end."""
    longest = max(names_by_file, key=lambda file: len(names_by_file[file]))
    for file, names in names_by_file.items():
        for number, (name, other) in enumerate(zip(names, names_by_file[longest], strict=False)):
            if text.normal(name) != text.normal(other):
                raise InputError(f"class {number} is '{name}' here, and '{other}' in {longest}", _RENUMBER, file)
    return longest


def _lists_its_classes(source: Path) -> bool:
    label_format = table.of_source(source)
    return label_format is not None and label_format.categories is not None


def _name_files(root: Path, sources: list[Path]) -> list[Path]:
    folders = [root, root / "labels", root / "data"]
    for source in filter(Path.is_dir, sources):
        folders += map(Path, [*paths.label_folders(source), *paths.label_folders(source / "images")])
        if source.name.lower() in paths.IMAGE_FOLDERS and source != root:
            folders.append(source.parent)
    files = [folder / name for folder in folders for name in _NAME_FILES if os.path.isfile(folder / name)]
    for folder in (root, root / "data"):
        files += sorted(folder.glob("[!.]*.names"))
    return files


def _read(file: Path) -> Names:
    if file.suffix == ".yaml":
        return tuple(from_yaml(text.read_yaml(file).get("names")))
    lines = darknet.read_names(file)
    if file.name != "labelmap.txt":
        return lines
    names = [line.partition(":")[0] for line in lines if not line.startswith("#")]  # CVAT adds colours
    return tuple(name for name in names if name != "background")
