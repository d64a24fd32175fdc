"""Everything that is not a detector, grouped by job. Nothing here imports `models`."""

import sys

try:
    import cv2  # noqa: F401
except ImportError as error:
    if not any(library in str(error) for library in ("libGL", "libglib", "libgthread", "libxcb")):
        raise
    sys.exit(
        "Error: OpenCV cannot load libGL. Run: "
        "apt-get install libgl1 libglib2.0-0 (or replace opencv-python by opencv-python-headless)"
    )

from . import (
    boxes,
    cli,
    config,
    console,
    data,
    dist,
    errors,
    evaluation,
    evolution,
    files,
    hardware,
    hyp,
    images,
    media,
    options,
    processes,
    report,
    text,
    training,
)
from .boxes import Array, Detections
from .config import TrainOptions
from .dist import World
from .errors import Failure, InputError, blame, suggest
from .hyp import Hyp

__all__ = [
    "Array",
    "Detections",
    "Failure",
    "Hyp",
    "InputError",
    "TrainOptions",
    "World",
    "blame",
    "boxes",
    "cli",
    "config",
    "console",
    "data",
    "dist",
    "errors",
    "evaluation",
    "evolution",
    "files",
    "hardware",
    "hyp",
    "images",
    "media",
    "options",
    "processes",
    "report",
    "suggest",
    "text",
    "training",
]
