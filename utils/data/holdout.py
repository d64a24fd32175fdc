"""Making a val split out of train, for a dataset that has none."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from boxwright.utils.boxes import Array
from boxwright.utils.data.duplicates.pairs import groups
from boxwright.utils.data.split import Split
from boxwright.utils.system import console

_ONE_IN = 10
_LEAST_SHARE, _MOST_SHARE = 0.05, 0.2  # that whole groups should give val
_LARGEST_GROUP_SHARE = 0.5


class Holdout(NamedTuple):
    splits: dict[str, Split]
    regrouped: tuple[int, ...]  # the keys of the images that are not on the side which their names give them


def hold_out(whole: Split, by_groups: bool, regrouped: Collection[int] | None) -> Holdout:
    """A hash of its name decides an image's side, so that adding images moves none across.

    With `by_groups`, near-duplicates go to one side. An earlier run's `regrouped` repeats its split without a search.
    """
    if regrouped is None and by_groups and len(whole) > 1:
        regrouped = np.unique(_keys(whole)[_whole_groups(whole) != is_held_out(whole, ())]).tolist()
    moved = tuple(regrouped or ())
    held = is_held_out(whole, moved)
    if held.all() or not held.any():
        console.notice("there is no val split, and train is too small to spare a tenth, so it serves as both.")
        return Holdout({"train": whole, "val": whole.subset(np.ones_like(held), "val")}, moved)
    together = " Near-duplicates are kept on one side." if moved else ""
    console.notice(
        f"there is no val split, so {held.sum():,} of the {len(held):,} training images are held out for it.{together}"
    )
    return Holdout({"train": whole.subset(~held), "val": whole.subset(held, "val")}, moved)


def is_held_out(split: Split, regrouped: Collection[int]) -> Array:
    """Which of these images a run with this `regrouped` has in its val split."""
    by_name = split.index.name_hashes[split.rows] % _ONE_IN == 0
    held: Array = by_name ^ np.isin(_keys(split), np.array(list(regrouped), np.uint64))
    return held


def _keys(split: Split) -> Array:
    """A number for each image, the same wherever the dataset lies."""
    keys: Array = split.index.digests[split.rows] ^ split.index.name_hashes[split.rows]
    return keys


def _whole_groups(whole: Split) -> Array:
    """Which images are held out, where the lowest hash in a group decides for all of it."""
    _, group_of, sizes = np.unique(groups(whole.index), return_inverse=True, return_counts=True)
    hashes = np.full(len(sizes), np.iinfo(np.uint32).max, np.uint32)
    np.minimum.at(hashes, group_of, whole.index.name_hashes)
    is_held = hashes % _ONE_IN == 0
    shares = sizes / len(whole)
    if sizes.max() > 1 and len(whole) >= _ONE_IN and not _LEAST_SHARE <= shares[is_held].sum() <= _MOST_SHARE:
        is_held = _about_a_tenth(shares, order=np.lexsort((hashes, hashes % _ONE_IN)))
        if shares[is_held].sum() < _LEAST_SHARE:
            return is_held[group_of] | _end_of_group(whole, group_of == sizes.argmax())
    held: Array = is_held[group_of]
    return held


def _about_a_tenth(shares: Array, order: Array) -> Array:
    """Groups in their order, passing over the large ones. If only those are left, the smallest of them."""
    is_held = np.zeros(len(shares), bool)
    total = 0.0
    for group in order:
        if total < 1 / _ONE_IN and total + shares[group] <= _MOST_SHARE:
            is_held[group] = True
            total += shares[group]
    smallest = np.where(is_held, np.inf, shares).argmin()
    if total < _LEAST_SHARE and shares[smallest] <= _LARGEST_GROUP_SHARE:
        is_held[smallest] = True
    return is_held


def _end_of_group(whole: Split, is_member: Array) -> Array:
    """The last tenth of a group by name, which in a video has the fewest neighbours among the rest."""
    console.warn(
        f"{is_member.sum():,} of the {len(whole):,} images are one video or chain of near-duplicates, so val is "
        "its last tenth, and flatters mAP. Add a val split from another recording."
    )
    members = sorted(np.flatnonzero(is_member).tolist(), key=lambda image: _natural_order(whole.path(image)))
    held = np.zeros_like(is_member)
    held[members[-max(len(members) // _ONE_IN, 1) :]] = True
    return held


def _natural_order(path: str) -> str:
    """A sort key that puts `frame_9` before `frame_10`."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), path)
