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
from boxwright.utils.data.dataset import DataChoice
from boxwright.utils.errors import Failure, InputError, blame
from boxwright.utils.framing import Framing
from boxwright.utils.images import Size
from boxwright.utils.system import console, files, text
from boxwright.utils.system.signatures import what_it_is

FORMAT = 1
INPUT = "images"
OUTPUT = "output0"

_LOG_ERRORS_ONLY = 3
_OUR_KEYS = {"format", "layout", "data"}  # of the metadata: no other exporter writes all of them
_MAX_BYTES = 2**31  # of any protobuf message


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


def as_rows(output: Tensor, layout: str) -> Tensor:
    """An output in either layout as (batch, boxes, values), with a box's centre and size as its first four values."""
    return output if layout == "yolov5" else output.transpose(1, 2)


def serialize(deployed: Deployed, example: Tensor, opset: int, dynamic: bool) -> bytes:
    """The content of an ONNX file, traced on an input like `example`."""
    onnx = _library("onnx")
    content: Any = io.BytesIO()
    box_axis = 1 if deployed.layout == "yolov5" else 2
    axes = {INPUT: {0: "batch", 2: "height", 3: "width"}, OUTPUT: {0: "batch", box_axis: "boxes"}}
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
    graph = onnx.load_from_string(content.getvalue())
    onnx.helper.set_model_props(graph, _metadata(deployed, example))
    onnx.checker.check_model(graph)
    return bytes(graph.SerializeToString())


def _metadata(deployed: Deployed, example: Tensor) -> dict[str, str]:
    model = deployed.model
    metadata = {
        "format": FORMAT,
        "names": dict(enumerate(model.names)),  # a Python literal, which is what existing deployment code parses
        "stride": model.stride,
        "layout": deployed.layout,
        "imgsz": list(example.shape[2:]),
        "tile": model.framing.tile,
        **model.trained_on.stored(),
        "task": "detect",  # Ultralytics wants this and the next
        "batch": example.shape[0],
    }
    return {key: str(value) for key, value in metadata.items()}


def is_exported(name: str) -> bool:
    """Whether --weights names an ONNX file, or an OpenVINO model by its folder or its .xml file."""
    path = Path(name).expanduser()
    return path.suffix in (".onnx", ".xml") or (path.is_dir() and any(path.glob("*.xml")))


def is_our_export(path: Path) -> bool:
    """Whether export.py wrote this file. A quantiser keeps the metadata, but names itself as the producer."""
    onnx = _library("onnx")
    try:
        graph = onnx.load_from_string(path.read_bytes())
    except Exception:  # protobuf's errors share no other base
        return False
    keys = {entry.key for entry in graph.metadata_props}
    return graph.producer_name == "pytorch" and keys >= _OUR_KEYS


class OnnxNetwork:
    """Runs an exported file as a Detector is run."""

    needs_nms = True

    def __init__(self, path: Path, device: torch.device, content: bytes | None = None) -> None:
        """`content` stands in for a file that is not written yet."""
        runtime = _library("onnxruntime")
        runtime.disable_telemetry_events()
        settings = runtime.SessionOptions()
        settings.intra_op_num_threads = torch.get_num_threads()
        settings.log_severity_level = _LOG_ERRORS_ONLY
        providers = _providers(runtime, device)
        graph = content or text.read_bytes(path, _MAX_BYTES)
        try:
            self.session = runtime.InferenceSession(graph, settings, providers=providers)
        except Exception:  # onnxruntime's errors share no other base
            if content:
                raise Failure("onnxruntime cannot load the export. Try another --opset, or no --half.") from None
            raise _unloadable(path) from None
        with blame(path):
            self._read_metadata(self.session.get_modelmeta().custom_metadata_map)
        (images,) = self.session.get_inputs()
        batch, _, height, width = images.shape
        self.batch_size: int | None = batch if isinstance(batch, int) else None
        self.fixed_size: Size | None = (width, height) if isinstance(height, int) else None
        self.dtype = torch.float16 if "float16" in images.type else torch.float32

    def _read_metadata(self, metadata: dict[str, str]) -> None:
        if "layout" in metadata:
            files.check_format(metadata.get("format"), FORMAT)
        try:
            names_by_number = ast.literal_eval(metadata["names"])
            self.names: tuple[str, ...] = tuple(str(name) for name in names_by_number.values())
            self.stride = int(metadata["stride"])
            self.layout = metadata["layout"]
            height, width = json.loads(metadata["imgsz"])
            self.framing = Framing((width, height), int(metadata.get("tile", 0)))
            class_choice = ast.literal_eval(metadata.get("class_choice", "[]"))
            self.trained_on = DataChoice.from_stored(metadata | {"class_choice": class_choice})
        except (KeyError, ValueError, SyntaxError, TypeError, AttributeError):
            raise InputError(
                "it is an ONNX model without the metadata that export.py writes",
                "Give the weights that it was made from, or export them with export.py.",
            ) from None

    @property
    def image_size(self) -> int:
        return self.framing.long_side

    def run(self, images: Tensor) -> Tensor:
        """The file's output for any number of images. A fixed batch is filled up with repeats."""
        outputs = []
        for part in images.to("cpu", self.dtype).split(self.batch_size or len(images)):
            count = len(part)
            repeating = torch.arange(self.batch_size or count) % count
            (output,) = self.session.run([OUTPUT], {INPUT: part[repeating].contiguous().numpy()})
            outputs.append(torch.from_numpy(output[:count]))
        return torch.cat(outputs).to(images.device, torch.float32)

    def predict(self, images: Tensor) -> Predictions:
        rows = as_rows(self.run(images), self.layout)
        boxes = rows[..., :4]
        if self.layout == "yolov5":
            objectness, class_scores = rows[..., 4:5], rows[..., 5:]
        else:
            objectness, class_scores = torch.ones_like(rows[..., :1]), rows[..., 4:]
        return Predictions(boxes, objectness, class_scores)


def _unloadable(path: Path) -> InputError:
    content = what_it_is(path)
    if content in ("", "an ONNX model"):
        return InputError(
            "not a whole ONNX file, or one that this onnxruntime cannot run", "Export the model again.", path
        )
    return InputError(f"not an ONNX model: it is {content}", "Check the file's name and where it came from.", path)


def _providers(runtime: Any, device: torch.device) -> list[Any]:
    if device.type == "cuda" and "CUDAExecutionProvider" in runtime.get_available_providers():
        return [("CUDAExecutionProvider", {"device_id": device.index})]
    if device.type != "cpu":
        console.notice("this onnxruntime runs on the CPU only. For a GPU, install onnxruntime-gpu.")
    return ["CPUExecutionProvider"]


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise InputError(f"ONNX files need the package {name}", "Run: pip install onnx onnxruntime") from None
