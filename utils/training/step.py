"""One optimizer step. The host plans it and reads its result once, and the device computes it in a few fixed shapes."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from boxwright.utils.data.samples.batches import Batch
from boxwright.utils.system.dist import World
from boxwright.utils.training import norms
from boxwright.utils.training.ema import Ema
from boxwright.utils.training.graphs import Graphs
from boxwright.utils.training.loss import LossSums
from boxwright.utils.training.network import Network
from boxwright.utils.training.optimizer import Optimizer
from boxwright.utils.training.recipe import Rates
from boxwright.utils.training.scaler import Scaler


@dataclass(frozen=True)
class Outcome:
    """What a step came to. All but `own_fault` is the same on every rank."""

    terms: list[float]  # means over its batches
    gradient_norm: float
    has_targets: bool
    loss_is_sane: bool  # finite, and under the ceiling
    own_fault: bool  # this rank's own loss or gradients were bad
    applied: bool = False
    overflow: bool = False  # the loss scale was too high, and has been lowered

    @property
    def is_sound(self) -> bool:
        return self.loss_is_sane and math.isfinite(self.gradient_norm)

    @property
    def loss(self) -> float:
        return sum(self.terms)


class _Totals(NamedTuple):
    """Sums over a step's batches, as parts of one vector: tensors on the device, and numbers once it is read."""

    target_count: Any  # over all ranks
    own_loss: Any
    own_gradient: Any  # the sum of this rank's gradient, which shows whether it is finite
    gradient_norm: Any
    terms: Any  # over all ranks

    @classmethod
    def within(cls, vector: Any) -> "_Totals":
        scalars = len(cls._fields) - 1
        return cls._make([*vector[:scalars], vector[scalars:]])


def is_bad(loss: float, ceiling: float) -> bool:
    return not math.isfinite(loss) or loss > ceiling


class Step:
    def __init__(
        self,
        network: Network,
        optimizer: Optimizer,
        ema: Ema[Any],
        scaler: Scaler,
        graphs: Graphs,
        clip_norm: float,
        is_optimised: bool = False,
    ) -> None:
        self.network, self.optimizer, self.ema, self.scaler, self.graphs = network, optimizer, ema, scaler, graphs
        self.loss, self.clip_norm = network.loss, clip_norm
        self.is_optimised = is_optimised  # by the compiler, or as graphs
        self.world: World = graphs.world
        self.device = graphs.device
        self.zeroed = torch.zeros((), dtype=torch.int64, device=self.device)  # by --nan-to-zero
        self._statistics = norms.statistics(network.model)
        self._buffers = list(network.model.buffers())
        self._vector = torch.zeros(len(_Totals._fields) - 1 + len(self.loss.weights), device=self.device)
        self._totals = _Totals.within(self._vector)

    @property
    def precision(self) -> str:
        return self.scaler.precision

    def use_precision(self, precision: str) -> None:
        self.scaler.use_precision(precision)
        self.graphs.clear()

    def zero_nans(self) -> None:
        """Replace NaN in every gradient by zero, and count them. Infinity stays, or the scaler would never back off."""

        def hook(gradient: Tensor) -> Tensor:
            is_nan = gradient.isnan()
            self.zeroed += is_nan.sum()
            return gradient.masked_fill(is_nan, 0)

        for parameter in self.optimizer.parameters:
            parameter.register_hook(hook)

    # The host's part.

    def __call__(self, batches: Sequence[Batch], rates: Rates, ema_decay: float, ceiling: float = math.inf) -> Outcome:
        """Learn from some batches, unless the loss or the gradient is not finite or the loss is above `ceiling`."""
        statistics = norms.joined(self._statistics, self.device)
        outcome = self._judge(self._find_gradient(batches), len(batches), ceiling)
        if outcome.is_sound:
            schedule = _tensor([rates.weights, rates.biases, rates.momentum, 1 - ema_decay])
            self.graphs.run(self._update, [schedule], changed=[*self.optimizer.tensors, *self.ema.tensors])
            self.scaler.count_good_step()
            return dataclasses.replace(outcome, applied=True)
        norms.restore(self._statistics, statistics)
        if outcome.loss_is_sane and self.scaler.back_off():
            return dataclasses.replace(outcome, overflow=True)
        return outcome

    def rehearse(self, batches: Sequence[Batch], ceiling: float) -> Outcome:
        """All that a step computes, in just the same way, with nothing learnt. Every rank must take part."""
        zeroed = self.zeroed.clone()
        with norms.untouched(self.network.model):
            totals = self._find_gradient(batches)
        self.zeroed.copy_(zeroed)
        return self._judge(totals, len(batches), ceiling)

    @staticmethod
    def _judge(totals: _Totals, batch_count: int, ceiling: float) -> Outcome:
        terms = [total / batch_count for total in totals.terms]
        has_targets = totals.target_count > 0
        if not has_targets:
            ceiling = math.inf
        loss_is_sane = not is_bad(sum(terms), ceiling)
        is_sound = loss_is_sane and math.isfinite(totals.gradient_norm)
        # A bad loss spoils every rank's gradient, so that points to a rank only when the loss is sane.
        own_gradient_is_bad = loss_is_sane and not math.isfinite(totals.own_gradient)
        own_loss_is_bad = is_bad(totals.own_loss / batch_count, ceiling)
        own_fault = not is_sound and (own_loss_is_bad or own_gradient_is_bad)
        return Outcome(terms, totals.gradient_norm, has_targets, loss_is_sane, own_fault)

    def _find_gradient(self, batches: Sequence[Batch]) -> _Totals:
        """Leave the batches' clipped gradient in the optimizer."""
        gradient, scale = self.optimizer.gradient, _tensor(self.scaler.scale)
        gradient.zero_()
        self._vector.zero_()
        for number, batch in enumerate(batches, 1):
            inputs = [scale, _tensor(len(batch.targets)), *self.inputs(batch)]
            with self.network.accumulating(more_to_come=number < len(batches)):
                self.graphs.run(self._accumulate, inputs, changed=[gradient, self._vector, self.zeroed, *self._buffers])
        self.graphs.run(self._clip, [scale], changed=[gradient, self._vector])
        return _Totals.within(self._vector.tolist())  # the one moment at which the host waits for the device

    def inputs(self, batch: Batch) -> list[Tensor]:
        """A batch as the tensors that the network and the loss take: images, colour factors and padded targets."""
        count, height, width, _ = batch.images.shape
        colour_factors = _tensor(np.empty((count, 0)) if batch.colour_factors is None else batch.colour_factors)
        return [batch.images, colour_factors, *self.loss.plan(batch.targets, (width, height), self.device)]

    # The device's part: functions of tensors, as `Graphs` describes them.

    def _accumulate(
        self, scale: Tensor, target_count: Tensor, images: Tensor, colour_factors: Tensor, *targets: Tensor
    ) -> Iterator[Tensor]:
        """Add one batch's scaled gradient and its losses to the step's."""
        own = self.network.loss_sums(images, colour_factors, targets, self.precision)
        # One infinite activation can ruin BatchNorm's statistics and leave the loss finite. This makes it NaN.
        nan_if_ruined = (norms.joined(self._statistics, self.device) * 0).sum()
        checked = pooled = LossSums(own.sums.detach() + nan_if_ruined, own.normalisers)
        if self.world.size > 1:
            packed = torch.stack([*checked, target_count.expand_as(checked.sums)])
            yield packed
            sums, normalisers, target_counts = packed
            pooled, target_count = LossSums(sums, normalisers), target_counts.max()

        # This rank's part of the mean loss over the global batch, times the size of that batch.
        loss = LossSums(own.sums, pooled.normalisers).terms().sum() * (len(images) * self.world.size)
        (loss * scale).backward()
        self._totals.terms.add_(pooled.terms())
        self._totals.own_loss.add_(checked.terms().sum())
        self._totals.target_count.add_(target_count)

    def _clip(self, scale: Tensor) -> Iterator[Tensor]:
        """Sum the gradient over the ranks, unless DDP has done so, and then unscale and clip it."""
        gradient = self.optimizer.gradient
        if self.network.is_distributed:
            self._totals.own_gradient.copy_(self.network.take_own_gradient_sum())
        elif self.world.size > 1:
            self._totals.own_gradient.copy_(gradient.sum())
            yield gradient
        norm = gradient.dot(gradient).sqrt() / scale
        self._totals.gradient_norm.copy_(norm)
        clipping = (self.clip_norm / (norm + 1e-6)).clamp(max=1) if self.clip_norm else 1
        gradient.mul_(clipping / scale)

    def _update(self, schedule: Tensor) -> None:
        weight_rate, bias_rate, momentum, ema_share = schedule
        self.optimizer.step(weight_rate, bias_rate, momentum)
        self.ema.update(ema_share)


def _tensor(values: Any) -> Tensor:
    return torch.from_numpy(np.asarray(values, np.float32))
