"""Two models on the same images: how their mAPs differ, and how much of that the choice of images could explain."""

import math
from typing import NamedTuple

import numpy as np

from boxwright.utils.boxes import Array
from boxwright.utils.evaluation.bootstrap import RESAMPLES, resampled_aps
from boxwright.utils.evaluation.matching import ANY_AREA
from boxwright.utils.evaluation.metrics import Metrics

FEWEST_IMAGES = 5  # that hold a class, below which its resamples are too much alike to give an interval
_INTERVAL = (2.5, 97.5)  # percentiles
_NORMAL_QUANTILE = 1.96  # at the second of them


class Difference(NamedTuple):
    """The mAP50-95 of models A and B, and the 95% interval of A's minus B's. What cannot be measured is NaN."""

    a: float = np.nan
    b: float = np.nan
    low: float = np.nan
    high: float = np.nan

    @property
    def difference(self) -> float:
        return self.a - self.b

    @property
    def is_beyond_noise(self) -> bool:
        return self.low > 0 or self.high < 0


def compare_maps(a: Metrics, b: Metrics, resamples: int = RESAMPLES) -> list[Difference]:
    """For the mean over the classes, and then for each class. The intervals are by a paired bootstrap over images."""
    by_class = [Difference()] * len(a.names)
    if a.map is None or b.map is None:
        return [Difference(), *by_class]
    aps_a, aps_b = resampled_aps([a, b], resamples)
    differences = aps_a - aps_b  # (resamples, labelled classes)
    for column, number in enumerate(np.flatnonzero(a.truths).tolist()):
        ap_a, ap_b = (float(metrics.average_precision[number, ANY_AREA].mean()) for metrics in (a, b))
        by_class[number] = _with_interval(ap_a, ap_b, differences[:, column], a.images[number])

    with_labels = differences[~np.isnan(differences).all(1)]
    labelled_images = np.unique(np.concatenate([matches.truth_images for matches in a.matches.values()]))
    overall = _with_interval(a.map, b.map, np.nanmean(with_labels, 1), len(labelled_images))
    return [overall, *by_class]


def _with_interval(a: float, b: float, resampled: Array, image_count: int) -> Difference:
    """From the (resamples,) differences, and the number of images that hold the objects."""
    if image_count < FEWEST_IMAGES:
        return Difference(a, b)
    reach = np.nanpercentile(resampled, _INTERVAL) - (a - b)
    low, high = (a - b + reach * _widening(image_count)).tolist()
    return Difference(a, b, low, high)


def _widening(count: int) -> float:
    """What a bootstrap's interval falls short of Student's by, in a small sample (Hesterberg, 2015)."""
    freedom, z = count - 1, _NORMAL_QUANTILE
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)  # Fisher's expansion
    return t / z * math.sqrt(count / freedom)
