"""Images in, boxes in image pixels out: letterbox, forward pass and non-maximum suppression."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, overload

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


class _View(NamedTuple):
    scale: float = 1
    flipped: bool = False


_AUGMENTED_VIEWS = (_View(), _View(0.83, flipped=True), _View(0.67))  # the passes of --augment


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
        self.network = network
        self.device = device
        self.half = half
        self.augment = augment
        self.suppression = suppression or Suppression()
        self.names = network.names
        self.size = _input_size(network, size)
        self._pads_fully = network.fixed_size is not None or len(size) == 2
        self._renumbering: Tensor | None = None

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
        """How images get onto the canvas, with `margin` strides of padding beyond what the network needs."""
        return Letterbox(self.size, 0 if self._pads_fully else self.network.stride, margin)

    @overload
    def __call__(
        self, images: list[Any] | tuple[Any, ...], conf: float | None = None, iou: float | None = None
    ) -> list[Detections]: ...
    @overload
    def __call__(self, images: Picture, conf: float | None = None, iou: float | None = None) -> Detections: ...
    def __call__(self, images: Any, conf: float | None = None, iou: float | None = None) -> Any:
        """Detect objects in a path, an RGB array or a PIL image, or in each of a list of them."""
        suppression = self.suppression
        if conf is not None:
            suppression = dataclasses.replace(suppression, confidence=conf)
        if iou is not None:
            suppression = dataclasses.replace(suppression, iou=iou)
        if isinstance(images, list | tuple):
            return [self.detect([_pixels(image)], suppression)[0] for image in images]
        return self.detect([_pixels(images)], suppression)[0]

    def detect(self, images: Sequence[Array], suppression: Suppression | None = None) -> list[Detections]:
        """Detect objects in RGB images. Those that get the same canvas share a forward pass."""
        letterbox = self.letterbox()
        placements = [letterbox.place((image.shape[1], image.shape[0])) for image in images]
        by_canvas: dict[Size, list[int]] = defaultdict(list)
        for number, placement in enumerate(placements):
            by_canvas[placement.canvas].append(number)

        found: dict[int, Detections] = {}
        for members in by_canvas.values():
            pixels = np.stack([placements[number].apply(images[number]) for number in members])
            predictions = self.forward(to_input(torch.from_numpy(pixels).to(self.device)))
            detections = self.finish(predictions, [placements[number] for number in members], suppression)
            found.update(zip(members, detections, strict=True))
        return [found[number] for number in range(len(images))]

    @torch.no_grad()
    def forward(self, inputs: Tensor) -> Predictions:
        """The decoded predictions for (batch, 3, height, width) inputs, from every view if it augments."""
        if not self.augment:
            return self._predict(inputs, _View())
        views = [self._predict(inputs, view) for view in _AUGMENTED_VIEWS]
        return Predictions(*(torch.cat(parts, 1) for parts in zip(*views, strict=True)))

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

    def _predict(self, inputs: Tensor, view: _View) -> Predictions:
        """The predictions for one view of the inputs, with the boxes back in the inputs' own pixels."""
        width = inputs.shape[3]
        if view.flipped:
            inputs = inputs.flip(3)
        if view.scale != 1:
            inputs = _rescale(inputs, view.scale, self.network.stride)
        with hardware.autocast(self.device, "fp16" if self.half else "off"):
            predictions = self.network.predict(inputs)
        if view.scale != 1:
            predictions.boxes.div_(view.scale)
        if view.flipped:
            predictions.boxes[..., 0] = width - predictions.boxes[..., 0]
        return predictions


def _input_size(network: Network, imgsz: Sequence[int]) -> Size:
    """The (width, height) that images are fitted into, from --imgsz: nothing, a long side, or height and width."""
    sides = [fit_to_stride(side, network.stride) for side in imgsz or [network.image_size]]
    asked = sides[-1], sides[0]
    fixed = network.fixed_size
    if fixed is None:
        return asked
    if imgsz and asked != fixed and sides != [max(fixed)]:
        raise InputError(
            f"this ONNX file takes --imgsz {fixed[1]} {fixed[0]} only",
            "Export it again at your size, or with --dynamic.",
        )
    return fixed


def _rescale(inputs: Tensor, scale: float, stride: int) -> Tensor:
    """Scale (batch, 3, height, width) inputs, and pad their right and bottom to a multiple of the stride."""
    scaled = functional.interpolate(inputs, scale_factor=scale, mode="bilinear")
    height, width = scaled.shape[2:]
    return functional.pad(scaled, (0, -width % stride, 0, -height % stride), value=GREY / 255)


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
