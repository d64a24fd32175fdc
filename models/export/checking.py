"""Whether an exported file computes what the model does."""

from typing import NamedTuple

import torch
from torch import Tensor

from boxwright.models.export.tracing import Deployed
from boxwright.models.foreign.onnx_file import OnnxNetwork, as_rows
from boxwright.utils.errors import Failure

Shape = tuple[int, int, int, int]  # batch, channels, height, width


class Difference(NamedTuple):
    """The largest differences between two outputs."""

    boxes: float  # in pixels
    scores: float

    def is_within(self, tolerance: "Difference") -> bool:
        return self.boxes <= tolerance.boxes and self.scores <= tolerance.scores

    def __str__(self) -> str:
        return f"{self.boxes:.2g} px in boxes and {self.scores:.2g} in scores"


FP32_TOLERANCE = Difference(boxes=0.05, scores=1e-3)
FP16_TOLERANCE = Difference(boxes=8.0, scores=0.05)


def trial_inputs(shape: Shape, stride: int, dynamic: bool) -> list[Tensor]:
    """Random images. A dynamic file must also work at another batch and size."""
    batch, channels, height, width = shape
    shapes = [shape, (batch + 1, channels, height + stride, width + 2 * stride)] if dynamic else [shape]
    return [torch.rand(sides, generator=torch.Generator().manual_seed(0)) for sides in shapes]


def require_agreement(network: OnnxNetwork, deployed: Deployed, inputs: list[Tensor], half: bool) -> Difference:
    """Refuse a file whose raw predictions are too far from the fp32 model's."""
    gaps: list[Tensor] = []
    for images in inputs:
        expected, actual = deployed(images), network.run(images)
        if expected.shape != actual.shape:
            raise Failure(f"the exported file gives {list(actual.shape)}, and the model {list(expected.shape)}.")
        gaps.append(as_rows((expected - actual).abs(), deployed.layout).flatten(0, 1))
    rows = torch.cat(gaps).detach()
    difference = Difference(boxes=float(rows[:, :4].max()), scores=float(rows[:, 4:].max()))
    if not difference.is_within(FP16_TOLERANCE if half else FP32_TOLERANCE):
        raise Failure(f"the exported file differs from the model by {difference}. Try another --opset, or no --half.")
    return difference


def require_finite(network: OnnxNetwork, inputs: list[Tensor]) -> None:
    """Rounding to 8 bits and choosing among near ties leave no exact output to expect. Only mAP can judge those."""
    if not all(network.run(images).isfinite().all() for images in inputs):
        raise Failure("the exported file's outputs are not finite. Check the weights with val.py.")
