"""Drawing boxes on images."""

import colorsys
import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from boxwright.utils import images
from boxwright.utils.boxes import Array, Detections
from boxwright.utils.data.dataset import Dataset
from boxwright.utils.data.samples.batches import Batch
from boxwright.utils.report.fonts import font_for, legible

SHEET_IMAGES = 16
_SHEET_SIDE = 1600
_MOST_CAPTIONS = 60  # on one tile of a sheet, beyond which they would hide it


def colour(number: int) -> tuple[int, int, int]:
    """Hues a golden angle apart, so that neighbouring classes differ clearly."""
    red, green, blue = colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.7, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw(
    image: Array, found: Detections, *, thickness: int | None = None, names: bool = True, scores: bool = True
) -> Array:
    """A copy of an image with boxes on it, the most confident on top."""
    picture = Image.fromarray(image)
    pen = ImageDraw.Draw(picture)
    thickness = thickness or max(round(max(picture.size) / 400), 1)
    for box, score, number, name in reversed(
        list(zip(found.boxes.tolist(), found.scores, found.classes, found.names, strict=True))
    ):
        pen.rectangle(box, outline=colour(number), width=thickness)
        if names:
            caption, font = legible(name) + (f" {score:.2f}" if scores else ""), _font(legible(name), 7 + 4 * thickness)
            _, _, width, height = pen.textbbox((2, 1), caption, font)
            left, top = max(min(box[0], picture.width - width - 2), 0), max(box[1] - height - 1, 0)
            pen.rectangle((left, top, left + width + 1, top + height + 1), colour(number))
            pen.text((left + 2, top), caption, "black", font)
    return np.asarray(picture)


def as_detections(boxes: Array, classes: Array, names: Sequence[str]) -> Detections:
    """Labels, to be drawn as detections are."""
    return Detections(boxes, np.ones(len(boxes)), classes.astype(int), [names[int(number)] for number in classes])


def write_sheet(
    path: Path, tiles: Sequence[tuple[Array, Detections]], scores: Sequence[bool] | bool, columns: int = 0
) -> None:
    """Images of one size in a grid, each with its boxes."""
    columns = columns or math.ceil(math.sqrt(len(tiles)))
    height, width = tiles[0][0].shape[:2]
    scale = min(max(max(width, height), 320), _SHEET_SIDE / columns) / max(width, height)
    width, height = size = images.scaled_size((width, height), scale)
    sheet = np.full((math.ceil(len(tiles) / columns) * (height + 4) - 4, columns * (width + 4) - 4, 3), 255, np.uint8)
    for number, (image, found) in enumerate(tiles):
        top, left = number // columns * (height + 4), number % columns * (width + 4)
        scaled = Detections(found.boxes * scale, found.scores, found.classes, found.names)
        with_scores = scores if isinstance(scores, bool) else scores[number]
        sheet[top : top + height, left : left + width] = draw(
            images.resize(image, size), scaled, names=len(found) <= _MOST_CAPTIONS, scores=with_scores
        )
    images.write(path, sheet)


def write_batch(path: Path, batch: Batch, names: Sequence[str]) -> None:
    """A batch with its labels, as the network sees it."""
    first = batch._replace(
        images=batch.images[:SHEET_IMAGES],
        colour_factors=None if batch.colour_factors is None else batch.colour_factors[:SHEET_IMAGES],
    )
    pixels = (first.inputs(batch.images.device).permute(0, 2, 3, 1) * 255).round().byte().numpy()
    rows = [batch.targets[batch.targets[:, 0] == number] for number in range(len(pixels))]
    write_sheet(
        path,
        [(image, as_detections(own[:, 2:], own[:, 1], names)) for image, own in zip(pixels, rows, strict=True)],
        scores=False,
    )


def write_turned(folder: Path, dataset: Dataset) -> None:
    """Draw the first images whose labels state width and height swapped, for the user to judge."""
    for split in dataset.splits.values():
        findings = (finding.file for finding in split.index.findings() if finding.kind == "turned")
        files = set(itertools.islice(findings, SHEET_IMAGES)) if "turned" in split.index.finding_counts else set()
        for image in (image for image in range(len(split) if files else 0) if split.path(image) in files):
            labels, path = split.labels(image), Path(split.path(image))
            picture = draw(images.read(path), as_detections(labels.boxes, labels.classes, dataset.names), scores=False)
            images.write(folder / f"{split.name}_{path.stem}.jpg", picture)


@functools.lru_cache(maxsize=1024)
def _font(text: str, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    file = None if text.isascii() else font_for(text)
    return ImageFont.truetype(file, size) if file else ImageFont.load_default(size)
