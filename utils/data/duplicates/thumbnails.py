"""A small grey square of each image of an index, kept in the cache."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np

from boxwright.utils import images
from boxwright.utils.boxes import Array
from boxwright.utils.data import cache
from boxwright.utils.data.sources.index import Index
from boxwright.utils.errors import InputError
from boxwright.utils.system import console, hardware
from boxwright.utils.system.overlap import chunked

SIDE = 64


def thumbnails_of(index: Index) -> Array:
    """(images, SIDE, SIDE) uint8, memory-mapped. A change of labels does not make them anew."""
    key = cache.key(SIDE, cache.stamp(map(index.path, range(len(index)))))
    file = cache.folder() / "images" / f"thumbnails-{key}.bin"

    def build() -> None:
        with (
            tempfile.TemporaryFile(dir=file.parent) as scratch,
            ThreadPoolExecutor(hardware.cpu_count()) as threads,
            console.progress("Reading the images to compare them", len(index), unit=" images", delay=1) as bar,
        ):
            for chunk in chunked(range(len(index))):
                scratch.write(b"".join(threads.map(lambda row: grey_square(index, row, SIDE).tobytes(), chunk)))
                bar.update(len(chunk))
            scratch.flush()
            cache.write_arrays(file, {}, {"pixels": np.memmap(scratch, np.uint8, "r", shape=(len(index), SIDE, SIDE))})

    _, arrays = cache.obtain_arrays(file, build)
    return arrays["pixels"]


def grey_square(index: Index, row: int, side: int) -> Array:
    """An image, squeezed to (side, side)."""
    width, height = index.sizes[row].tolist()
    try:
        image = images.read_shrunk(index.path(row), (width, height), 3 * side)
    except InputError:  # training names an image that was damaged since the scan
        return np.zeros((side, side), np.uint8)
    return cv2.resize(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), (side, side), interpolation=cv2.INTER_AREA)
