"""Names for outputs, such that no two inputs share one."""

import itertools
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path


def output_stems(paths: Sequence[str], videos: Collection[str] = ()) -> dict[str, str]:
    """A relative name for each file: its path below their common folder, with its suffix only where that is needed.

    A video's frames are named `<stem>_<frame>`, and `classes` is the list of names, so no image may be called either.
    """
    absolute = {path: Path(os.path.abspath(path)) for path in paths}
    folders = {path.parent.parts for path in absolute.values()}
    depth = len(list(itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*folders, strict=False))))
    relative = {path: Path(*(part.strip(":\\") for part in full.parts[depth:])) for path, full in absolute.items()}
    stems = {path: short.with_suffix("").as_posix() for path, short in relative.items()}
    counts = Counter(stem.casefold() for stem in ["classes", *stems.values()])
    video_stems = {stems[video] for video in videos}
    return {
        path: relative[path].as_posix()
        if counts[stem.casefold()] > 1 or re.sub(r"_\d+$", "", stem) in video_stems - {stem}
        else stem
        for path, stem in stems.items()
    }


def safe_names(names: Sequence[str]) -> list[str]:
    """Each name as one part of a path, on any system. Those that come out alike are numbered."""
    safe = [
        re.sub(
            r'[\x00-\x1f/\\:*?"<>|]|^\.|[. ]$|(?<=^con)$|(?<=^nul)$|(?<=^aux)$|(?<=^prn)$',
            "_",
            name[:60],
            flags=re.IGNORECASE,
        )
        or "_"
        for name in names
    ]
    counts = Counter(name.casefold() for name in safe)
    return [f"{name}_{number}" if counts[name.casefold()] > 1 else name for number, name in enumerate(safe)]
