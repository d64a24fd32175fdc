"""How far a run has come."""

import copy
from dataclasses import dataclass, field
from typing import Any

from boxwright.utils.evaluation.metrics import METRIC_COLUMNS, Metrics
from boxwright.utils.training.recipe import Rates
from boxwright.utils.training.results import Row, with_row
from boxwright.utils.training.step import Outcome


class PlainState:
    """A part whose state is its attributes, which are all plain data."""

    def state_dict(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(copy.deepcopy(state))


@dataclass
class Progress(PlainState):
    epoch: int = 0
    position: int = 0  # samples of this epoch that are done, over all ranks
    steps: int = 0  # that were applied, in the whole run
    class_weights: tuple[float, ...] | None = None  # for --image-weights
    results: str = ""  # the text of results.csv
    # Sums over this epoch.
    loss_sums: list[float] = field(default_factory=list)
    applied_steps: int = 0
    clipped_steps: int = 0
    skipped_steps: int = 0
    gradient_norms: float = 0.0
    data_wait: float = 0.0

    def count(self, outcome: Outcome, clip_norm: float) -> None:
        if not outcome.applied:
            self.skipped_steps += 1
            return
        self.steps += 1
        self.applied_steps += 1
        if 0 < clip_norm < outcome.gradient_norm:
            self.clipped_steps += 1
        self.gradient_norms += outcome.gradient_norm
        totals = self.loss_sums or [0.0] * len(outcome.terms)
        self.loss_sums = [total + term for total, term in zip(totals, outcome.terms, strict=True)]

    def mean_losses(self, names: list[str]) -> Row:
        return {
            name: self.loss_sums[number] / self.applied_steps if self.applied_steps else None
            for number, name in enumerate(names)
        }

    def close_epoch(self, terms: list[str], metrics: Metrics | None, rates: Rates, seconds: float) -> Row:
        """Add the epoch's row of results, and start the next epoch."""
        summary = metrics.summary() if metrics else {}
        val_losses = metrics.losses if metrics else {}
        steps = max(self.applied_steps, 1)
        row: Row = {
            "epoch": self.epoch,
            **{f"train/{term}_loss": value for term, value in self.mean_losses(terms).items()},
            **{column: summary.get(key) for key, column in METRIC_COLUMNS.items()},
            **{f"val/{term}_loss": val_losses.get(term) for term in terms},
            "x/lr0": rates.biases,
            "x/lr1": rates.weights,
            "x/lr2": rates.weights,
            "time": seconds,
            "data_wait": self.data_wait,
            "grad_norm": self.gradient_norms / steps,
            "clipped_share": self.clipped_steps / steps,
            "skipped_steps": self.skipped_steps,
        }
        self.results = with_row(self.results, row)
        self.start_epoch(self.epoch + 1)
        return row

    def start_epoch(self, epoch: int) -> None:
        fresh = Progress(epoch, steps=self.steps, class_weights=self.class_weights, results=self.results)
        self.load_state_dict(vars(fresh))


@dataclass
class Best(PlainState):
    """What `best.pt` holds. A rollback leaves it as it is, and the file too."""

    fitness: float | None = None
    epoch: int = -1
    last_validated: int = -1

    def improve(self, fitness: float | None, epoch: int) -> bool:
        """Take note of a validation. Without labels, or while nothing is found at all, the latest is the best."""
        better = not self.fitness or (fitness is not None and fitness > self.fitness)
        self.last_validated = epoch
        if better:
            self.fitness, self.epoch = fitness, epoch
        return better

    def is_stale(self, patience: int) -> bool:
        return 0 < patience <= self.last_validated - self.epoch
