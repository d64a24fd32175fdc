"""Names for outputs, such that no two inputs share one, even on a filesystem that ignores case."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from boxwright.utils.system import text

_CLASS_LIST = "classes"  # the stem of the list of names, which lies among the label files
_NUMBER_AT_END = re.compile(r"_\d+$")
_MAX_NAME_LENGTH = 60
_UNSAFE = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$')
_WINDOWS_DEVICES = ("con", "nul", "aux", "prn")


class OutputName(NamedTuple):
    """What one input's outputs are called, relative to their folder."""

    stem: str  # of its label file and crops
    file: str  # of its drawn copy


def output_names(files: Sequence[str], videos: Collection[int] = ()) -> list[OutputName]:
    """Names for files with these relative paths. `videos` are the positions of those whose frames are numbered.

    A stem is the path without its suffix. Where that clashes, it keeps the suffix, and where case alone tells two
    paths apart, the later one gets a number.
    """
    files = distinct(files)
    stems = [PurePosixPath(file).with_suffix("").as_posix() for file in files]
    while True:
        counts = Counter(_key(stem) for stem in [_CLASS_LIST, *stems])
        frame_prefixes = {f"{_key(stems[video])}_" for video in videos}
        clashing = [
            position
            for position, stem in enumerate(stems)
            if stem != files[position] and (counts[_key(stem)] > 1 or _key(stem).rstrip("0123456789") in frame_prefixes)
        ]
        if not clashing:
            return [OutputName(stem, file) for stem, file in zip(stems, files, strict=True)]
        for position in clashing:
            stems[position] = files[position]


def output_stems(paths: Sequence[str]) -> dict[str, str]:
    """The stem of each image's label file."""
    unique = list(dict.fromkeys(paths))
    return {path: name.stem for path, name in zip(unique, output_names(relative_paths(unique)), strict=True)}


def relative_paths(paths: Sequence[str]) -> list[str]:
    """Each file's path below the folder that all of them share. On Windows, that may begin with a drive's letter."""
    absolute = [Path(os.path.abspath(path)) for path in paths]
    depth = 0
    for parts in zip(*{path.parent.parts for path in absolute}, strict=False):
        if len(set(parts)) > 1:
            break
        depth += 1
    return ["/".join(part.strip(":\\") for part in path.parts[depth:]) for path in absolute]


def without_number(stem: str) -> str:
    """The stem of the video that a frame is from, or of the image that a crop is from."""
    return _NUMBER_AT_END.sub("", stem)


def safe_name(name: str) -> str:
    """A name as one part of a path, on any system."""
    safe = _UNSAFE.sub("_", name[:_MAX_NAME_LENGTH])
    return f"{safe}_" if not safe or safe.lower() in _WINDOWS_DEVICES else safe


def safe_names(names: Iterable[str]) -> list[str]:
    """Each name as one part of a path. Those that come out alike are numbered by their position."""
    safe = [safe_name(name) for name in names]
    counts = Counter(_key(name) for name in safe)
    return distinct([f"{name}_{number}" if counts[_key(name)] > 1 else name for number, name in enumerate(safe)])


def distinct(names: Sequence[str]) -> list[str]:
    """The names, with `~2`, `~3`... before the suffix of each that a filesystem could take for an earlier one."""
    taken = {_key(name) for name in names}
    seen = set()
    result = []
    for name in names:
        chosen = name
        if _key(name) in seen:
            stem, suffix = os.path.splitext(name)
            number = 2
            while _key(chosen) in taken:
                chosen = f"{stem}~{number}{suffix}"
                number += 1
            taken.add(_key(chosen))
        seen.add(_key(name))
        result.append(chosen)
    return result


def _key(name: str) -> str:
    """Equal for names that macOS or Windows takes for the same file."""
    return text.normal(name).casefold()
