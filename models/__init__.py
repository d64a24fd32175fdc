"""What a detector is. `load` is public; the other names serve the four commands."""

from .detector import Detector
from .foreign import onnx_file
from .losses import build_loss
from .predictor import Predictor
from .prepare import prepare, summarise
from .suppression import Suppression
from .weights import load, match_names, open_predictor, read_spec, read_weights, restore

__all__ = [
    "Detector",
    "Predictor",
    "Suppression",
    "build_loss",
    "load",
    "match_names",
    "onnx_file",
    "open_predictor",
    "prepare",
    "read_spec",
    "read_weights",
    "restore",
    "summarise",
]
