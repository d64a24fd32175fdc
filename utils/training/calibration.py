"""Estimating BatchNorm's statistics anew before a validation.

Early in a run the weights change faster than running statistics follow, and mAP is near 0 for that alone.
"""

import itertools
import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import nn

from boxwright.utils.data.samples.batches import Batch
from boxwright.utils.system import hardware

MOST_IMAGES = 64  # a rank; more do not make the estimate any better
_BATCHES_A_PASS = 4  # without a backward pass, these need less memory than a step does for one


def batches_needed(wanted: int, images_a_batch: int) -> int:
    return min(wanted, math.ceil(MOST_IMAGES / images_a_batch))


class NormCalibration:
    """It keeps its batches on the device for the whole run, so an estimate is one or two forward passes."""

    def __init__(self, batches: Iterable[Batch], device: torch.device) -> None:
        self.device = device
        self.passes: list[Batch] = []
        by_shape = sorted(batches, key=lambda batch: batch.images.shape)
        for _, group in itertools.groupby(by_shape, lambda batch: batch.images.shape):
            alike = list(group)
            count = math.ceil(len(alike) / _BATCHES_A_PASS)
            self.passes += [self._join(alike[first::count]) for first in range(count)]

    @torch.no_grad()
    def estimate(self, model: nn.Module, precision: str) -> None:
        """Replace the model's running statistics by their mean over the batches, if there are any."""
        if not self.passes:
            return
        momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, nn.BatchNorm2d)}
        for norm in momenta:
            norm.reset_running_stats()
        seen = 0
        for batch in self.passes:
            seen += len(batch.images)
            for norm in momenta:
                norm.training, norm.momentum = True, len(batch.images) / seen
            with hardware.autocast(self.device, precision):
                model(batch.inputs(self.device))
        for norm, momentum in momenta.items():
            norm.training, norm.momentum = False, momentum

    def _join(self, batches: list[Batch]) -> Batch:
        factors = [batch.colour_factors for batch in batches if batch.colour_factors is not None]
        images = torch.cat([batch.images.to(self.device) for batch in batches])
        return batches[0]._replace(images=images, colour_factors=np.concatenate(factors) if factors else None)
