"""The divergence guard: it explains bad steps, and when they persist, calls for a rollback. It changes no state."""

import math
from dataclasses import dataclass
from enum import Enum, auto

from boxwright.utils.data.split import Split
from boxwright.utils.errors import Diverged
from boxwright.utils.system import console, hardware
from boxwright.utils.training.diagnosis import StepInput, Verdict, diagnose
from boxwright.utils.training.progress import PlainState
from boxwright.utils.training.recipe import Rates
from boxwright.utils.training.state import TrainingState
from boxwright.utils.training.step import Outcome, Step

HEALTHY_INTERVAL = 200  # steps between snapshots
EXPLOSION = 10  # times the highest loss of the last healthy interval
STRIKES = 5  # bad steps that cause a rollback
FORGIVENESS = 0.25  # of a strike, for each good step
DATA_STRIKE = FORGIVENESS  # for a bad batch, so that such batches end a run only where they are the majority
RATE_FACTORS = (1.0, 0.3, 0.3, 0.3)  # what each rollback in a row does to the learning rate
_NOT_FINITE = Verdict("learning rate", "The weights are no longer finite, so suspect the learning rate.")


class Advice(Enum):
    GO_ON = auto()
    TAKE_SNAPSHOT = auto()
    SWITCH_PRECISION = auto()  # to the record's `safer_precision`
    ROLL_BACK = auto()


@dataclass
class GuardRecord(PlainState):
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

    def __init__(self, step: Step, state: TrainingState, split: Split, may_switch_precision: bool) -> None:
        self.step, self.state, self.split = step, state, split
        self.may_switch_precision = may_switch_precision
        self.record = GuardRecord()
        self.verdict = _NOT_FINITE  # on the latest trouble
        self.in_trouble = False
        self._last_good: StepInput | None = None

    @property
    def ceiling(self) -> float:
        """A loss above this has exploded."""
        if not self.record.usual_loss:
            return math.inf
        return EXPLOSION * self.record.usual_loss

    @property
    def in_doubt(self) -> bool:
        """Whether the latest steps were bad in a way that speaks against the weights themselves."""
        if not self.in_trouble or self.verdict.cause == "data":
            return False
        return self.record.strikes >= 2 or self.verdict.cause == "learning rate"

    def slowed(self, rates: Rates) -> Rates:
        factor = self.record.rate_factor
        return rates._replace(weights=rates.weights * factor, biases=rates.biases * factor)

    def review_step(self, outcome: Outcome, given: StepInput) -> Advice:
        if outcome.applied:
            self._last_good = given
            return self._review_good_step(outcome)
        if outcome.overflow:
            return Advice.GO_ON
        # A bad batch says nothing of the next one, while any other trouble is explained once.
        if not self.in_trouble or self.verdict.cause == "data":
            self.verdict = diagnose(self.step, given, self._last_good, outcome, self.ceiling, self.split)
            what = f"the loss is {outcome.loss:.4g} and the gradient norm {outcome.gradient_norm:.4g}"
            epoch = self.state.progress.epoch + 1
            console.warn(f"a step of epoch {epoch} is skipped: {what}. {self.verdict.explanation}")
            if self.verdict.cause == "precision" and self.may_switch_precision:
                return self._choose_safer_precision()
        self.in_trouble = True
        self.record.strikes += DATA_STRIKE if self.verdict.cause == "data" else 1
        return self._call_for_rollback() if self.record.strikes >= STRIKES else Advice.GO_ON

    def review_epoch(self) -> Advice:
        """An epoch must not end on weights that are in doubt."""
        if not self._is_finite_everywhere():
            self.verdict = _NOT_FINITE
            return self._call_for_rollback()
        nothing_has_worked = self.in_trouble and self._last_good is None
        return self._call_for_rollback() if self.in_doubt or nothing_has_worked else Advice.GO_ON

    def review_rollback(self) -> None:
        """Lower the learning rate for the next attempt, or raise Diverged if there have been enough."""
        record, progress = self.record, self.state.progress
        if record.rollbacks == len(RATE_FACTORS):
            cause = f"training diverged, and {record.rollbacks} rollbacks did not help"
            raise Diverged(f"{cause}. {self.verdict.explanation}")
        record.rate_factor *= RATE_FACTORS[record.rollbacks]
        record.rollbacks += 1
        factor = "the same" if record.rollbacks == 1 else f"{record.rate_factor:.2g} times the"
        place = f"step {progress.steps} of the run, in epoch {progress.epoch + 1}"
        console.warn(f"rolling back to {place}, with {factor} learning rate.")

    def _review_good_step(self, outcome: Outcome) -> Advice:
        record = self.record
        self.in_trouble = False
        record.strikes = max(record.strikes - FORGIVENESS, 0)
        record.healthy_steps += 1
        if outcome.has_targets:  # a batch of backgrounds has a loss of another kind
            record.highest_loss = max(record.highest_loss, outcome.loss)
            if not record.usual_loss:
                record.usual_loss = outcome.loss
        if record.healthy_steps < HEALTHY_INTERVAL or record.strikes or not self._is_finite_everywhere():
            return Advice.GO_ON

        if record.highest_loss:
            record.usual_loss = record.highest_loss
        if self.state.progress.steps > record.failed_at:
            record.rollbacks = 0
        self._start_interval()
        return Advice.TAKE_SNAPSHOT

    def _call_for_rollback(self) -> Advice:
        self.record.failed_at = max(self.record.failed_at, self.state.progress.steps)
        self.record.strikes = 0.0
        self.in_trouble = False
        self._start_interval()
        return Advice.ROLL_BACK

    def _start_interval(self) -> None:
        self.record.highest_loss = 0.0
        self.record.healthy_steps = 0

    def _choose_safer_precision(self) -> Advice:
        has_bf16_everywhere = not self.step.world.any(not hardware.has_fast_bf16(self.step.device))
        self.record.safer_precision = "bf16" if self.step.precision == "fp16" and has_bf16_everywhere else "off"
        self.record.strikes = 0.0
        self.in_trouble = False
        console.notice(f"training goes on with --amp {self.record.safer_precision}.")
        return Advice.SWITCH_PRECISION

    def _is_finite_everywhere(self) -> bool:
        return not self.step.world.any(not self.state.is_finite())
