"""What is asked of a head. Nothing outside this folder looks at its kind."""

import abc
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from boxwright.utils.options.hyp import Hyp
from boxwright.utils.training.loss import Loss

PRIOR_SIDE = 640  # the priors of the heads expect a handful of objects in an image of this size


class Predictions(NamedTuple):
    boxes: Tensor  # (batch, n, 4) centres in pixels
    objectness: Tensor  # (batch, n, 1)
    class_scores: Tensor  # (batch, n, classes), given that there is an object

    @property
    def scores(self) -> Tensor:
        return self.objectness * self.class_scores


class Head(nn.Module, abc.ABC):
    """From a feature map for each level to raw outputs, which only the head itself and its loss understand."""

    hyp_group: ClassVar[str]  # the group of hyp keys that act on it
    export_layout: ClassVar[str]  # the layout of its ONNX output, unless another is asked for
    strides: Sequence[int]

    @abc.abstractmethod
    def decode(self, outputs: Sequence[Tensor]) -> Predictions:
        """Boxes and scores from the raw outputs."""

    @abc.abstractmethod
    def build_loss(self, hyp: Hyp, image_size: int) -> Loss:
        """The loss that trains this head."""

    @abc.abstractmethod
    def class_rows(self) -> dict[str, tuple[int, int]]:
        """The layers that have a row for each class: their anchors, and the rows before each anchor's first class."""


def cell_positions(level: Tensor) -> Tensor:
    """(rows, columns, 2): the column and row of each cell of a (batch, channels, rows, columns) map."""
    rows, columns = (torch.arange(side, device=level.device, dtype=torch.float32) for side in level.shape[2:])
    return torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1], -1)
