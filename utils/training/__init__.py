"""The parts of a training run. Each stands alone, and train.py puts them together."""

from . import calibration, checkpoint, loss, resume
from .assembly import build_step
from .batch_size import choose_batch_size, out_of_memory, usual_batch_size
from .calibration import NormCalibration
from .ema import Ema
from .feed import Feed, cache_images, conclude_check, open_dataset, survey
from .guard import Advice, Guard
from .loss import Loss, LossSums, loss_of
from .network import Execution
from .optimizer import Optimizer
from .progress import Best, Progress
from .recipe import Recipe
from .run_folder import RunFolder, open_run
from .state import TrainingState
from .step import Outcome, Step

__all__ = [
    "Advice",
    "Best",
    "Ema",
    "Execution",
    "Feed",
    "Guard",
    "Loss",
    "LossSums",
    "NormCalibration",
    "Optimizer",
    "Outcome",
    "Progress",
    "Recipe",
    "RunFolder",
    "Step",
    "TrainingState",
    "build_step",
    "cache_images",
    "calibration",
    "checkpoint",
    "choose_batch_size",
    "conclude_check",
    "loss",
    "loss_of",
    "open_dataset",
    "open_run",
    "out_of_memory",
    "resume",
    "survey",
    "usual_batch_size",
]
