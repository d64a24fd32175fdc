"""The model that Python programs call."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from boxwright.models.inference.loading import open_predictor
from boxwright.models.inference.predictor import Predictor
from boxwright.utils import images
from boxwright.utils.boxes import Array
from boxwright.utils.errors import InputError
from boxwright.utils.options.fields import parse
from boxwright.utils.options.model import ModelOptions


def load(
    path: str | Path,
    *,
    cfg: str = "",
    device: str = "",
    imgsz: int | Sequence[int] = (),
    tile: int | None = None,
    end_to_end: bool = False,
    half: bool = False,
    plugin: str | Path = "",
) -> "Model":
    """Open a weights file as a callable from images (paths, RGB arrays or PIL) to boxes, scores and class names."""
    given = {"weights": path, "cfg": cfg, "device": device, "imgsz": imgsz, "half": half, "plugin": plugin}
    given |= {"tile": tile, "end_to_end": end_to_end}
    return Model(open_predictor(ModelOptions(**parse(ModelOptions, given))))


class Model:
    """A predictor that takes any source. Its attributes are the predictor's: `names`, `network`, `size`, `detect`..."""

    _predictor: Predictor

    def __init__(self, predictor: Predictor) -> None:
        vars(self)["_predictor"] = predictor

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # copy and pickle ask before there is a predictor
            raise AttributeError(name)
        return getattr(self._predictor, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._predictor, name, value)

    def __call__(self, images: Any, conf: float | None = None, iou: float | None = None) -> Any:
        """Detect objects in a path, an RGB array or a PIL image, or in each of a list of them."""
        suppression = self._predictor.suppression
        if conf is not None:
            suppression = dataclasses.replace(suppression, confidence=conf)
        if iou is not None:
            suppression = dataclasses.replace(suppression, iou=iou)
        if isinstance(images, list | tuple):
            return [self._predictor.detect([_pixels(image)], suppression)[0] for image in images]
        return self._predictor.detect([_pixels(images)], suppression)[0]


def _pixels(image: str | os.PathLike[str] | Array | Image.Image) -> Array:
    if isinstance(image, Image.Image):
        return images.from_pil(image)
    if not isinstance(image, np.ndarray):
        return images.read(os.fspath(image))
    if not image.size or image.ndim not in (2, 3) or image.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(
            f"an array of shape {image.shape} is no image", "Give (height, width, 3) RGB, or a list of such."
        )
    return images.as_rgb(image)
