"""ONNX files in YOLOv5's and YOLOv8's output layouts: writing them, and running them with onnxruntime."""

import ast
import importlib
import io
import json
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from boxwright.models.detector import Detector
from boxwright.models.heads.base import Predictions
from boxwright.utils.errors import InputError, blame
from boxwright.utils.images import Size
from boxwright.utils.system import console, files

FORMAT = 1
INPUT, OUTPUT = "images", "output0"


class Deployed(nn.Module):
    """A detector with one output, in the layout that deployment code for that family expects."""

    def __init__(self, model: Detector, layout: str) -> None:
        super().__init__()
        self.model, self.layout = model, layout

    def forward(self, images: Tensor) -> Tensor:
        predictions = self.model.predict(images)
        if self.layout == "yolov5":
            return torch.cat(predictions, 2).to(images.dtype)
        return torch.cat([predictions.boxes, predictions.scores], 2).transpose(1, 2).to(images.dtype)


def write(path: Path, deployed: Deployed, example: Tensor, opset: int, dynamic: bool) -> None:
    onnx = _library("onnx")
    content: Any = io.BytesIO()
    axes = {
        INPUT: {0: "batch", 2: "height", 3: "width"},
        OUTPUT: {0: "batch", 1 if deployed.layout == "yolov5" else 2: "boxes"},
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # The newer exporter writes opset 18 or later whatever is asked, and its weights into a second file.
        torch.onnx.export(
            deployed,
            (example,),
            content,
            input_names=[INPUT],
            output_names=[OUTPUT],
            opset_version=opset,
            dynamic_axes=axes if dynamic else None,
            dynamo=False,
        )
    graph, model = onnx.load_from_string(content.getvalue()), deployed.model
    # The names are a Python literal by number, because that is what existing deployment code parses.
    metadata = {
        "format": FORMAT,
        "names": dict(enumerate(model.names)),
        "stride": model.stride,
        "layout": deployed.layout,
        "imgsz": list(example.shape[2:]),
        "data": model.data,
    }
    onnx.helper.set_model_props(graph, {key: str(value) for key, value in metadata.items()})
    onnx.checker.check_model(graph)
    with files.atomic(path) as file:
        file.write(graph.SerializeToString())


class OnnxNetwork:
    """Runs an exported file as a Detector is run."""

    def __init__(self, path: Path, device: torch.device) -> None:
        runtime = _library("onnxruntime")
        runtime.disable_telemetry_events()
        settings = runtime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 3
        on_gpu = device.type == "cuda" and "CUDAExecutionProvider" in runtime.get_available_providers()
        if device.type != "cpu" and not on_gpu:
            console.notice("this onnxruntime runs on the CPU only. For a GPU, install onnxruntime-gpu.")
        providers = [("CUDAExecutionProvider", {"device_id": device.index})] if on_gpu else ["CPUExecutionProvider"]
        try:
            self.session = runtime.InferenceSession(path.read_bytes(), settings, providers=providers)
            metadata = self.session.get_modelmeta().custom_metadata_map
            self.names: tuple[str, ...] = tuple(map(str, ast.literal_eval(metadata["names"]).values()))
            self.stride, self.layout, self.data = int(metadata["stride"]), metadata["layout"], metadata["data"]
            self.image_size: int = max(json.loads(metadata["imgsz"]))
        except Exception:  # onnxruntime's errors share no other base
            raise InputError("not a whole ONNX file from export.py", "Export the model again.", path) from None
        with blame(path):
            files.check_format(metadata.get("format"), FORMAT)
        (images,) = self.session.get_inputs()
        batch, _, height, width = images.shape
        self.batch_size: int | None = batch if isinstance(batch, int) else None
        self.fixed_size: Size | None = (width, height) if isinstance(height, int) else None
        self.dtype = torch.float16 if "float16" in images.type else torch.float32

    def run(self, images: Tensor) -> Tensor:
        """The file's output for any number of images. A fixed batch is filled up with repeats."""
        outputs = []
        for part in images.to("cpu", self.dtype).split(self.batch_size or len(images)):
            filled = part[torch.arange(self.batch_size or len(part)) % len(part)].contiguous()
            outputs.append(torch.from_numpy(self.session.run([OUTPUT], {INPUT: filled.numpy()})[0][: len(part)]))
        return torch.cat(outputs).to(images.device, torch.float32)

    def predict(self, images: Tensor) -> Predictions:
        output = self.run(images)
        if self.layout == "yolov5":
            return Predictions(output[..., :4], output[..., 4:5], output[..., 5:])
        output = output.transpose(1, 2)
        return Predictions(output[..., :4], torch.ones_like(output[..., :1]), output[..., 4:])


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"ONNX files need the package {name}", "Run: pip install onnx onnxruntime") from None
