"""A whole dataset: its splits, indexed and checked, under one list of class names."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from boxwright.utils.data import cache
from boxwright.utils.data.sources import listing, paths
from boxwright.utils.data.sources.index import Index, load_index
from boxwright.utils.data.sources.record import BAD_LABEL, FINDINGS, UNUSABLE, WARNINGS
from boxwright.utils.data.sources.spec import DatasetSpec, load_spec
from boxwright.utils.data.split import Split
from boxwright.utils.errors import InputError
from boxwright.utils.system import console

SINGLE_CLASS = "item"
MAX_UNUSABLE_SHARE = 0.1
_FEW = 5  # unusable images that a small split may have regardless, if they are not half of it
_MOST_LISTED = 100
_FORMATS = {"txt": "YOLO", "xml": "Pascal VOC", "json": "COCO"}


@dataclass(frozen=True)
class Dataset:
    spec: DatasetSpec
    names: tuple[str, ...]
    splits: dict[str, Split]

    @property
    def indexes(self) -> dict[str, Index]:
        """Each index once, under the first split that uses it."""
        first = {split.index.file: split for split in reversed(self.splits.values())}
        return {split.name: split.index for split in reversed(first.values())}

    def category_ids(self, split: str) -> dict[str, Any]:
        """The id of each class in COCO results: the dataset's own where it has them, else the class's number."""
        return {name: number for number, name in enumerate(self.names)} | self.splits[split].index.categories

    def origin(self, split: str) -> str:
        """The format and the place that a split is read from."""
        formats = " and ".join(_FORMATS[suffix] for suffix in self.splits[split].index.label_suffixes) or "no"
        sources = self.spec.splits.get(split) or self.spec.splits.get("train") or self.spec.splits["val"]
        return f"{formats} labels, {console.listing(sources, 3)}"

    def check(self, needed: Sequence[str], skip_bad: bool) -> None:
        """Refuse a dataset that cannot be used as it is."""
        used = {self.splits[split].index.file for split in needed}
        indexes = {split: index for split, index in self.indexes.items() if index.file in used}
        if not skip_bad:
            _refuse_bad_labels(list(indexes.values()))
        for split, index in indexes.items():
            unusable = index.finding_counts.get(UNUSABLE, 0)
            total = unusable + len(index)
            if unusable > min(max(MAX_UNUSABLE_SHARE * total, _FEW), total / 2) and not (skip_bad and len(index)):
                cause = (
                    f"{unusable:,} of the {total:,} images of {split} cannot be used, "
                    f"such as {index.first_findings[UNUSABLE]}"
                )
                raise InputError(cause.rstrip("."), "To go on with the rest, add --skip-bad.", self.spec.file)
            if not len(index) or (split == "train" and not len(index.boxes)):
                raise self._nothing_found(split, index)

    def _nothing_found(self, split: str, index: Index) -> InputError:
        sources = self.spec.splits.get(split, ())
        folders = (
            [Path(index.path(0)).parent]
            if len(index)
            else [inner for source in sources for inner in (source, source / "images")]
        )
        if any(re.match(r"[0-9a-f]{8}(-|__)", stem) for folder in folders for stem in listing.label_files(folder)):
            cause = (
                "this looks like a Label Studio export, "
                "which leaves the images out and puts a hash before each label's name"
            )
            return InputError(
                cause, "Export as 'YOLO with Images', or give each image its label's name.", self.spec.file
            )
        if not len(index):
            return InputError(
                f"{split} has no usable image in {console.listing(sources)}",
                "Check the path, and that the images are JPEG, PNG, BMP, TIFF or WebP.",
                self.spec.file,
            )
        places = sources if "json" in index.label_suffixes else paths.label_folders(folders[0])
        looked = "".join(f"\n  {place}" for place in places)
        return InputError(
            f"{split} has no labels",
            f"Name each label file as its image, with .txt or .xml. They were looked for in:{looked}",
            self.spec.file,
        )


def load_dataset(
    data: str,
    needed: Sequence[str],
    *,
    also: Sequence[str] = (),
    single_class: bool = False,
    trust_index: bool = False,
    is_new: bool = False,
) -> Dataset:
    """Index the `needed` splits, and those of `also` that exist. Call `check` before using them.

    With `is_new`, no model was trained on this data, so a folder that has no splits is val as a whole.
    """
    spec = load_spec(data, needed)
    sources = dict(spec.splits)
    if "train" in needed and "train" not in sources and "val" in sources and spec.file.is_dir():
        console.notice("the folder has a val split only, which is used for training.")
        sources["train"] = sources.pop("val")
    if is_new and sources == {"train": (spec.file,)}:
        sources = {needed[0]: sources["train"]}
    hold_out = "val" not in sources and "train" in sources
    for split in needed:
        if split not in sources and not (split == "val" and hold_out):
            raise InputError(f"it has no {split} split", f"Add '{split}:' with the path of its images.", spec.file)

    # Without given names, the labels of all splits decide the class numbers, which must not depend on the command.
    wanted = [
        split for split in sources if split in (*needed, *also) or spec.names is None or (hold_out and split == "train")
    ]
    indexes = {split: load_index(split, sources[split], spec.roots, spec.names, trust_index) for split in wanted}
    cache.make_room(0, keep=[index.file for index in indexes.values()])
    names = spec.names or _names_in_labels(list(indexes.values()), spec.file)
    numbers = {name: 0 if single_class else number for number, name in enumerate(names)}
    splits = {
        split: Split(
            split,
            index,
            np.arange(len(index), dtype=np.int32),
            np.array([numbers[name] for name in index.names], np.int64),
        )
        for split, index in indexes.items()
    }
    if hold_out:
        splits = _held_out(splits.pop("train")) | splits
    dataset = Dataset(spec, (SINGLE_CLASS,) if single_class and len(names) != 1 else names, splits)
    _tell_findings(dataset, [*needed, *also])
    return dataset


def _names_in_labels(indexes: list[Index], file: Path) -> tuple[str, ...]:
    """COCO's categories in their order, then numbers up to the highest, or else the labels' own names, sorted."""
    declared = dict.fromkeys(name for index in indexes for name in index.categories)
    found = {name for index in indexes for name in index.names} - declared.keys()
    suffixes = {suffix for index in indexes if index.names for suffix in index.label_suffixes}
    if "txt" in suffixes and len(suffixes) > 1:
        cause = (
            "some labels have numbers for classes and others have names, and nothing says which number is which name"
        )
        raise InputError(cause, "Add a classes.txt with one name a line, or 'names' to the yaml.", file)
    if suffixes == {"txt"}:
        console.notice("the dataset names no classes, so they are named by number.")
        return tuple(map(str, range(max(map(int, found)) + 1)))
    return (*declared, *sorted(found))


def _held_out(train: Split) -> dict[str, Split]:
    """A hash of its name decides an image's side, so that adding images moves none across."""
    held = train.index.name_hashes % 10 == 0
    if held.all() or not held.any():
        console.notice("there is no val split, and train is too small to spare a tenth, so it serves as both.")
        return {"train": train, "val": train.subset(np.ones_like(held), "val")}
    console.notice(
        f"there is no val split, so {held.sum():,} of the {len(held):,} training images are held out for it."
    )
    return {"train": train.subset(~held), "val": train.subset(held, "val")}


def _tell_findings(dataset: Dataset, splits: Sequence[str]) -> None:
    """One line for each kind of finding, with its count and first case. Images that are left out are all named."""
    indexes = [dataset.splits[split].index for split in splits if split in dataset.splits]
    indexes = list({index.file: index for index in indexes}.values())
    for kind, meaning in FINDINGS.items():
        affected = [index for index in indexes if kind in index.finding_counts]
        if not affected:
            continue
        count = sum(index.finding_counts[kind] for index in affected)
        if kind == UNUSABLE:
            cases = "".join(f"\n  {finding}" for finding in list_findings(affected, kind, 20))
        else:
            cases = (
                "" if kind == BAD_LABEL else f" ({'first: ' if count > 1 else ''}{affected[0].first_findings[kind]})"
            )
        (console.warn if kind in WARNINGS else console.notice)(f"{meaning}: {count:,}{cases}")


def list_findings(indexes: list[Index], kind: str, most: int) -> list[str]:
    found = (
        str(finding)
        for index in indexes
        if kind in index.finding_counts
        for finding in index.findings()
        if finding.kind == kind
    )
    listed = list(itertools.islice(found, most))
    rest = sum(index.finding_counts.get(kind, 0) for index in indexes) - len(listed)
    return [*listed, f"and {rest:,} more; train.py --check writes them all to problems.csv"] if rest else listed


def _refuse_bad_labels(indexes: list[Index]) -> None:
    if problems := list_findings(indexes, BAD_LABEL, _MOST_LISTED):
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise InputError(
            f"the dataset has bad labels. Correct them, or add --skip-bad to leave their images out.{listed}"
        )
