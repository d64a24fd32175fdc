"""The rules that turn stored values into the pixels that a model sees: upright, RGB, and 8 bits a channel."""

import math
from contextlib import suppress

import cv2
import numpy as np
from PIL import Image

from boxwright.utils.boxes import Array

UPRIGHT = 1  # the EXIF orientation of an image that needs no turning

_ORIENTATION_TAG = 0x0112
# For each EXIF orientation: whether rows and columns swap, and then cv2.flip's code for the mirroring, if any.
_TURNS = {2: (False, 1), 3: (False, -1), 4: (False, 0), 5: (True, None), 6: (True, 1), 7: (True, -1), 8: (True, 0)}
_USUAL_BITS = (8, 10, 12, 14, 16)
_USUAL_SIGNED_BITS = (8, 10, 12, 14, 15, 16)
_OUTLIER_SHARE = 1e-4  # of the pixels, at each end of the range: hot and dead ones
_FLOAT_OVERSHOOT = 0.1  # of the range, at each end: resampling and sharpening leave such values
_MIN_GREY_LEVELS = 32


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation that is still to be applied. Both Pillow and OpenCV turn a TIFF by themselves."""
    if image.format != "TIFF" and (content := image.info.get("exif")):
        exif = Image.Exif()
        with suppress(Exception):  # damaged EXIF turns nothing
            exif.load(content)
            return int(exif.get(_ORIENTATION_TAG, UPRIGHT))
    return UPRIGHT


def swaps_sides(orientation: int) -> bool:
    return orientation in _TURNS and _TURNS[orientation][0]


def turn_upright(image: Array, orientation: int) -> Array:
    swaps, flip_code = _TURNS.get(orientation, (False, None))
    if swaps:
        image = cv2.transpose(image)
    return image if flip_code is None else cv2.flip(image, flip_code)


def as_rgb(image: Array, order: str = "RGB") -> Array:
    """Three channels of 8 bits, from grey or colour of any depth. Alpha is dropped."""
    if image.ndim == 3:
        image = image[..., :3] if image.shape[2] >= 3 else image[..., 0]
    if image.dtype != np.uint8:
        image = _to_8_bits(image)
    if image.ndim == 2:
        return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB) if order == "BGR" else np.ascontiguousarray(image)


def is_blank(stored: Array, pixels: Array) -> bool:
    """Whether the pixels are of one colour, or a few extreme values have flattened all the others."""
    if (pixels[-1] == pixels[0, 0]).all() and (pixels == pixels[0, 0]).all():
        return True
    if stored.dtype == np.uint8:
        return False
    has_grey = ((pixels > 0) & (pixels < 255)).any()
    return not has_grey and len(np.unique(stored[np.isfinite(stored)])) > _MIN_GREY_LEVELS


def _to_8_bits(image: Array) -> Array:
    """Scale from the smallest usual range that holds the values, or else stretch the values' own range."""
    if image.dtype.kind == "b":
        image = image.astype(np.float32)
    low, high = _value_range(image)
    gain = _usual_gain(low, high, image.dtype)
    black = 0.0
    if high > low and (high - low) * gain < _MIN_GREY_LEVELS:
        black, gain = low, 255 / (high - low)

    with np.errstate(over="ignore", invalid="ignore"):
        levels = (image.astype(np.result_type(image.dtype, np.float32)) - black) * gain
    if image.dtype.kind == "f":
        levels = np.nan_to_num(levels.round(), nan=0)
    pixels: Array = levels.clip(0, 255).astype(np.uint8)
    return pixels


def _value_range(image: Array) -> tuple[float, float]:
    """The lowest and highest finite values, without the outliers unless nothing else varies."""
    values = image[np.isfinite(image)] if image.dtype.kind == "f" else image.ravel()
    if not values.size:
        return 0.0, 0.0
    height, width = image.shape[:2]
    channels = image.size // (height * width)
    outliers = min(math.ceil(_OUTLIER_SHARE * height * width) * channels, (values.size - 1) // 2)
    ends = [outliers, values.size - 1 - outliers]
    low, high = np.partition(values, ends)[ends]
    if low == high:
        low, high = values.min(), values.max()
    return float(low), float(high)


def _usual_gain(low: float, high: float, dtype: np.dtype[np.generic]) -> float:
    """Grey levels per unit in the smallest usual range that holds these values, or 0 if none does."""
    depths = _USUAL_SIGNED_BITS if dtype.kind == "i" else _USUAL_BITS
    ranges = [(2.0**bits - 1, 2.0 ** (8 - bits)) for bits in depths]
    overshoot = 0.0
    if dtype.kind == "f":
        ranges.insert(0, (1.0, 255.0))
        overshoot = _FLOAT_OVERSHOOT
    for white, gain in ranges:
        if low >= -overshoot * white and high <= (1 + overshoot) * white:
            return gain
    return 0.0
