"""Training by tiles: how many windows an epoch takes from each image, in which order, and where they lie."""

import numpy as np

from boxwright.utils.boxes import Array, areas
from boxwright.utils.data.samples.plan import MIN_AREA_LEFT, Source

AROUND_OBJECTS = 0.8  # the share of windows that are placed on an object; the others lie anywhere
# Every fourth batch goes on with the same images. With 1, 2 or 4 workers, one worker gets all of an image's windows.
LANES = 4


def window_counts(sizes: Array, tile: int) -> Array:
    """For (n, 2) sizes of images, as many windows as make up each one's area. A strip counts as a window wide."""
    counts: Array = np.ceil(sizes.clip(min=tile).prod(1, dtype=np.int64) / tile**2).astype(np.int64)
    return counts


def deal(images: Array, batch_count: int, batch_size: int) -> Array:
    """Lay out a list in which each image is repeated for its windows, as (batches, batch size).

    Each slot of each lane works through a stretch of the list. So a batch shows as many images as it has slots, while
    only the images that the lanes are at need to be kept decoded.
    """
    remaining = np.resize(images, batch_count * batch_size)
    order = np.empty((batch_count, batch_size), images.dtype)
    for lane in range(LANES):
        batches = order[lane::LANES]
        stretch, remaining = np.split(remaining, [batches.size])
        batches[:] = stretch.reshape(batch_size, len(batches)).T
    return order


def under_way(order: Array, batch: int) -> set[int]:
    """The images that the lanes are at, from this batch on. Those that came before them have had their windows."""
    return set(order[batch : batch + LANES].ravel().tolist())


def cut_window(whole: Source, pixels: Array, side: int, random: np.random.Generator) -> tuple[Source, Array]:
    """A random window of an image, and its boxes. Where the image is smaller than `side`, so is the window."""
    size = np.minimum(whole.size, side)
    left, top = _place(whole, size, random)
    width, height = size.tolist()
    boxes = (whole.boxes - (left, top, left, top)).clip(0, (width, height, width, height))
    # A box that is larger than the window is measured against the window.
    kept = areas(boxes) > MIN_AREA_LEFT * np.minimum(areas(whole.boxes), width * height)
    source = Source((width, height), boxes[kept], whole.classes[kept], window=side)
    return source, pixels[top : top + height, left : left + width]


def _place(whole: Source, size: Array, random: np.random.Generator) -> list[int]:
    """The left and top of a window: one that holds a random box, or lies inside it if the box is the larger."""
    room = np.array(whole.size) - size
    if len(whole.boxes) and random.random() < AROUND_OBJECTS:
        box = whole.boxes[random.integers(len(whole.boxes))]
        first, last = box[2:] - size, box[:2]
    else:  # reaching beyond the image gives its edges as many windows as its middle
        first, last = -size / 2, room + size / 2
    corner = first + (last - first) * random.random(2)
    return list(corner.round().clip(0, room).astype(int).tolist())
