"""Decoding, shrinking and letterboxing images, in the one way that train, val and detect share.

An image is an RGB uint8 array of (height, width, 3), upright by its EXIF orientation. A size is (width, height).
"""

import io
import math
import os
import struct
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import cv2
import numpy as np
from PIL import Image, ImageFile

from boxwright.utils import pixels
from boxwright.utils.boxes import Array
from boxwright.utils.errors import Failure, InputError
from boxwright.utils.pixels import as_rgb as as_rgb
from boxwright.utils.system import console, files, text

Size = tuple[int, int]

SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp"})
UNSUPPORTED_SUFFIXES = frozenset({".heic", ".heif", ".avif", ".gif", ".dng", ".cr2", ".nef", ".arw", ".jxl", ".dcm"})
MAX_PIXELS = 150_000_000
MAX_BYTES = 1_000_000_000
GREY = 114

_JPEG_START, _JPEG_SCAN, _JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_PNG_END = b"IEND\xaeB`\x82"
_REDUCED = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}
_FRAME_MARKERS = (0xFFC0, 0xFFC2)  # baseline and progressive
_IDLE_MARKERS = (0xFFE0, 0xFFE2, 0xFFFE, 0xFFDB, 0xFFC4, 0xFFDD)  # JFIF, colour profile, comment and tables
_SAMPLE_BYTES = 4096
_ORIENTATION = 0x0112
_REPLACE = "Replace or remove the file."


@dataclass(frozen=True)
class Header:
    size: Size
    digest: int  # of the file's length and both its ends: equal files have equal digests
    turned: bool  # EXIF swaps the stored width and height
    black: bool  # it has 16 bits, and next to nothing in the upper 8


def inspect(path: str) -> Header:
    """Read an image's header. Its pixels are decoded only if the file does not end as its format should."""
    try:
        with open(path, "rb", buffering=_SAMPLE_BYTES) as file:
            ends = file.read(_SAMPLE_BYTES)
            size, turned, deep = _plain_jpeg_size(ends), False, False
            if size is None:
                image = _open(file, path)
                (size, turned), deep = _upright_size(image), ";16" in str(image.tile)
            byte_count = file.seek(0, os.SEEK_END)
            if byte_count > len(ends):
                file.seek(max(byte_count - _SAMPLE_BYTES, len(ends)))
                ends += file.read()
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", _REPLACE, path) from None
    digest = (byte_count & 0xFFFFFFFF) << 32 | zlib.crc32(ends)
    if ends.endswith((_JPEG_END, _PNG_END)) and not deep:
        return Header(size, digest, turned, black=False)
    decoded = read(path)
    return Header((decoded.shape[1], decoded.shape[0]), digest, turned, black=deep and decoded.max() < 16)


def read(path: str | Path) -> Array:
    """Decode an image at its full size."""
    content = text.read_bytes(path, MAX_BYTES)
    _open(io.BytesIO(content), path)
    return _decode(content, path, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)


def read_shrunk(path: str, size: Size, long_side: int) -> Array:
    """Decode an image whose `size` is known, and shrink it. A large JPEG is decoded at a fraction of its size."""
    content = text.read_bytes(path, MAX_BYTES)
    # The margin leaves the last step of the way to our own filter.
    factors = [factor for factor in _REDUCED if max(size) / factor >= 1.5 * long_side]
    factor = factors[0] if factors and content.startswith(_JPEG_START) else 1
    image = _decode(content, path, _REDUCED.get(factor, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR))
    if any(abs(found - side / factor) > 1 for found, side in zip(image.shape[1::-1], size, strict=True)):
        raise InputError("its size has changed since the dataset was scanned", "Run again without --trust-index.", path)
    return resize(image, shrunk_size(size, long_side))


def from_pil(image: Image.Image) -> Array:
    """The pixels of an image that Pillow holds, by the same rules as those of a file."""
    image.load()  # a PNG's EXIF may follow its pixels
    is_deep = image.mode.startswith(("I", "F"))
    stored = np.asarray(image if is_deep else image.convert("RGB"))
    return pixels.turn_upright(as_rgb(stored), pixels.orientation_of(image))


def size_of(image: Array) -> Size:
    height, width = image.shape[:2]
    return width, height


def shrunk_size(size: Size, long_side: int) -> Size:
    return scaled_size(size, min(long_side / max(size), 1))


def scaled_size(size: Size, scale: float) -> Size:
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def resize(image: Array, size: Size) -> Array:
    """Shrink by averaging areas, which does not alias, or enlarge linearly."""
    if size_of(image) == size:
        return image
    shrinks = max(size) < max(size_of(image))
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


def write(path: Path, image: Array) -> None:
    """Encode by the path's suffix. cv2.imwrite would fail in silence."""
    suffix = ".jpg" if path.suffix.lower() in (".jfif", ".mpo") else path.suffix
    done, content = cv2.imencode(suffix, cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    if not done:
        raise Failure(f"{path}: the image cannot be encoded.")
    with files.atomic(path, sync=False) as file:
        file.write(content.tobytes())


def fit_to_stride(side: int, stride: int) -> int:
    """The --imgsz that a model can take. BatchNorm needs more than one cell."""
    fitted = max(math.ceil(side / stride), 2) * stride
    if fitted != side:
        console.notice(f"--imgsz {side} is rounded up to {fitted}, a multiple of the model's stride of {stride}.")
    return fitted


@dataclass(frozen=True)
class Placement:
    """Where an image lies on the canvas that the network sees."""

    original: Size
    scaled: Size
    canvas: Size

    @property
    def offset(self) -> Size:
        return (self.canvas[0] - self.scaled[0]) // 2, (self.canvas[1] - self.scaled[1]) // 2

    def apply(self, image: Array) -> Array:
        left, top = self.offset
        right = self.canvas[0] - self.scaled[0] - left
        bottom = self.canvas[1] - self.scaled[1] - top
        scaled = resize(image, self.scaled)
        return cv2.copyMakeBorder(scaled, top, bottom, left, right, cv2.BORDER_CONSTANT, value=(GREY, GREY, GREY))

    def to_canvas(self, corners: Array) -> Array:
        """Move (n, 4) corners from the image's pixels to the canvas's."""
        scale = _for_corners(self.scaled) / _for_corners(self.original)
        moved: Array = corners * scale + _for_corners(self.offset)
        return moved.astype(np.float32)

    def to_image(self, corners: Array) -> Array:
        """Move (n, 4) corners from the canvas to the image, and cut them off at its edges."""
        scale = _for_corners(self.original) / _for_corners(self.scaled)
        moved = (corners - _for_corners(self.offset)) * scale
        inside: Array = moved.clip(0, _for_corners(self.original))
        return inside.astype(np.float32)


def _for_corners(pair: Size) -> Array:
    x, y = pair
    return np.array([x, y, x, y])


@dataclass(frozen=True)
class Letterbox:
    """Scales an image to fit `size` and pads it with grey.

    The canvas depends on the image alone, so predictions do not change with the batch or the number of ranks.
    """

    size: Size
    stride: int = 0  # pad to the next multiple of this only; with 0, to all of `size`
    margin: float = 0  # strides of further padding, which helps with objects at the edge

    def place(self, original: Size) -> Placement:
        scale = min(self.size[0] / original[0], self.size[1] / original[1])
        scaled = scaled_size(original, scale)
        if not self.stride:
            return Placement(original, scaled, self.size)
        width, height = (math.ceil(side / self.stride + self.margin) * self.stride for side in scaled)
        return Placement(original, scaled, (width, height))


def _open(file: IO[bytes], path: str | Path) -> ImageFile.ImageFile:
    too_large = InputError(
        f"it has more than the limit of {MAX_PIXELS:,} pixels", "Shrink it or cut it into tiles.", path
    )
    try:
        image = Image.open(file, formats=("JPEG", "PNG", "BMP", "TIFF", "WEBP"))
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception:  # Pillow's parsers raise whatever a damaged file leads them into
        raise InputError("not an image that can be read", _REPLACE, path) from None
    if image.width * image.height > MAX_PIXELS:
        raise too_large
    return image


def _plain_jpeg_size(start: bytes) -> Size | None:
    """The size of an ordinary JPEG that has no EXIF, from its first bytes. Pillow would take half of a scan's time."""
    at = 2
    while start.startswith(_JPEG_START) and at + 9 <= len(start):
        marker, length, bits, height, width = struct.unpack_from(">HHBHH", start, at)
        if marker in _FRAME_MARKERS and bits == 8 and 0 < width * height <= MAX_PIXELS:
            return width, height
        if marker not in _IDLE_MARKERS:
            break
        at += 2 + length
    return None


def _upright_size(image: Image.Image) -> tuple[Size, bool]:
    """Pillow turns the size of a TIFF itself, and of no other format."""
    orientation = 1
    if content := image.info.get("exif"):
        exif = Image.Exif()
        with suppress(Exception):  # damaged EXIF turns nothing
            exif.load(content)
            orientation = exif.get(_ORIENTATION, 1)
    turned = orientation in (5, 6, 7, 8) and image.format != "TIFF"
    return (image.height, image.width) if turned else image.size, turned


def _decode(content: bytes, path: str | Path, flags: int) -> Array:
    def attempt(ending: bytes = b"") -> Array | None:
        with suppress(cv2.error):
            return cv2.imdecode(np.frombuffer(content + ending, np.uint8), flags)
        return None

    if not content.startswith(_JPEG_START) or content.rfind(_JPEG_END) > content.rfind(_JPEG_SCAN):
        image = attempt()
    else:
        # A JPEG that lacks only its end marker decodes the same whatever follows. One that is cut off does not.
        image, padded = attempt(_JPEG_END), attempt(b"\x55" * 64 + _JPEG_END)
        if image is not None and not np.array_equal(image, padded):  # type: ignore[arg-type]
            image = None
    if image is None:
        raise InputError("the image is cut off or damaged", _REPLACE, path)
    return as_rgb(image, order="BGR")
