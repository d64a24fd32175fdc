"""The divergence guard: it explains bad steps, and when they persist, rolls the run back to a snapshot."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import console, hardware
from ..data import Batch, Split
from ..errors import Diverged
from . import checkpoint
from .diagnosis import Verdict, diagnose
from .progress import PlainState, Progress
from .recipe import Rates
from .step import Outcome, Step

HEALTHY_INTERVAL = 200  # steps between snapshots
EXPLOSION = 10  # times the highest loss of the last healthy interval
STRIKES = 5  # bad steps that cause a rollback
FORGIVENESS = 0.25  # of a strike, for each good step
RATE_FACTORS = (1.0, 0.3, 0.3, 0.3)  # what each rollback in a row does to the learning rate
_NOT_FINITE = Verdict("learning rate", "The weights are no longer finite, so suspect the learning rate.")


@dataclass
class Record(PlainState):
    """What the guard remembers. A rollback leaves it as it is."""

    usual_loss: float = 0.0  # the highest of the last healthy interval, or the first of the run
    highest_loss: float = 0.0  # of this interval
    healthy_steps: int = 0
    strikes: float = 0.0
    rollbacks: int = 0  # since the run last got past the place where it failed
    failed_at: int = 0
    rate_factor: float = 1.0
    safer_precision: str = ""  # what --amp auto has been switched to


class Guard:
    """Everything that it decides on is the same on all ranks."""

    def __init__(
        self, step: Step, progress: Progress, parts: checkpoint.Parts, split: Split, may_switch_precision: bool
    ) -> None:
        self.step, self.progress, self.parts, self.split = step, progress, parts, split
        self.may_switch_precision = may_switch_precision
        self.record = Record()
        self.snapshot: dict[str, Any] = {}
        self.verdict = _NOT_FINITE  # on the latest trouble
        self.in_trouble = False

    def start(self) -> None:
        """Take the first snapshot. Call it once the parts hold the state that the run starts from."""
        if self.may_switch_precision and self.record.safer_precision not in ("", self.step.precision):
            self.step.use_precision(self.record.safer_precision)
        self.snapshot = checkpoint.host_copy(checkpoint.state_of(self.parts))

    @property
    def ceiling(self) -> float:
        """A loss above this has exploded."""
        return EXPLOSION * self.record.usual_loss or math.inf

    def slowed(self, rates: Rates) -> Rates:
        return rates._replace(
            weights=rates.weights * self.record.rate_factor, biases=rates.biases * self.record.rate_factor
        )

    def review(self, outcome: Outcome, batches: Sequence[Batch]) -> bool:
        """Take note of a step. Returns whether the run has been rolled back."""
        if outcome.applied:
            self._healthy(outcome)
        if outcome.applied or outcome.overflow:
            return False
        record = self.record
        record.strikes += 1
        if not self.in_trouble:
            self.verdict = diagnose(self.step, batches, outcome, self.ceiling, self.split)
            what = f"the loss is {outcome.loss:.4g} and the gradient norm {outcome.gradient_norm:.4g}"
            console.warn(f"a step of epoch {self.progress.epoch + 1} is skipped: {what}. {self.verdict.explanation}")
            if self.verdict.cause == "precision" and self.may_switch_precision:
                self._switch_precision()
                return False
        self.in_trouble = True
        if record.strikes >= STRIKES:
            self.roll_back()
            return True
        return False

    @property
    def in_doubt(self) -> bool:
        """Whether the latest steps were bad in a way that speaks against the weights themselves."""
        return self.in_trouble and (self.record.strikes >= 2 or self.verdict.cause == "learning rate")

    def trusted_state(self) -> dict[str, Any]:
        """The state that may be saved: the present one, or the snapshot if the present one is in doubt."""
        state = checkpoint.state_of(self.parts)
        return self.snapshot if self.in_doubt or not checkpoint.is_finite(state) else state

    def check_epoch(self) -> bool:
        """Roll back rather than end an epoch on weights that are in doubt. Returns whether it did."""
        if self.step.world.any(not checkpoint.is_finite(checkpoint.state_of(self.parts))):
            self.verdict = _NOT_FINITE
        elif not self.in_doubt:
            return False
        self.roll_back()
        return True

    def roll_back(self) -> None:
        record, progress = self.record, self.progress
        record.failed_at, skipped = max(record.failed_at, progress.steps), progress.skipped_steps
        checkpoint.load_into(self.parts, checkpoint.host_copy(self.snapshot))
        progress.skipped_steps = max(progress.skipped_steps, skipped)
        record.strikes, record.healthy_steps, record.highest_loss, self.in_trouble = 0.0, 0, 0.0, False
        if record.rollbacks == len(RATE_FACTORS):
            raise Diverged(
                f"training diverged, and {record.rollbacks} rollbacks did not help. {self.verdict.explanation}"
            )
        record.rate_factor *= RATE_FACTORS[record.rollbacks]
        record.rollbacks += 1
        rate = (
            "the same learning rate" if record.rollbacks == 1 else f"{record.rate_factor:.2g} times the learning rate"
        )
        console.warn(f"rolling back to step {progress.steps} of the run, in epoch {progress.epoch + 1}, with {rate}.")

    def _healthy(self, outcome: Outcome) -> None:
        record = self.record
        record.strikes, self.in_trouble = max(record.strikes - FORGIVENESS, 0), False
        record.healthy_steps += 1
        if outcome.has_targets:  # a batch of backgrounds has a loss of another kind
            record.highest_loss = max(record.highest_loss, outcome.loss)
            record.usual_loss = record.usual_loss or outcome.loss
        if record.healthy_steps >= HEALTHY_INTERVAL and not record.strikes:
            state = checkpoint.state_of(self.parts)
            if not self.step.world.any(not checkpoint.is_finite(state)):
                self.snapshot = checkpoint.host_copy(state)
                record.usual_loss = record.highest_loss or record.usual_loss
                record.highest_loss = 0.0
                record.healthy_steps = 0
                record.rollbacks *= self.progress.steps <= record.failed_at

    def _switch_precision(self) -> None:
        everywhere = not self.step.world.any(not hardware.has_fast_bf16(self.step.device))
        safer = "bf16" if self.step.precision == "fp16" and everywhere else "off"
        console.notice(f"training goes on with --amp {safer}.")
        self.step.use_precision(safer)
        self.record.safer_precision, self.record.strikes = safer, 0.0
