"""Stopping trials that are clearly losing, judged against others at the same epoch."""

import math
from collections.abc import Sequence

import numpy as np

Curve = dict[int, float]  # the best fitness so far, by the number of epochs done

RUNGS = (0.25, 0.5)  # the shares of a trial's epochs after which it is judged
SURVIVORS = 0.5  # the share of trials that go on at each rung
MIN_RIVALS = 5


def thresholds(curves: Sequence[Curve], epochs: int) -> Curve:
    """The fitness that a new trial must have after some of its epochs, given the curves of those before it."""
    validated = {done for curve in curves for done in curve if done < epochs}
    required = {}
    for share in RUNGS:
        rung = min((done for done in validated if done >= math.ceil(share * epochs)), default=0)
        rivals = [curve[rung] for curve in curves if rung in curve]
        if len(rivals) >= MIN_RIVALS:
            required[rung] = float(np.quantile(rivals, 1 - SURVIVORS))
    return required
