"""Whether val can stand for train: enough boxes of each class, and boxes of like sizes."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from boxwright.utils.boxes import Array, areas
from boxwright.utils.data.split import Split
from boxwright.utils.framing import Framing
from boxwright.utils.system import console

FEW_BOXES = 10  # with fewer, one box moves a class's recall by over a tenth
_SAMPLED_BOXES = 20_000
_QUARTILES = (25, 50, 75)
_UNLIKE_RATIO = 1.5  # between the two splits' sizes at one of the quartiles
_UNLIKE_DISTANCE = 0.25  # Kolmogorov and Smirnov's, between the two distributions
_CHANCE_DISTANCE = 1.63  # its 1% point, times the root of the sample's size


def warnings(splits: Mapping[str, Split], val_boxes: Mapping[str, int], framing: Framing) -> list[str]:
    """`val_boxes` counts those of each class."""
    return [*_rare_classes(val_boxes), *_unlike_sizes(splits["train"], splits["val"], framing)]


def _rare_classes(val_boxes: Mapping[str, int]) -> Iterator[str]:
    """A class that has no box at all has no AP, and the summary tells of it."""
    if rare := [f"{name} ({count})" for name, count in val_boxes.items() if 0 < count < FEW_BOXES]:
        yield (
            f"val has under {FEW_BOXES} boxes of {console.listing(rare)}. The AP of so rare a class is mostly chance, "
            "and counts in mAP as much as any other. Label more of them for val, or merge them with --classes."
        )


def _unlike_sizes(train: Split, val: Split, framing: Framing) -> Iterator[str]:
    """Boxes of one image tend to be of one size, so a sample is worth its number of images at most."""
    train_sides, val_sides = _box_sides(train, framing), _box_sides(val, framing)
    if not len(train_sides) or not len(val_sides):
        return
    chance = _CHANCE_DISTANCE * math.sqrt(1 / min(len(train), len(train_sides)) + 1 / min(len(val), len(val_sides)))
    usual, found = np.percentile(train_sides, _QUARTILES), np.percentile(val_sides, _QUARTILES)
    ratio = np.maximum(usual / found, found / usual).max()
    if ratio >= _UNLIKE_RATIO and _distance(train_sides, val_sides) >= max(_UNLIKE_DISTANCE, chance):
        yield (
            f"val's boxes are unlike train's in size: at {framing}, the middle half are {found[0]:.0f} to "
            f"{found[-1]:.0f} px a side, against {usual[0]:.0f} to {usual[-1]:.0f}. If val is like the images that "
            "the model will meet, add such images to train. If not, its mAP says little about them."
        )


def _box_sides(split: Split, framing: Framing) -> Array:
    """The root of each box's area as the network sees it, sorted."""
    if not len(split):
        return np.zeros(0)
    boxes, image_sizes = split.sample_boxes(_SAMPLED_BOXES)
    return np.sort(np.sqrt(areas(boxes)) * framing.scales(image_sizes)[:, 0])


def _distance(first: Array, second: Array) -> float:
    """The largest gap between the cumulative distributions of two sorted samples."""
    both = np.concatenate([first, second])
    gaps = np.searchsorted(first, both, "right") / len(first) - np.searchsorted(second, both, "right") / len(second)
    return float(np.abs(gaps).max())
