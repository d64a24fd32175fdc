"""Images in, boxes in image pixels out: letterbox, forward pass and non-maximum suppression."""

import copy
import dataclasses
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from boxwright.models.detector import Detector
from boxwright.models.foreign.onnx_file import OnnxNetwork
from boxwright.models.heads.base import Predictions
from boxwright.models.inference.suppression import Suppression
from boxwright.utils.boxes import Array, Detections, areas
from boxwright.utils.data.samples.render import to_input
from boxwright.utils.errors import InputError
from boxwright.utils.images import GREY, Letterbox, Placement, Size, as_rgb, fit_to_stride, from_pil, read
from boxwright.utils.system import console, hardware

Network = Detector | OnnxNetwork
Picture = str | os.PathLike[str] | Array | Image.Image


class _View(NamedTuple):
    scale: float = 1
    flipped: bool = False


class _Renaming(NamedTuple):
    """The network's classes as another set has them. Scores get a column only for a class that is given any."""

    sources: Tensor  # (kept,) the network's classes
    columns: Tensor  # (kept,) the column that each goes to
    classes: Array  # (columns,) the new number of each column


_AUGMENTED_VIEWS = (_View(), _View(0.83, flipped=True), _View(0.67))  # the passes of --augment
_NOT_FINITE = "the model's outputs are not finite, so objects are lost."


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
            network = network.fused().to(device, memory_format=hardware.memory_format(device))  # type: ignore[call-overload]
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
        self._renaming: _Renaming | None = None
        self._warnings: set[str] = set()  # each is given once, by this predictor or a renamed one

    def load_weights(self, model: Detector) -> None:
        """Take the present weights of an unfused model of the same architecture. It is far cheaper than a new copy."""
        assert isinstance(self.network, Detector)
        self.network.load_unfused(model)

    def renamed(self, names: Sequence[str], numbers: Mapping[int, int]) -> "Predictor":
        """A predictor of the same network that reports class `own` as `numbers[own]`.

        Several classes may become one, and the rest are dropped, both before suppression.
        """
        other = copy.copy(self)
        other.names = tuple(names)
        if numbers != {number: number for number in range(len(self.network.names))}:
            classes, columns = np.unique(list(numbers.values()), return_inverse=True)
            sources = torch.tensor(list(numbers), device=self.device)
            other._renaming = _Renaming(sources, torch.tensor(columns, device=self.device), classes)
        return other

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
        predictions = self._predict_views(inputs, self.half)
        if _NOT_FINITE not in self._warnings and not _is_finite(predictions):
            self._warnings.add(_NOT_FINITE)
            console.warn(f"{_NOT_FINITE} {self._why_not_finite(inputs)}")
        return predictions

    def laid_out(self, inputs: Tensor) -> Tensor:
        """Inputs in the memory format of the network."""
        return inputs.contiguous(memory_format=hardware.memory_format(self.device))

    def finish(
        self,
        predictions: Predictions,
        placements: Sequence[Placement],
        suppression: Suppression | None = None,
    ) -> list[Detections]:
        """Suppress each image's predictions, and move what remains from the canvas to the image."""
        class_scores = predictions.scores
        if renaming := self._renaming:
            kept = class_scores[..., renaming.sources]
            merged = kept.new_zeros(*kept.shape[:2], len(renaming.classes))
            class_scores = merged.scatter_reduce_(2, renaming.columns.expand_as(kept), kept, "amax")
        survivors = (suppression or self.suppression).apply(predictions.boxes, class_scores)
        found = []
        for (corners, scores, columns), placement in zip(survivors, placements, strict=True):
            classes = renaming.classes[columns] if renaming else columns
            boxes = placement.to_image(corners)
            inside = areas(boxes) > 0  # the others lay in the padding
            names = [self.names[number] for number in classes[inside].tolist()]
            found.append(Detections(boxes[inside], scores[inside], classes[inside], names))
        return found

    def _why_not_finite(self, inputs: Tensor) -> str:
        """The cause and the remedy, found by trying the same inputs in fp32."""
        overflow = "Its activations overflow fp16, which ends at 65,504."
        if isinstance(self.network, OnnxNetwork):
            if self.network.dtype == torch.float16:
                return f"{overflow} Export it again without --half."
            return "Check the weights that this file was exported from."
        if self.half and _is_finite(self._predict_views(inputs, half=False)):
            return f"{overflow} In fp32 they are finite, so drop --half."
        if all(tensor.isfinite().all() for tensor in self.network.state_dict().values()):
            return "Its activations overflow even fp32, as after training has diverged. Use an earlier checkpoint."
        return "Its weights give NaN or infinity, as after training has diverged. Use an earlier checkpoint."

    def _predict_views(self, inputs: Tensor, half: bool) -> Predictions:
        if not self.augment:
            return self._predict(inputs, _View(), half)
        views = [self._predict(inputs, view, half) for view in _AUGMENTED_VIEWS]
        return Predictions(*(torch.cat(parts, 1) for parts in zip(*views, strict=True)))

    def _predict(self, inputs: Tensor, view: _View, half: bool) -> Predictions:
        """The predictions for one view of the inputs, with the boxes back in the inputs' own pixels."""
        width = inputs.shape[3]
        if view.flipped:
            inputs = inputs.flip(3)
        if view.scale != 1:
            inputs = _rescale(inputs, view.scale, self.network.stride)
        with hardware.autocast(self.device, "fp16" if half else "off"):
            predictions = self.network.predict(self.laid_out(inputs))
        if view.scale != 1:
            predictions.boxes.div_(view.scale)
        if view.flipped:
            predictions.boxes[..., 0] = width - predictions.boxes[..., 0]
        return predictions


def _is_finite(predictions: Predictions) -> bool:
    """One read of the device. A single NaN or infinity shows in a sum."""
    sums = [part.sum(dtype=torch.float32) for part in predictions]
    return bool(torch.stack(sums).isfinite().all())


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
        return from_pil(image)
    if not isinstance(image, np.ndarray):
        return read(os.fspath(image))
    if not image.size or image.ndim not in (2, 3) or image.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(
            f"an array of shape {image.shape} is no image", "Give (height, width, 3) RGB, or a list of such."
        )
    return as_rgb(image)
