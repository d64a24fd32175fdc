"""The moving average of the weights, which is the model that is validated and deployed."""

import copy
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from . import norms

Model = TypeVar("Model", bound=nn.Module)


class Ema(Generic[Model]):
    def __init__(self, model: Model) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self._live = [parameter for parameter in model.parameters() if parameter.requires_grad] + norms.statistics(
            model
        )
        pairs = zip(self.model.parameters(), model.parameters(), strict=True)
        self.statistics = norms.statistics(self.model)
        self._averaged = [averaged for averaged, live in pairs if live.requires_grad] + self.statistics

    @torch.no_grad()
    def update(self, decay: float) -> None:
        torch._foreach_lerp_(self._averaged, self._live, 1 - decay)

    @torch.no_grad()
    def estimate_norms(self, batches: Iterable[Tensor]) -> None:
        """Replace BatchNorm's statistics by their mean over these batches, if there are any.

        Early in a run the weights change faster than running statistics follow, and mAP is near 0 for that alone.
        """
        momenta = {module: module.momentum for module in self.model.modules() if isinstance(module, nn.BatchNorm2d)}
        for seen, images in enumerate(batches, 1):
            for norm in momenta:
                norm.train().momentum = 1 / seen
                if seen == 1:
                    norm.reset_running_stats()
            self.model(images)
        for norm, momentum in momenta.items():
            norm.eval().momentum = momentum

    def state_dict(self) -> dict[str, Any]:
        return self.model.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state)
