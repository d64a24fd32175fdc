"""Many tensors as views of one vector, so that one operator does the work of hundreds."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

ALIGNMENT = 16  # elements; the fastest kernels want their operands to start on such a boundary


def room(elements: int) -> int:
    """What a tensor of so many elements takes in a vector, with the zeros that align the next one."""
    return math.ceil(elements / ALIGNMENT) * ALIGNMENT


def length(tensors: Iterable[Tensor]) -> int:
    """Of a vector that holds these tensors."""
    return sum(room(tensor.numel()) for tensor in tensors)


def views(vector: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Consecutive parts of a vector, in the shapes and memory orders of some dense tensors."""
    parts, start = [], vector.storage_offset()
    for tensor in tensors:
        parts.append(vector.as_strided(tensor.shape, tensor.stride(), start))
        start += room(tensor.numel())
    return parts


@torch.no_grad()
def flatten(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """Move dense fp32 tensors into a new vector. They keep their identity, and become views of it."""
    vector = torch.zeros(length(tensors), device=device)
    for tensor, view in zip(tensors, views(vector, tensors), strict=True):
        tensor.data = view.copy_(tensor)
    return vector
