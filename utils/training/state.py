"""What a checkpoint saves and a rollback restores."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from boxwright.utils.training import checkpoint, norms
from boxwright.utils.training.ema import Ema
from boxwright.utils.training.optimizer import Optimizer
from boxwright.utils.training.progress import Progress
from boxwright.utils.training.scaler import Scaler


@dataclass
class TrainingState:
    """Everything that steps change. Loading copies into the tensors that are there, because graphs hold them."""

    model: nn.Module
    ema: Ema[Any]
    optimizer: Optimizer
    scaler: Scaler
    progress: Progress = field(default_factory=Progress)
    snapshot: dict[str, Any] = field(default_factory=dict)  # the last state that was known to be healthy, on the host

    def state_dict(self) -> dict[str, Any]:
        return checkpoint.state_of(self._parts)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        checkpoint.load_into(self._parts, state)

    def is_finite(self) -> bool:
        """Whether every tensor is. A norm that overflows counts as not finite, which such weights soon would be."""
        statistics = norms.joined(norms.statistics(self.model), self.optimizer.weights.device)
        vectors = [vector.view(-1) for vector in (*self.optimizer.tensors, *self.ema.tensors, statistics)]
        return bool(torch.stack([vector.dot(vector) for vector in vectors]).isfinite().all())

    def take_snapshot(self) -> None:
        self.snapshot = checkpoint.host_copy(self.state_dict())

    def roll_back(self) -> None:
        """Return to the snapshot. Steps that were skipped since then stay counted."""
        skipped_steps = self.progress.skipped_steps
        self.load_state_dict(self.snapshot)
        self.progress.skipped_steps = max(self.progress.skipped_steps, skipped_steps)

    @property
    def _parts(self) -> checkpoint.Parts:
        return {
            "model": self.model,
            "ema": self.ema,
            "optimizer": self.optimizer,
            "scaler": self.scaler,
            "progress": self.progress,
        }
