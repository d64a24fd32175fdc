"""COCO's metrics, as pycocotools computes them, and an account of the mistakes."""

from .metrics import CONFIDENCES, METRIC_COLUMNS, RECALLS, Metrics, Scorer, fitness
from .mistakes import MISTAKE_CONFIDENCE, OUTCOMES

__all__ = ["CONFIDENCES", "METRIC_COLUMNS", "MISTAKE_CONFIDENCE", "OUTCOMES", "RECALLS", "Metrics", "Scorer", "fitness"]
