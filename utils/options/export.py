"""The options of export.py."""

from dataclasses import dataclass
from typing import Literal

from boxwright.utils.options.common import BATCH_SIZE
from boxwright.utils.options.fields import option
from boxwright.utils.options.model import ModelOptions


@dataclass(frozen=True)
class ExportOptions(ModelOptions):
    """Write a detector as ONNX, and check the file against the model."""

    include: tuple[Literal["onnx"], ...] = option(
        ("onnx",), "the format; other runtimes, such as TensorRT, start from ONNX", "Export"
    )
    batch_size: int = option(1, "images a batch", "Export", low=1, **BATCH_SIZE)
    dynamic: bool = option(False, "let batch, height and width vary", "Export")
    opset: int = option(17, "ONNX operator set", "Export", low=12, high=20)
    layout: Literal["yolov5", "yolov8"] | None = option(
        None, "layout of the output; by default that of the head's family", "Export"
    )
