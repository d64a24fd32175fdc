"""Datasets: from the user's files to one index, and from the index to batches."""

from . import cache, demo, download, paths, summary
from .batches import VALIDATION_MARGIN, Batch, TrainingBatches, ValidationBatches
from .dataset import SINGLE_CLASS, Dataset, load_dataset
from .image_cache import ImageStore, cache_images
from .loader import Loader, fit_workers
from .record import CROWD, MAX_CLASSES, REGULAR, Finding
from .render import to_input
from .sampler import Epoch, Sampler, class_weights
from .spec import DEMO, find_dataset, load_names
from .split import Labels, Split

__all__ = [
    "CROWD",
    "DEMO",
    "MAX_CLASSES",
    "REGULAR",
    "SINGLE_CLASS",
    "VALIDATION_MARGIN",
    "Batch",
    "Dataset",
    "Epoch",
    "Finding",
    "ImageStore",
    "Labels",
    "Loader",
    "Sampler",
    "Split",
    "TrainingBatches",
    "ValidationBatches",
    "cache",
    "cache_images",
    "class_weights",
    "demo",
    "download",
    "find_dataset",
    "fit_workers",
    "load_dataset",
    "load_names",
    "paths",
    "summary",
    "to_input",
]
