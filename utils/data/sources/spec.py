"""What --data names: where a dataset's splits are, and what its classes are called."""

import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from boxwright.utils.data.sources import class_choice, class_names, demo, discover, download, label_files, paths
from boxwright.utils.data.sources.formats import darknet, table
from boxwright.utils.data.sources.record import MAX_CLASSES, Declared, checked_names
from boxwright.utils.data.sources.split_words import SPLITS
from boxwright.utils.errors import InputError, blame
from boxwright.utils.options.fields import checked
from boxwright.utils.system import console, files, text

DEMO = files.PACKAGE / "data" / "demo.yaml"

_KEYS = ("path", *SPLITS, "names", "nc", "download", "other_layouts", "kpt_shape")
_SYNONYMS = {
    "path": ("root", "root_dir", "dataset_path"),
    "train": ("training", "train_images", "train_path"),
    "val": ("valid", "validation", "validate", "eval", "val_images", "val_path"),
    "test": ("testing", "test_images", "test_path"),
    "names": ("classes", "class_names", "labels", "categories"),
    "nc": ("num_classes", "n_classes", "class_count"),
}


@dataclass(frozen=True)
class DatasetSpec:
    file: Path  # the yaml, .data file, label file or folder
    splits: dict[str, tuple[Path, ...]]
    names: tuple[str, ...] | None
    roots: tuple[Path, ...]  # where relative paths in its list files may start
    is_discovered: bool = False  # nothing names its splits, so they were looked for in `roots[0]`
    keypoint_numbers: int | None = None
    classes: tuple[str, ...] = ()  # the choice among its classes, as --classes writes it

    @property
    def declared(self) -> Declared:
        return Declared(self.names, self.keypoint_numbers, has_choice=bool(self.classes))


def find_dataset(data: str) -> Path:
    """The file or folder that describes a dataset."""
    if os.path.expanduser(data).startswith("~"):
        if not os.path.exists(data):
            raise InputError("no such file, and no such user", "Check the name after the ~.", data)
        data = os.path.abspath(data)
    path = paths.absolute(files.find(data, "data"))
    description = discover.description(path) if path.is_dir() else None
    return description or path


def load_spec(data: str, needed: Sequence[str]) -> DatasetSpec:
    """Read a dataset's description, and fetch or generate the `needed` splits if it says how."""
    file = find_dataset(data)
    if file.is_dir():
        splits = discover.splits(file)
        return DatasetSpec(file, splits, class_names.discover(file, splits), (file,), is_discovered=True)
    if table.recognise(file):
        splits = dict.fromkeys(label_files.splits_in(file) or ["train"], (file,))
        return DatasetSpec(file, splits, None, (file.parent,), is_discovered=True)
    content = _read(file)
    with blame(file):
        root = demo.generate() if file == DEMO else _root(content, file, needed)
        is_packaged = file.parent == DEMO.parent
        roots = (root,) if is_packaged or root == file.parent else (root, file.parent)
        layout = _layout(content, root, needed) or content
        is_discovered = ("names" in layout or "classes" in layout) and not any(split in layout for split in SPLITS)
        splits = discover.splits(root) if is_discovered else _splits(layout, roots, needed)
        names = _names(content, roots) or class_names.discover(root, splits, _class_count(content))
        return DatasetSpec(file, splits, names, roots, is_discovered, _keypoint_numbers(content), _choice(content))


def load_names(data: str, trained_choice: Sequence[str] = ()) -> tuple[str, ...]:
    """The class names that a dataset or a names file gives, without a look at any image.

    A model's `trained_choice` of classes picks and orders those of a dataset that it fits.
    """
    file = find_dataset(data)
    if file.is_dir():
        names = _chosen(class_names.discover(file, {}), trained_choice, ())
    elif paths.suffix(file.name) in (".names", ".txt", ".labels"):
        with blame(file):
            names = checked_names(darknet.read_names(file), may_repeat=True)  # ImageNet's do
    else:
        with blame(file):
            content = _read(file)
            names = _chosen(_names(content, (file.parent,)), trained_choice, _choice(content))
    if not names:
        raise InputError("it names no classes", "Give a yaml with 'names:', or a file with one name a line.", file)
    return names


def _chosen(names: Sequence[str] | None, trained_choice: Sequence[str], own_choice: Sequence[str]) -> tuple[str, ...]:
    if not names or not (trained_choice or own_choice):
        return tuple(names or ())
    try:
        new_names = class_choice.resolve(trained_choice or own_choice, names)
    except InputError:
        new_names = class_choice.resolve(own_choice, names)
    return tuple(dict.fromkeys(new_names.values()))


def _read(file: Path) -> text.Mapping:
    suffix = paths.suffix(file.name)
    if suffix in (".json", ".zip", ".txt", ".csv", ".xml"):
        raise text.misnamed(file) or InputError(
            "--data does not take this kind of file, unless it holds the labels of many images",
            "Give the dataset's unpacked folder, or a yaml that names it.",
            file,
        )
    with text.naming_true_content(file):
        content = darknet.read_data(file) if suffix == ".data" else text.read_yaml(file)
    for key in list(content):
        meant = None if key in _KEYS else _meant_key(key, content[key])
        if meant and meant not in content and not (key == "classes" and _renames(content[key])):
            console.notice(f"{file}:{content.lines[key]}: '{key}' is read as '{meant}'.")
            content.put(meant, content[key], content.lines[key])
    for key, value in list(content.items()):
        if value in text.EMPTY or value == []:
            del content[key]
    return content


def _renames(written: Any) -> bool:
    return isinstance(written, list) and any(re.fullmatch(r".*\w.*=.+", str(item)) for item in written)


def _choice(content: text.Mapping) -> tuple[str, ...]:
    """A list under `classes`. Where it serves as `names` too, it chooses all of them. A number there is a count."""
    written = content.get("classes")
    if not isinstance(written, list):
        return ()
    if not all(isinstance(item, str) and item for item in written):
        remedy = "Write it as [cat, dog, puppy=dog]."
        raise InputError("classes is not a list of names", remedy, line=content.lines["classes"])
    return tuple(written)


def _meant_key(key: str, value: Any) -> str | None:
    """The key of ours that another key stands for, or is a misspelling of."""
    word = key.lower()
    matches = [known for known, synonyms in _SYNONYMS.items() if word in synonyms]
    matches = matches or difflib.get_close_matches(word, _KEYS, n=1, cutoff=0.8)
    if matches == ["names"] and isinstance(value, str):
        if value.isdecimal():
            return "nc"
        if not value.endswith((".names", ".txt")):
            return None  # the dataset's own name, or a folder of labels
    return matches[0] if matches else None


def _paths(content: text.Mapping, key: str) -> list[str]:
    written = content[key] if isinstance(content[key], list) else [content[key]]
    for path in written:
        if not isinstance(path, str) or not path:
            raise InputError(
                f"'{key}' is not a path or a list of paths", "Write it as 'key: folder'.", line=content.lines[key]
            )
        if any(character < " " for character in path):
            cause = f"in double quotes, the backslashes of {path!r} became control characters"
            raise InputError(cause, "Write paths with / or in single quotes.", line=content.lines[key])
    return list(written)


def _layout(content: text.Mapping, root: Path, needed: Sequence[str]) -> text.Mapping | None:
    """The first of the file's layouts whose needed splits are all under `root`."""
    others = content.get("other_layouts", [])
    for layout in [content, *(other for other in others if isinstance(other, text.Mapping))]:
        written = [path for split in needed if split in layout for path in _paths(layout, split)]
        if all(paths.locate(path, [root], or_here=False) for path in written):
            return layout
    return None


def _root(content: text.Mapping, file: Path, needed: Sequence[str]) -> Path:
    """The folder that the splits are relative to. If there is none and the file lists archives, they are fetched."""
    written = _paths(content, "path")[0] if "path" in content else "."
    name = Path(written.replace("\\", "/")).name or file.stem
    home = download.datasets_folder() / name
    candidates = _root_candidates(written, file, home)
    archives = download.archives(content, needed)
    for root, moved in candidates:
        layout = _layout(content, root, needed) if os.path.isdir(root) else None
        # The annotations of a split may be there without its images, from a command that needed another split.
        lacking = layout is content and any(archive.split and not archive.is_in(root) for archive in archives)
        is_half_fetched = bool(archives) and download.unfinished(root)
        if layout and not lacking and not is_half_fetched:
            if moved:
                console.notice(f"{file}: the data is not in {written}, and is read from {root}.")
            return root
    if archives:
        download.fetch_dataset(archives, home, hint=str(content.get("without_gpu", "")))
        return home
    if "download" in content:
        console.warn(
            f"{file}:{content.lines['download']}: 'download' holds a script, which is never run. "
            "Fetch the data yourself."
        )
    as_written = [place.path for place in candidates if not place.moved and os.path.isdir(place.path)]
    return as_written[0] if as_written else candidates[0].path


def _root_candidates(written: str, file: Path, home: Path) -> list[paths.Place]:
    """Where the `path` of a yaml may be. `home` is where the dataset would be fetched to."""
    if file.parent == DEMO.parent:
        yolov5_home = Path.cwd().parent / "datasets" / home.name
        return [paths.Place(home, moved=False), paths.Place(yolov5_home, moved=False)]
    near = paths.places(written, [file.parent, Path.cwd()])
    return [*near, paths.Place(home, moved=False), paths.Place(file.parent, moved=True)]


def _splits(layout: text.Mapping, roots: Sequence[Path], needed: Sequence[str]) -> dict[str, tuple[Path, ...]]:
    splits = {}
    for split in SPLITS:
        if split in layout and (sources := _sources(layout, split, roots, is_needed=split in needed)):
            splits[split] = sources
    if "test" in needed and "test" not in splits and (twins := discover.test_twins(splits.get("val", ()))):
        console.notice(f"no test split is named, so {console.listing(twins)} is taken for it.")
        splits["test"] = twins
    return splits


def _sources(layout: text.Mapping, split: str, roots: Sequence[Path], is_needed: bool) -> tuple[Path, ...]:
    sources = []
    for written in _paths(layout, split):
        place = _locate_source(written, roots)
        if place:
            has_foreign_slashes = "\\" in written and os.sep != "\\"
            if place.moved or has_foreign_slashes:
                console.notice(f"{split}: {written} is read as {place.path}.")
            sources.append(table.labelled_by(place.path))
        elif is_needed:
            tried = "".join(f"\n  {place.path}" for place in paths.places(written, roots))
            remedy = f"Correct the path. These were tried:{tried}"
            raise InputError(f"the {split} split '{written}' was not found", remedy, line=layout.lines[split])
    return tuple(sources)


def _locate_source(written: str, roots: Sequence[Path]) -> paths.Place | None:
    # Roboflow writes ../train for the train beside its yaml, and an older export may lie one folder up.
    beside = roots[0] / written.removeprefix("../")
    if written.startswith("../") and os.path.exists(beside):
        return paths.Place(paths.absolute(beside), moved=True)
    return paths.locate(written, roots)


def _class_count(content: text.Mapping) -> int | None:
    if "nc" not in content:
        return None
    with blame("", content.lines["nc"]):
        return int(checked("nc", content["nc"], int, 1, MAX_CLASSES))


def _keypoint_numbers(content: text.Mapping) -> int | None:
    if "kpt_shape" not in content:
        return None
    with blame("", content.lines["kpt_shape"]):
        shape = checked("kpt_shape", content["kpt_shape"], tuple[int, ...], 0)
        if len(shape) != 2 or shape[1] not in (2, 3):
            raise InputError("kpt_shape is not a number of keypoints, and then 2 or 3", "Write it as [17, 3].")
    keypoint_count, numbers_each = shape
    return int(keypoint_count * numbers_each)


def _names(content: text.Mapping, roots: Sequence[Path]) -> tuple[str, ...] | None:
    if "names" not in content:
        return None
    written = content["names"]
    with blame("", content.lines["names"]):
        if not isinstance(written, str):
            names = checked_names(class_names.from_yaml(written))
        elif place := paths.locate(written, roots):
            with blame(place.path):
                names = checked_names(darknet.read_names(place.path))
            if not names:
                raise InputError("it names no classes", "Write one name a line.", place.path)
        else:
            raise InputError(f"names is neither a list nor a file: '{written}'", "Write it as [cat, dog].")
    if _class_count(content) not in (None, len(names)):
        raise InputError(
            f"it states {content['nc']} classes, but names {len(names)}",
            "Make the two agree.",
            line=content.lines["nc"],
        )
    return names
