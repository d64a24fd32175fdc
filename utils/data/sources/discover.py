"""Working out the splits and class names of a dataset's folder that has no yaml."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from boxwright.utils import images
from boxwright.utils.data.sources import paths
from boxwright.utils.data.sources.formats import darknet
from boxwright.utils.errors import InputError
from boxwright.utils.system import console

_SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "trainval": "trainval",
    "test": "test",
    "testing": "test",
} | dict.fromkeys(("val", "valid", "validation"), "val")
_NAME_FILES = ("classes.txt", "_classes.txt", "_darknet.labels", "labels.txt", "labelmap.txt")
_OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
_ROBOFLOW_COCO = "_annotations.coco.json"
_WRITE_YAML = "Write a yaml that names 'train' and 'val', and give that as --data."
_MOST_JSON_FILES = 50  # in one folder; more are one for each image
_DEPTH = 4


def description(folder: Path) -> Path | None:
    """The dataset yaml or Darknet .data file at the top of a folder, if it has one."""
    names = [name for name in paths.contents(folder)[0] if paths.suffix(name) in (".yaml", ".yml", ".data")]
    found = [folder / name for name in names if re.search(rb"(?im)^\W*(train|val\w*)\W*[:=]", _ends(folder / name))]
    yamls = [file for file in found if file.suffix != ".data"] or found
    if len(yamls) > 1:
        raise InputError(
            f"it holds several descriptions: {console.listing(file.name for file in yamls)}",
            "Give one of them as --data.",
            folder,
        )
    return yamls[0] if yamls else None


def labelled_by(source: Path) -> Path:
    """The COCO file that labels a folder of images, if one does, else the source itself."""
    files = [source / _ROBOFLOW_COCO, source.parent / "annotations" / f"instances_{source.name}.json"]
    if not any(map(os.path.isdir, paths.label_folders(source)[:-2])):  # CVAT's export, unless there are label files
        files.append(source.parent.parent / "annotations" / f"instances_{source.name}.json")
    return next((file for file in files if os.path.isfile(file)), source)


def test_twins(val: tuple[Path, ...]) -> tuple[Path, ...]:
    """What lies beside val under the name `test`. Some of Roboflow's exports have it, and do not say so."""
    twins = (
        Path(*source.parts[:-2], *("test" if _SPLIT_WORDS.get(part) == "val" else part for part in source.parts[-2:]))
        for source in val
    )
    return tuple(twin for twin in twins if twin not in val and twin.exists())


def splits(root: Path) -> dict[str, tuple[Path, ...]]:
    """The sources of each split. Of the kinds of source that a split has, the most explicit is taken."""
    found: dict[str, dict[int, list[Path]]] = defaultdict(lambda: defaultdict(list))
    unsplit = []
    for rank, source in _sources(root):
        words = re.findall(r"[a-z]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", str(source.relative_to(root))).lower())
        split = next((_SPLIT_WORDS[word] for word in reversed(words) if word in _SPLIT_WORDS), "")
        if split or rank < 2:
            found[split][rank].append(source)
        elif rank == 3:
            unsplit.append(source)
    whole = found.pop("trainval", None) or found.get("")
    found.pop("", None)
    if whole and "train" not in found:
        found["train"] = whole

    chosen: dict[str, tuple[Path, ...]] = {}
    for split in (split for split in ("train", "val", "test") if split in found):
        best, *others = (found[split][rank] for rank in sorted(found[split]))
        shown = console.listing(source.relative_to(root) for source in best)
        if len(best) > 1 and best[0].is_file():
            raise InputError(f"several files could be the {split} split: {shown}", _WRITE_YAML, root)
        chosen[split] = tuple(best)
        if rivals := [source.relative_to(root) for sources in others for source in sources if source.is_file()]:
            console.notice(
                f"{split} is read from {shown}, not from {console.listing(rivals)}. To choose, write a yaml."
            )
    if unsplit and any(sources[0].is_dir() for sources in chosen.values()):
        left_out = console.listing(source.relative_to(root) for source in unsplit)
        console.warn(f"these folders of images belong to no split, and are left out: {left_out}. {_WRITE_YAML}")
    return chosen or {"train": (root,)}


def names(root: Path, splits: dict[str, tuple[Path, ...]], class_count: int | None = None) -> tuple[str, ...] | None:
    """The class names in a file at the dataset's top or among its labels, else numbers if their count is known."""
    sources = [source for sources in splits.values() for source in sources]
    if sources and all(paths.suffix(source.name) == ".json" for source in sources):
        return None
    folders = [root, root / "labels", root / "data"]
    folders += [
        Path(folder)
        for source in sources
        if source.is_dir()
        for inner in (source, source / "images")
        for folder in paths.label_folders(inner)
    ]
    files = [folder / name for folder in folders for name in _NAME_FILES if os.path.isfile(folder / name)]
    files += [file for folder in (root, root / "data") for file in sorted(folder.glob("[!.]*.names"))]
    lists = {found: file for file in files if (found := _read_names(file))}
    if len(lists) > 1:
        raise InputError(
            f"these files name different classes: {console.listing(lists.values())}",
            "Keep one, or write a yaml with 'names'.",
            root,
        )
    for found, file in lists.items():
        if len(set(found)) < len(found) or class_count not in (None, len(found)):
            raise InputError("its names repeat, or their number is not the dataset's nc", "List each class once.", file)
        console.notice(f"the class names are read from {file}.")
        return found
    if class_count:
        console.notice("the dataset names no classes, so they are named by number.")
    return tuple(map(str, range(class_count))) if class_count else None


def _read_names(file: Path) -> tuple[str, ...]:
    lines = darknet.read_names(file)
    if file.name != "labelmap.txt":
        return lines
    names = (line.partition(":")[0] for line in lines if not line.startswith("#"))  # CVAT adds colours
    return tuple(name for name in names if name != "background")


def _sources(folder: Path, depth: int = 0) -> Iterator[tuple[int, Path]]:
    """What could be a split, ranked: COCO files, VOC image sets, list files, then folders of images."""
    files, folders = paths.contents(folder)
    few_json_files = sum(name.endswith(".json") for name in files) <= _MOST_JSON_FILES
    wanted = (".json", ".txt") if depth < 2 or "ImageSets" in folder.parts else (".json",)
    for name in (name for name in files if name.endswith(wanted)):
        file, suffix = folder / name, paths.suffix(name)
        if suffix == ".json" and few_json_files and not name.startswith(_OTHER_COCO_TASKS):
            if re.search(rb'"images"\s*:\s*\[|"category_id"|"file_name"', _ends(file)):
                yield 0, file
        elif suffix == ".txt" and "ImageSets" in (folder.name, folder.parent.name):
            if folder.name in ("Main", "ImageSets") and file.stem.lower() in (*_SPLIT_WORDS, "default"):
                yield 1, file
        elif suffix == ".txt" and depth < 2 and any(word in name.lower() for word in _SPLIT_WORDS):
            first_line = _ends(file).lstrip().partition(b"\n")[0].strip(b"\r\t \"'")
            if paths.suffix(os.fsdecode(first_line)) in images.SUFFIXES:
                yield 2, file
    if any(paths.suffix(name) in images.SUFFIXES for name in files) and depth:
        yield 3, folder
    elif depth < _DEPTH:
        for name in (name for name in folders if name != "labels" and paths.may_hold_data(name)):
            yield from _sources(folder / name, depth + 1)


def _ends(file: Path) -> bytes:
    """The two ends of a file, enough to tell what it is. Without zero bytes, UTF-16 looks like ASCII."""
    if not os.path.isfile(file):
        return b""
    with file.open("rb") as stream:
        start = stream.read(1 << 16)
        stream.seek(max(file.stat().st_size - (1 << 16), len(start)))
        return (start + stream.read()).replace(b"\0", b"")
