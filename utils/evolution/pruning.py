"""Stopping trials that are clearly losing, judged against others at the same epoch."""

import math
from collections.abc import Sequence

import numpy as np

Curve = dict[int, float]  # the best fitness so far, by the number of epochs done

CHECKPOINTS = (0.25, 0.5)  # shares of a trial's epochs
SURVIVORS = 0.5
MIN_RIVALS = 5


def thresholds(curves: Sequence[Curve], epochs: int) -> Curve:
    """The fitness that a new trial must have after some of its epochs, given the curves of those before it."""
    validated = sorted({done for curve in curves for done in curve if done < epochs})
    bars = {}
    for share in CHECKPOINTS:
        done = next((done for done in validated if done >= math.ceil(share * epochs)), 0)
        rivals = [curve[done] for curve in curves if done in curve]
        if len(rivals) >= MIN_RIVALS:
            bars[done] = float(np.quantile(rivals, 1 - SURVIVORS))
    return bars
