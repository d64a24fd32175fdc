"""The moving average of the weights, which is the model that is validated and deployed."""

import copy
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from .. import hardware
from ..data import Batch
from . import norms

Model = TypeVar("Model", bound=nn.Module)


class Ema(Generic[Model]):
    def __init__(self, model: Model) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self.statistics = norms.statistics(self.model)
        pairs = [
            pair for pair in zip(self.model.parameters(), model.parameters(), strict=True) if pair[1].requires_grad
        ]
        self._averaged = [averaged for averaged, _ in pairs] + self.statistics
        self._live = [live for _, live in pairs] + norms.statistics(model)

    @torch.no_grad()
    def update(self, decay: float) -> None:
        torch._foreach_lerp_(self._averaged, self._live, 1 - decay)

    @torch.no_grad()
    def estimate_norms(self, batches: Iterable[Batch], device: torch.device, precision: str) -> None:
        """Replace BatchNorm's statistics by their mean over these batches, if there are any.

        Early in a run the weights change faster than running statistics follow, and mAP is near 0 for that alone.
        """
        momenta = {module: module.momentum for module in self.model.modules() if isinstance(module, nn.BatchNorm2d)}
        for seen, batch in enumerate(batches, 1):
            for norm in momenta:
                norm.train().momentum = 1 / seen
                if seen == 1:
                    norm.reset_running_stats()
            with hardware.autocast(device, precision):
                self.model(batch.inputs(device))
        for norm, momentum in momenta.items():
            norm.eval().momentum = momentum

    def state_dict(self) -> dict[str, Any]:
        return self.model.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state)
