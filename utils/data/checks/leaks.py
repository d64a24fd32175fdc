"""Near-duplicates across a dataset's splits, which make mAP look better than it will be on new images."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from boxwright.utils.data.dataset import Dataset
from boxwright.utils.data.duplicates.judging import KINDS, Kind
from boxwright.utils.data.duplicates.pairs import across
from boxwright.utils.data.sources.split_words import SPLITS
from boxwright.utils.system import console

_MEANINGS: dict[Kind, str] = {
    "copy": "copies",
    "same_objects": "the same objects in the same view",
    "same_video": "neighbouring frames of a video",
}


class Leak(NamedTuple):
    """A row of duplicates.csv."""

    image: str
    other: str
    image_split: str
    other_split: str
    kind: Kind
    similarity: float


def find_leaks(dataset: Dataset) -> list[Leak]:
    """Those of val in train, and of test in both. The closest come first."""
    splits = [dataset.splits[name] for name in SPLITS if name in dataset.splits]
    leaks = []
    for other, split in itertools.combinations(splits, 2):
        if split.fingerprint == other.fingerprint:  # one set serves as both, which the summary says
            continue
        for pair in across(split, other):
            paths = split.path(pair.image), other.path(pair.other)
            leaks.append(Leak(*paths, split.name, other.name, pair.kind, round(pair.similarity, 3)))
    return sorted(leaks, key=lambda leak: (KINDS.index(leak.kind), -np.nan_to_num(leak.similarity)))


def leak_warnings(leaks: Sequence[Leak], dataset: Dataset) -> Iterator[str]:
    """A sentence for each two splits. An image counts once, under its closest kind."""
    closest: dict[tuple[str, str], dict[str, Kind]] = defaultdict(dict)
    for leak in leaks:
        closest[leak.image_split, leak.other_split].setdefault(leak.image, leak.kind)
    for (split, other), by_image in closest.items():
        kinds = list(by_image.values())
        counts = "; ".join(f"{_MEANINGS[kind]}: {kinds.count(kind):,}" for kind in KINDS if kind in kinds)
        yield (
            f"{other} has a near-duplicate of {len(kinds):,} of {split}'s "
            f"{console.count(len(dataset.splits[split]), 'image')} ({counts}), which flatters mAP."
        )
