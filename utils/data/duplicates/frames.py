"""What the names of images say about the videos that they were taken from."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from boxwright.utils.data.sources.split_words import split_in

_ENDING = re.compile(r"(_[a-z]+\.rf\.[0-9a-f]+)?\.\w+$")  # a suffix, and what Roboflow puts before it
_LAST_NUMBER = re.compile(r"(.*?)(\d{1,12})\D*")
_FRAME_DIGITS = 3
_VIDEO_WORD = re.compile(r"(?<![a-z])(video|vid|clip|frame|seq|sequence|youtube)s?(?![a-z])")
_VIDEO_FILE = re.compile(r"[-_.](mp4|mov|avi|mkv|webm|m4v|mpe?g|mts|wmv)[-_.#]")


class Sign(Enum):
    """What tells that a series of numbered names is a video, the surest first."""

    FILE = auto()  # dive_mp4-12.jpg
    WORD = auto()  # frame_000340.png, clip7/12.jpg
    TWO_NUMBERS = auto()  # cam2_0340.jpg: one for the recording, and a long one for the frame


class Video(NamedTuple):
    frames: list[int]  # places in the list of paths, in the order of their numbers
    sign: Sign


def videos(paths: Iterable[str]) -> list[Video]:
    """The series of names that differ in their last number only, and may be frames. `IMG_0340.jpg` is a photo."""
    series: dict[tuple[str, Sign], list[tuple[int, int]]] = defaultdict(list)
    for place, path in enumerate(paths):
        folder, name = os.path.split(path.lower())
        if not (match := _LAST_NUMBER.fullmatch(_ENDING.sub("", name))):
            continue
        title, number = match.groups()
        full_title = f"{_own_name(folder)}/{title}"
        if _VIDEO_FILE.search(title):
            series[title, Sign.FILE].append((int(number), place))
        elif _VIDEO_WORD.search(full_title):
            series[full_title, Sign.WORD].append((int(number), place))
        elif len(number) >= _FRAME_DIGITS and re.search(r"\d", full_title):
            series[full_title, Sign.TWO_NUMBERS].append((int(number), place))
    return [Video([place for _, place in sorted(frames)], sign) for (_, sign), frames in series.items()]


@functools.lru_cache(maxsize=1024)
def _own_name(folder: str) -> str:
    """A folder's name, unless it is that of a whole split."""
    name = os.path.basename(folder)
    return "" if name in ("images", "frames") or split_in(Path(name)) else name
