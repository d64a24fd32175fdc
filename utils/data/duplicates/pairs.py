"""The pairs of near-duplicates across two splits, and the groups that they form within one."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from boxwright.utils.boxes import Array
from boxwright.utils.data import cache
from boxwright.utils.data.duplicates import frames
from boxwright.utils.data.duplicates.judging import Images, Kind, are_frames, confirmed
from boxwright.utils.data.duplicates.neighbours import Known
from boxwright.utils.data.sources.index import Index
from boxwright.utils.data.split import Split
from boxwright.utils.system import console

_METHOD = 1  # part of the key of cached groups
_NEIGHBOURS = 8
_NEAR_FRAMES = 3  # places in the order of a video's frames


class Pair(NamedTuple):
    """Two images, each by its place in its split."""

    image: int
    other: int
    kind: Kind
    similarity: float  # NaN where only their names tell


def across(split: Split, other: Split) -> list[Pair]:
    """The near-duplicates that the images of `split` have in `other`."""
    if not len(split) or not len(other):
        return []
    ours, theirs = Images(split.index), Images(other.index)
    pairs = {(pair.image, pair.other): pair for pair in _frames_across(split, other, ours, theirs)}
    look_ups = Known(theirs.thumbnails, other.rows).neighbours(ours.thumbnails, split.rows, _NEIGHBOURS)
    with console.progress(f"Comparing {split.name} with {other.name}", len(split), unit=" images", delay=1) as bar:
        for image, neighbours in enumerate(look_ups):
            for twin, kind, similarity in confirmed(ours, split.rows[image], theirs, iter(neighbours)):
                twin = int(np.searchsorted(other.rows, twin))
                pairs[image, twin] = Pair(image, twin, kind, similarity)
            bar.update()
    return list(pairs.values())


def groups(index: Index) -> Array:
    """For each image, the first of those that a chain of near-duplicates joins it to. It is kept in the cache."""
    file = index.file.with_name(f"groups-{cache.key(_METHOD, index.file.name)}.bin")
    _, arrays = cache.obtain_arrays(file, lambda: cache.write_arrays(file, {}, {"groups": _find_groups(index)}))
    return arrays["groups"]


def _find_groups(index: Index) -> Array:
    images, rows = Images(index), np.arange(len(index))
    joined = _Groups(len(index))
    for video in frames.videos(map(index.path, range(len(index)))):
        for row, following in itertools.pairwise(video.frames):
            if are_frames(video.sign, images.thumbnails[row], images.thumbnails[following]):
                joined.join(row, following)
    look_ups = Known(images.thumbnails, rows).neighbours(images.thumbnails, rows, _NEIGHBOURS, earlier_only=True)
    with console.progress("Grouping near-duplicates", len(index), unit=" images", delay=1) as bar:
        for row, neighbours in enumerate(look_ups):
            strangers = (near for near in neighbours if joined.first(near.row) != joined.first(row))
            for twin, _, _ in confirmed(images, row, images, strangers):
                joined.join(row, twin)
            bar.update()
    return np.array([joined.first(row) for row in range(len(index))], np.int32)


class _Groups:
    """Disjoint sets of rows."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))

    def first(self, row: int) -> int:
        while self._parents[row] != row:
            self._parents[row] = self._parents[self._parents[row]]
            row = self._parents[row]
        return row

    def join(self, row: int, other: int) -> None:
        earlier, later = sorted((self.first(row), self.first(other)))
        self._parents[later] = earlier


def _frames_across(split: Split, other: Split, ours: Images, theirs: Images) -> Iterator[Pair]:
    """For each image of `split` that is named as a frame of a video, the nearest frame in `other`."""
    paths = itertools.chain(map(other.path, range(len(other))), map(split.path, range(len(split))))
    steps = sorted(range(-_NEAR_FRAMES, _NEAR_FRAMES + 1), key=abs)
    for video in frames.videos(paths):
        for position, place in enumerate(video.frames):
            near = [video.frames[position + step] for step in steps if 0 <= position + step < len(video.frames)]
            image, twin = place - len(other), next((frame for frame in near if frame < len(other)), None)
            if image < 0 or twin is None:
                continue
            if are_frames(video.sign, ours.thumbnails[split.rows[image]], theirs.thumbnails[other.rows[twin]]):
                yield Pair(image, twin, "same_video", np.nan)
