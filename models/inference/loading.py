"""From a weights file to a Predictor."""

from collections.abc import Sequence
from pathlib import Path

from boxwright.models.foreign.onnx_file import OnnxNetwork
from boxwright.models.inference.predictor import Network, Predictor
from boxwright.models.weights import find_weights, read_weights
from boxwright.utils.options.fields import parse
from boxwright.utils.options.model import ModelOptions
from boxwright.utils.plugin import load_plugin
from boxwright.utils.system import hardware


def load(
    path: str | Path,
    *,
    cfg: str = "",
    device: str = "",
    imgsz: int | Sequence[int] = (),
    half: bool = False,
    plugin: str | Path = "",
) -> Predictor:
    """Open a weights file as a callable from images (paths, RGB arrays or PIL) to boxes, scores and class names."""
    given = {"weights": path, "cfg": cfg, "device": device, "imgsz": imgsz, "half": half, "plugin": plugin}
    return open_predictor(ModelOptions(**parse(ModelOptions, given)))


@hardware.generators_kept()
def open_predictor(model: ModelOptions, augment: bool = False) -> Predictor:
    """`model` is the part of a command's options that says which model to run, and where."""
    device = hardware.select_device(model.device)
    plugin = load_plugin(model.plugin)
    network: Network
    if Path(model.weights).suffix == ".onnx" and not model.cfg:
        network = OnnxNetwork(find_weights(model.weights), device)
    else:
        network = read_weights(model.weights, model.cfg, plugin)
    return Predictor(
        network,
        device,
        size=model.imgsz,
        tile=model.tile,
        half=model.half,
        augment=augment,
        end_to_end=model.end_to_end,
    )
