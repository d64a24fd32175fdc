"""Images in, boxes in image pixels out: letterbox, forward pass and non-maximum suppression."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, overload

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

from boxwright.models.detector import Detector
from boxwright.models.foreign.onnx_file import OnnxNetwork
from boxwright.models.heads.base import Predictions
from boxwright.models.inference.suppression import Suppression
from boxwright.utils.boxes import Array, Detections, areas
from boxwright.utils.data.samples.render import to_input
from boxwright.utils.errors import InputError
from boxwright.utils.images import GREY, Letterbox, Placement, Size, as_rgb, fit_to_stride, read
from boxwright.utils.system import hardware

Network = Detector | OnnxNetwork
Picture = str | os.PathLike[str] | Array | Image.Image

_VIEWS = ((1.0, False), (0.83, True), (0.67, False))  # the scale of each pass of --augment, and whether it is flipped


class Predictor:
    """A trained model, ready to be called on images."""

    def __init__(
        self,
        network: Network,
        device: torch.device,
        *,
        size: Sequence[int] = (),
        half: bool = False,
        augment: bool = False,
        suppression: Suppression | None = None,
    ) -> None:
        if isinstance(network, Detector):
            network = network.fused().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        elif half or (augment and network.fixed_size):
            raise InputError(
                "an ONNX file runs in the precision and at the size that it was exported with",
                "Export it with --half, or with --dynamic for --augment.",
            )
        self.network, self.device, self.half, self.augment = network, device, half, augment
        self.suppression = suppression or Suppression()
        self.names = network.names
        self._renumbering: Tensor | None = None
        sides = [fit_to_stride(side, network.stride) for side in size or [network.image_size]]
        self.size: Size = network.fixed_size or (sides[-1], sides[0])
        if size and self.size != (sides[-1], sides[0]) and list(sides) != [max(self.size)]:
            raise InputError(
                f"this ONNX file takes --imgsz {self.size[1]} {self.size[0]} only",
                "Export it again at your size, or with --dynamic.",
            )
        self._pads_fully = network.fixed_size is not None or len(sides) == 2

    def load_weights(self, model: Detector) -> None:
        """Take the present weights of an unfused model of the same architecture. It is far cheaper than a new copy."""
        assert isinstance(self.network, Detector)
        self.network.load_unfused(model)

    def rename(self, names: Sequence[str], numbers: Mapping[int, int]) -> None:
        """Report classes under other numbers and names. Several may become one, and the rest are dropped."""
        self.names = tuple(names)
        if numbers != {number: number for number in range(len(self.network.names))}:
            self._renumbering = torch.tensor(list(numbers.items()), device=self.device).T

    def letterbox(self, margin: float = 0) -> Letterbox:
        return Letterbox(self.size, 0 if self._pads_fully else self.network.stride, margin)

    @overload
    def __call__(
        self, images: list[Any] | tuple[Any, ...], conf: float | None = None, iou: float | None = None
    ) -> list[Detections]: ...
    @overload
    def __call__(self, images: Picture, conf: float | None = None, iou: float | None = None) -> Detections: ...
    def __call__(self, images: Any, conf: float | None = None, iou: float | None = None) -> Any:
        """Detect objects in a path, an RGB array or a PIL image, or in each of a list of them."""
        changes: dict[str, Any] = {
            key: value for key, value in (("confidence", conf), ("iou", iou)) if value is not None
        }
        suppression = dataclasses.replace(self.suppression, **changes)
        several = isinstance(images, list | tuple)
        found = [self.detect([_pixels(image)], suppression)[0] for image in (images if several else [images])]
        return found if several else found[0]

    def detect(self, images: Sequence[Array], suppression: Suppression | None = None) -> list[Detections]:
        """Detect objects in RGB images. Those that get the same canvas share a forward pass."""
        placements = [self.letterbox().place((image.shape[1], image.shape[0])) for image in images]
        found: dict[int, Detections] = {}
        for canvas in dict.fromkeys(placement.canvas for placement in placements):
            members = [number for number, placement in enumerate(placements) if placement.canvas == canvas]
            pixels = torch.from_numpy(np.stack([placements[number].apply(images[number]) for number in members]))
            predictions = self.forward(to_input(pixels.to(self.device)))
            found |= zip(
                members, self.finish(predictions, [placements[number] for number in members], suppression), strict=True
            )
        return [found[number] for number in range(len(images))]

    @torch.no_grad()
    def forward(self, inputs: Tensor) -> Predictions:
        """Decoded predictions, from every view if it augments."""
        views = [self._view(inputs, scale, flip) for scale, flip in (_VIEWS if self.augment else _VIEWS[:1])]
        return Predictions(*(torch.cat(parts, 1) for parts in zip(*views, strict=True))) if self.augment else views[0]

    def finish(
        self,
        predictions: Predictions,
        placements: Sequence[Placement],
        suppression: Suppression | None = None,
    ) -> list[Detections]:
        """Suppress each image's predictions, and move what remains from the canvas to the image."""
        found, class_scores = [], predictions.scores
        if self._renumbering is not None:
            own, new = self._renumbering
            taken = class_scores[..., own]
            class_scores = taken.new_zeros(*taken.shape[:2], len(self.names)).scatter_reduce_(
                2, new.expand_as(taken), taken, "amax"
            )
        survivors = (suppression or self.suppression).apply(predictions.boxes, class_scores)
        for (corners, scores, classes), placement in zip(survivors, placements, strict=True):
            boxes = placement.to_image(corners)
            inside = areas(boxes) > 0  # the others lay in the padding
            names = [self.names[number] for number in classes[inside].tolist()]
            found.append(Detections(boxes[inside], scores[inside], classes[inside], names))
        return found

    def _view(self, inputs: Tensor, scale: float, flip: bool) -> Predictions:
        width = inputs.shape[3]
        if scale != 1:
            inputs = functional.interpolate(inputs.flip(3) if flip else inputs, scale_factor=scale, mode="bilinear")
            right, bottom = (
                math.ceil(side / self.network.stride) * self.network.stride - side for side in inputs.shape[:1:-1]
            )
            inputs = functional.pad(inputs, (0, right, 0, bottom), value=GREY / 255)
        with hardware.autocast(self.device, "fp16" if self.half else "off"):
            predictions = self.network.predict(inputs)
        if scale != 1:
            predictions.boxes.div_(scale)
        if flip:
            predictions.boxes[..., 0].neg_().add_(width)
        return predictions


def _pixels(image: Picture) -> Array:
    if isinstance(image, Image.Image):
        upright = ImageOps.exif_transpose(image)
        image = np.asarray(upright if upright.mode == "I;16" else upright.convert("RGB"))
    if not isinstance(image, np.ndarray):
        return read(os.fspath(image))
    if not image.size or image.ndim not in (2, 3) or image.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(
            f"an array of shape {image.shape} is no image", "Give (height, width, 3) RGB, or a list of such."
        )
    return as_rgb(image)
