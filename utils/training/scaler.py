"""The precision of a run, and the loss scale that fp16 needs."""

from typing import Any

FIRST_SCALE = 65536.0
LOWEST_SCALE = 1.0  # an overflow at this scale is not the scale's doing
GROWTH_INTERVAL = 2000  # steps without an overflow, after which the scale doubles


class Scaler:
    """The schedule of torch's GradScaler, with a floor. It lives on the host, which reads each step's norm anyway."""

    def __init__(self, precision: str) -> None:
        self.use_precision(precision)

    def use_precision(self, precision: str) -> None:
        self.precision = precision
        self.scale = FIRST_SCALE if precision == "fp16" else LOWEST_SCALE
        self.good_steps = 0

    def back_off(self) -> bool:
        """Take note of a gradient that overflowed. Returns whether there was a lower scale to try."""
        if self.scale <= LOWEST_SCALE:
            return False
        self.scale /= 2
        self.good_steps = 0
        return True

    def count_good_step(self) -> None:
        self.good_steps += 1
        if self.precision == "fp16" and self.good_steps >= GROWTH_INTERVAL:
            self.scale *= 2
            self.good_steps = 0

    def state_dict(self) -> dict[str, Any]:
        return {"precision": self.precision, "scale": self.scale, "good_steps": self.good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """A scale that was found for another precision says nothing of this one."""
        if state["precision"] == self.precision:
            self.scale, self.good_steps = state["scale"], state["good_steps"]
