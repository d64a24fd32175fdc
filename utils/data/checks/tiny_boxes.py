"""Whether shrinking leaves many boxes too small to learn, and the --tile that would keep them."""

import math

import numpy as np

from boxwright.utils.data.samples.sampler import sample_count
from boxwright.utils.data.split import Split
from boxwright.utils.framing import Framing
from boxwright.utils.options.common import TILE

SMALL = 8  # pixels of a box's shorter side, up to which it is hard to learn: the finest stride of the usual models
_MANY = 0.15  # of the training boxes
_SERVED = 0.9  # the share of those small boxes that the advised tile is to make larger than that
_TILE_STEP = 32
_SAMPLE = 20_000


def tile_advice(split: Split, framing: Framing) -> str:
    """A warning with its remedy, or nothing if few boxes are small, or if tiles would not halve their number."""
    boxes, image_sizes = split.sample_boxes(_SAMPLE)
    shorter_sides = (boxes[:, 2:] - boxes[:, :2]).min(1)
    is_small = shorter_sides * framing.scales(image_sizes)[:, 0] <= SMALL
    if is_small.sum() <= _MANY * len(boxes):
        return ""

    side = framing.long_side
    too_large = side * float(np.quantile(shorter_sides[is_small], 1 - _SERVED)) / SMALL
    tile = (math.ceil(too_large / _TILE_STEP) - 1) * _TILE_STEP
    # A tile that is smaller than the canvas would only be enlarged, and one that holds a whole image cuts nothing.
    tiled = Framing.square(side, min(max(tile, side), TILE["high"]))
    is_still_small = shorter_sides * tiled.scales(image_sizes)[:, 0] <= SMALL
    samples = sample_count(split, tiled)
    if 2 * is_still_small.sum() > is_small.sum() or samples == len(split):
        return ""
    return (
        f"{is_small.mean():.0%} of the training boxes have a side of {SMALL} px or less at {framing}, which is hard to "
        f"learn. With --tile {tiled.tile} --img {side}, {is_still_small.mean():.0%} would have, in an epoch of "
        f"{samples:,} windows."
    )
