"""Why a split cannot be used as it is. No remedy here is --skip-bad, which would lose the labels that it skips."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from boxwright.utils.data.sources import pairing, paths
from boxwright.utils.data.sources.formats import table
from boxwright.utils.data.sources.index import Index
from boxwright.utils.data.sources.record import BAD_LABEL, UNUSABLE
from boxwright.utils.data.sources.split_words import split_in
from boxwright.utils.errors import InputError
from boxwright.utils.system import console

MAX_UNUSABLE_SHARE = 0.1
_FEW = 5  # unusable images that a small split may have regardless, if they are not half of it
_MOST_LISTED = 100
_LABEL_STUDIO_PREFIX = re.compile(r"[0-9a-f]{8}(-|__)")
_MAY_HOLD_LABELS = (".csv", ".tsv", ".xlsx", ".xml", ".json", ".jsonl", ".ndjson", ".tfrecord", ".parquet", ".zip")


def list_findings(indexes: list[Index], kind: str, most: int) -> list[str]:
    """The first findings of a kind, and a line that counts the rest."""
    affected = [index for index in indexes if kind in index.finding_counts]
    found = (str(finding) for index in affected for finding in index.findings() if finding.kind == kind)
    lines = list(itertools.islice(found, most))
    rest = sum(index.finding_counts[kind] for index in affected) - len(lines)
    if rest:
        lines.append(f"and {rest:,} more; train.py --check writes them all to problems.csv")
    return lines


def refuse_bad_labels(indexes: list[Index]) -> None:
    if problems := list_findings(indexes, BAD_LABEL, _MOST_LISTED):
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise InputError(f"the dataset has labels that cannot be read. Correct these:{listed}")


def refuse_many_unusable(split: str, index: Index) -> None:
    unusable = index.finding_counts.get(UNUSABLE, 0)
    total = unusable + len(index)
    allowed = min(max(MAX_UNUSABLE_SHARE * total, _FEW), total / 2)
    if unusable > allowed:
        example = str(index.first_findings[UNUSABLE]).rstrip(".")
        cause = f"{unusable:,} of the {total:,} images of {split} cannot be used, such as {example}"
        raise InputError(cause, "If they are not where the dataset says, correct its paths.")


def nothing_found(split: str, index: Index, sources: Sequence[Path], root: Path) -> InputError:
    """Why a split has no image, or no box."""
    if BAD_LABEL in index.finding_counts:
        example = index.first_findings[BAD_LABEL]
        return InputError(
            f"every image of {split} that has boxes has a bad label too", f"Correct them, first {example}"
        )
    if index.formats:
        cause = f"the {' and '.join(index.formats)} labels of {split} hold no box that lies in its image"
        return InputError(cause, "Export them again, with the annotations.")

    if len(index):
        folders = [Path(index.path(0)).parent]
    else:
        folders = [folder for source in sources for folder in (source, source / "images")]
    if any(_LABEL_STUDIO_PREFIX.match(stem) for folder in folders for stem in pairing.label_files(folder)):
        return InputError(
            "this looks like a Label Studio export, which has no images and a hash before each label's name",
            "Export as 'YOLO with Images', or give each image its label's name.",
        )
    of_this_split = [
        file for file in _files_around([root, *folders], sources) if split_in(Path(file.name)) in ("", split)
    ]
    if len(index) and (unused := list(filter(table.recognise, of_this_split))):
        cause = f"no image of {split} has labels, and {console.listing(unused)} may hold them"
        return InputError(cause, f"Check that it names these images, or name it as '{split}' in a yaml.")
    unread = _unread_files([root, *folders], sources)
    hint = f"These files are in no format that is read, and may hold it: {unread}. " if unread else ""
    if not len(index):
        remedy = f"{hint}Check the path, and that the images are JPEG, PNG, BMP, TIFF or WebP."
        return InputError(f"{split} has no usable image in {console.listing(sources)}", remedy)
    if unread:
        formats = ", ".join(label_format.name for label_format in table.FORMATS)
        cause = f"{split} has no labels in a format that is read. They may be in {unread}"
        return InputError(cause, f"Export them as one of: {formats}.")
    suffixes = " or ".join(table.label_suffixes())
    looked_in = "".join(f"\n  {folder}" for folder in paths.label_folders(folders[0]))
    remedy = f"Name each label file as its image, with {suffixes}. They were looked for in:{looked_in}"
    return InputError(f"{split} has no labels", remedy)


def _unread_files(folders: list[Path], sources: Sequence[Path]) -> str:
    """The files in and around these folders that look like data, and that no format takes."""
    return console.listing(file for file in _files_around(folders, sources) if not table.recognise(file))


def _files_around(folders: list[Path], sources: Sequence[Path]) -> list[Path]:
    root = folders[0]
    around = [root / name for name in paths.LABEL_FOLDERS]
    around += [folder.parent for folder in folders if root in folder.parents]
    files = []
    for folder in dict.fromkeys([*folders, *around]):
        names = [name for name in paths.contents(folder).files if paths.suffix(name) in _MAY_HOLD_LABELS]
        is_one_for_each_image = len(names) > _FEW
        if not is_one_for_each_image:
            files += [folder / name for name in names]
    return [file for file in files if file not in sources]
