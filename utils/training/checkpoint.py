"""Checkpoints: the union of the parts' plain states, written so that a crash leaves the last one whole."""

import copy
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import files
from ..errors import InputError, blame

FORMAT = 1


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...

    def load_state_dict(self, state: Any, /) -> object: ...


Parts = Mapping[str, Stateful]


def state_of(parts: Parts) -> dict[str, Any]:
    return {name: part.state_dict() for name, part in parts.items()}


def load_into(parts: Parts, state: Mapping[str, Any]) -> None:
    for name, part in parts.items():
        part.load_state_dict(state[name])


def host_copy(state: Any) -> Any:
    """A copy in host memory that shares nothing with the original."""
    return copy.deepcopy(state, {id(tensor): tensor.detach().to("cpu", copy=True) for tensor in _tensors(state)})


def is_finite(state: Any) -> bool:
    """Whether every tensor is. A norm that overflows counts as not finite, which such weights soon would be."""
    return bool(
        torch.nn.utils.get_total_norm([tensor for tensor in _tensors(state) if tensor.is_floating_point()]).isfinite()
    )


def save(path: Path, content: dict[str, Any]) -> None:
    # Through memory, because torch reports a full disk as a RuntimeError that names no cause.
    buffer = io.BytesIO()
    torch.save({"format": FORMAT, **host_copy(content)}, buffer)
    with files.atomic(path) as file:
        file.write(buffer.getbuffer())


def load(path: Path) -> dict[str, Any]:
    remedy = "To train on from its weights in a new run, give it as --weights."
    with blame(path):
        try:
            content: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
            version = content["format"]
        except Exception:  # a damaged pickle or zip raises nearly anything
            raise InputError("not a whole Boxwright checkpoint", f"If it is another trainer's: {remedy}") from None
        files.check_format(version, FORMAT)
    return content


def _tensors(state: Any) -> Iterator[Tensor]:
    if isinstance(state, Tensor):
        yield state
    elif isinstance(state, Mapping | list | tuple):
        for value in state.values() if isinstance(state, Mapping) else state:
            yield from _tensors(value)
