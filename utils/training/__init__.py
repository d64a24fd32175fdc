"""The parts of a training run. Each stands alone, and train.py puts them together."""

from . import checkpoint, resume
from .batch_size import choose_batch_size, out_of_memory, usual_batch_size
from .ema import Ema
from .feed import Feed, cache_images, conclude_check, open_dataset, survey
from .guard import Guard
from .network import parallelise
from .optimizer import Optimizer
from .progress import Best, Progress
from .recipe import Recipe
from .run_folder import RunFolder, open_run
from .step import Loss, LossSums, Outcome, Step

__all__ = [
    "Best",
    "Ema",
    "Feed",
    "Guard",
    "Loss",
    "LossSums",
    "Optimizer",
    "Outcome",
    "Progress",
    "Recipe",
    "RunFolder",
    "Step",
    "cache_images",
    "checkpoint",
    "choose_batch_size",
    "conclude_check",
    "open_dataset",
    "open_run",
    "out_of_memory",
    "parallelise",
    "resume",
    "survey",
    "usual_batch_size",
]
