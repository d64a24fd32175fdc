"""From a Detector to an ONNX graph."""

import copy
import io
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from boxwright.models.detector import Detector
from boxwright.models.foreign.onnx_file import INPUT, OUTPUT
from boxwright.models.foreign.runtimes import library, onnxruntime_settings

Graph = Any  # an onnx.ModelProto; onnx is imported only where it is used


class Deployed(nn.Module):
    """A detector with one output, in the layout that deployment code for that family expects."""

    def __init__(self, model: Detector, layout: str) -> None:
        super().__init__()
        self.model = model
        self.layout = layout

    def forward(self, images: Tensor) -> Tensor:
        predictions = self.model.predict(images)
        if self.layout == "yolov5":
            return torch.cat(predictions, 2).to(images.dtype)
        return torch.cat([predictions.boxes, predictions.scores], 2).transpose(1, 2).to(images.dtype)


def trace(deployed: Deployed, example: Tensor, opset: int, dynamic: bool) -> Graph:
    """The graph for inputs like `example`, in its precision."""
    content: Any = io.BytesIO()
    box_axis = 1 if deployed.layout == "yolov5" else 2
    axes = {INPUT: {0: "batch", 2: "height", 3: "width"}, OUTPUT: {0: "batch", box_axis: "boxes"}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Torch's newer exporter starts from opset 18. In torch 2.14, asked for 17 it writes an invalid Split, and asked
        # for 12 it stays at 18. Its files also have IR version 10, which onnxruntime refuses before 1.18.
        torch.onnx.export(
            copy.deepcopy(deployed).to(example),
            (example,),
            content,
            input_names=[INPUT],
            output_names=[OUTPUT],
            opset_version=opset,
            dynamic_axes=axes if dynamic else None,
            dynamo=False,
        )
    return library("onnx").load_from_string(content.getvalue())


def simplified(graph: Graph) -> Graph:
    """With constants folded and idle nodes dropped. At this level, onnxruntime writes standard operators only."""
    runtime = library("onnxruntime")
    settings = onnxruntime_settings()
    settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        settings.optimized_model_filepath = str(Path(folder, "simplified.onnx"))
        runtime.InferenceSession(graph.SerializeToString(), settings, providers=["CPUExecutionProvider"])
        result = library("onnx").load(settings.optimized_model_filepath)
    del result.opset_import[:]  # it lists every operator set that onnxruntime knows
    result.opset_import.extend(graph.opset_import)
    del result.graph.value_info[:]
    return result
