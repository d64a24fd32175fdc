"""What a step asks of a loss."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from boxwright.utils.boxes import Array
from boxwright.utils.images import Size

PADDING_CLASS = -1
_PADDING_TARGET = (0, PADDING_CLASS, 0, 0, 1, 1)
# The least room for targets. A GPU gains more from having few shapes than it loses on padding, and a CPU does not.
_LEAST_TARGETS = {"cuda": 256}
_LEAST_TARGETS_ELSEWHERE = 16


class LossSums(NamedTuple):
    """Both are (terms, parts). A term is the sum over its parts of sum / normaliser, with its gain applied."""

    sums: Tensor
    normalisers: Tensor

    def terms(self) -> Tensor:
        return (self.sums / self.normalisers.clamp(min=1)).sum(1)


class Loss(Protocol):
    weights: dict[str, float]  # the gain of each term, by its name
    progress: float  # from 0 in the first epoch to 1 in the last. It is set from outside, for `plan` to read

    def plan(self, targets: Array, size: Size, device: torch.device) -> list[Tensor]:
        """On the host: a batch's (n, 6) targets as the tensors that the loss takes, in one of a few sets of shapes."""

    def __call__(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> LossSums:
        """On the device, where the planned `targets` must be too. Nothing is read back."""


def loss_of(loss: Loss, outputs: Sequence[Tensor], targets: Array, size: Size) -> LossSums:
    """Plan and compute in one go, where no graph is wanted."""
    device = outputs[0].device
    planned = loss.plan(targets, size, device)
    return loss(outputs, [tensor.to(device, non_blocking=device.type == "cuda") for tensor in planned])


def room_for(count: int, least: int) -> int:
    """The power of two above `count`, which always leaves a spare place."""
    return max(int(2 ** math.ceil(math.log2(count + 1))), least)


def least_targets(device: torch.device) -> int:
    return _LEAST_TARGETS.get(device.type, _LEAST_TARGETS_ELSEWHERE)


def pad_targets(targets: Array, device: torch.device) -> Array:
    """(room, 6): the targets, and after them at least one row whose class is PADDING_CLASS."""
    padded = np.empty((room_for(len(targets), least_targets(device)), 6), np.float32)
    padded[: len(targets)] = targets
    padded[len(targets) :] = _PADDING_TARGET
    return padded
