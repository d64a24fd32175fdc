"""One optimizer step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..data import Batch
from ..dist import World
from . import norms
from .network import Network
from .optimizer import Optimizer
from .recipe import Rates

# The scaler has no floor of its own. Overflow at this scale is not the scale's doing.
_LOWEST_SCALE = 1.0


class LossSums(NamedTuple):
    """Both are (terms, parts). A term is the sum over its parts of sum / normaliser, with its gain applied."""

    sums: Tensor
    normalisers: Tensor

    def terms(self) -> Tensor:
        return (self.sums / self.normalisers.clamp(min=1)).sum(1)


class Loss(Protocol):
    gains: dict[str, float]  # by the name of each term

    def __call__(self, outputs: Sequence[Tensor], targets: Tensor) -> LossSums: ...


@dataclass(frozen=True)
class Outcome:
    """What a step came to. All but `own_fault` is the same on every rank."""

    terms: list[float]  # means over its batches
    gradient_norm: float
    has_targets: bool
    applied: bool
    overflow: bool  # the loss scale was too high, and has been lowered
    own_fault: bool  # this rank's own loss or gradients were bad

    @property
    def loss(self) -> float:
        return sum(self.terms)


def is_bad(loss: float, ceiling: float) -> bool:
    return not math.isfinite(loss) or loss > ceiling


class Step:
    def __init__(
        self,
        network: Network,
        loss: Loss,
        optimizer: Optimizer,
        world: World,
        device: torch.device,
        precision: str,
        clip_norm: float,
    ) -> None:
        self.network, self.loss, self.optimizer, self.world, self.device = network, loss, optimizer, world, device
        self.clip_norm = clip_norm
        self.use_precision(precision)
        self.zeroed = torch.zeros((), dtype=torch.int64, device=device)
        self._statistics = norms.statistics(network.model)

    def use_precision(self, precision: str) -> None:
        self.precision = precision
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=precision == "fp16")

    def zero_nans(self) -> None:
        """Replace NaN in every gradient by zero, and count them. Infinity stays, or the scaler would never back off."""

        def hook(gradient: Tensor) -> Tensor:
            is_nan = gradient.isnan()
            self.zeroed += is_nan.sum()
            return gradient.masked_fill(is_nan, 0)

        for parameter in self.optimizer.parameters:
            parameter.register_hook(hook)

    def __call__(self, batches: Sequence[Batch], rates: Rates, ceiling: float = math.inf) -> Outcome:
        """Learn from some batches, unless the loss or the gradient is not finite or the loss is above `ceiling`."""
        scaler, statistics = self.scaler, norms.joined(self._statistics)
        self.optimizer.zero_grad()
        self.network.own_gradients.clear()
        reports = []
        for batch in batches:
            with self.network.accumulating(batch is not batches[-1]):
                loss, report = self._forward(batch)
                scaler.scale(loss).backward()
            reports.append(report)
        for part in self.optimizer.parts:
            scaler.unscale_(part)
        norm = torch.nn.utils.clip_grad_norm_(
            self.optimizer.parameters, self.clip_norm or math.inf, foreach=self.device.type != "mps"
        )

        # The one moment at which the host waits for the device.
        *terms, targets, own_loss, gradient_norm = torch.cat([torch.stack(reports).mean(0), norm[None]]).tolist()
        ceiling = ceiling if targets else math.inf
        sane = not is_bad(sum(terms), ceiling)
        applied = sane and math.isfinite(gradient_norm)
        overflow = sane and not applied and scaler.get_scale() > _LOWEST_SCALE
        if applied:
            self.optimizer.step(rates)
        else:
            norms.restore(self._statistics, statistics)
        scaler.update(None if applied or overflow else scaler.get_scale())

        # A bad loss spoils every rank's gradients, so those point to a rank only when the loss is sane.
        own_gradients = [] if applied or not sane else self.network.own_gradients or [norm]
        own_fault = not applied and (is_bad(own_loss, ceiling) or not all(map(math.isfinite, own_gradients)))
        return Outcome(terms, gradient_norm, targets > 0, applied, overflow, own_fault)

    def _forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """This rank's part of the loss, and a report: the terms over all ranks, their targets, and this rank's loss."""
        outputs = self.network.forward(batch.inputs(self.device), self.precision)
        sums, normalisers = self.loss(outputs, torch.from_numpy(batch.targets))
        # One infinite activation can ruin BatchNorm's statistics and leave the loss finite. This makes it NaN.
        checked = sums.detach() + (norms.joined(self._statistics) * 0).sum()
        pooled = self.world.sum(torch.stack([checked, normalisers, torch.full_like(checked, len(batch.targets))]))
        own = LossSums(sums, pooled[1]).terms().sum()
        report = torch.cat(
            [
                LossSums(pooled[0], pooled[1]).terms(),
                pooled[2, 0, :1],
                LossSums(checked, normalisers).terms().sum()[None],
            ]
        )
        # The loss is the mean over the global batch times its size, and DDP divides by the number of ranks.
        return own * (len(batch.images) * self.world.size**2), report

    def state_dict(self) -> dict[str, Any]:
        return {"precision": self.precision, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["precision"] == self.precision and state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
