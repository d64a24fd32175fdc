"""Write a detector as ONNX, and check the file against the model."""

import copy
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from boxwright.models.foreign import onnx_file
from boxwright.models.foreign.onnx_file import Deployed, OnnxNetwork
from boxwright.models.weights import read_weights
from boxwright.utils.errors import Failure, InputError
from boxwright.utils.images import fit_to_stride
from boxwright.utils.options import cli
from boxwright.utils.options.export import ExportOptions
from boxwright.utils.options.fields import parse
from boxwright.utils.plugin import load_plugin
from boxwright.utils.system import console, files, hardware, ownership

Shape = tuple[int, int, int, int]  # batch, channels, height, width


class Difference(NamedTuple):
    """The largest differences between two outputs."""

    boxes: float  # in pixels
    scores: float

    def is_within(self, tolerance: "Difference") -> bool:
        return self.boxes <= tolerance.boxes and self.scores <= tolerance.scores

    def __str__(self) -> str:
        return f"{self.boxes:.2g} px in boxes and {self.scores:.2g} in scores"


FP32_TOLERANCE = Difference(boxes=0.05, scores=1e-3)
FP16_TOLERANCE = Difference(boxes=8.0, scores=0.05)


def compare(network: OnnxNetwork, deployed: Deployed, shapes: list[Shape]) -> Difference:
    """How far the file's output is from the fp32 model's, on random inputs of these shapes."""
    gaps: list[Tensor] = []
    for shape in shapes:
        images = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        expected, actual = deployed(images), network.run(images)
        if expected.shape != actual.shape:
            raise Failure(f"the exported file gives {list(actual.shape)}, and the model {list(expected.shape)}.")
        gap = onnx_file.as_rows((expected - actual).abs(), deployed.layout)
        gaps.append(gap.flatten(0, 1))
    rows = torch.cat(gaps).detach()
    return Difference(boxes=float(rows[:, :4].max()), scores=float(rows[:, 4:].max()))


def check(network: OnnxNetwork, deployed: Deployed, shape: Shape, config: ExportOptions) -> Difference:
    """Refuse a file that disagrees with the model. A dynamic one must also agree at another batch and size."""
    shapes = [shape]
    if config.dynamic:
        batch, channels, height, width = shape
        stride = deployed.model.stride
        shapes.append((batch + 1, channels, height + stride, width + 2 * stride))
    difference = compare(network, deployed, shapes)
    if not difference.is_within(FP16_TOLERANCE if config.half else FP32_TOLERANCE):
        raise Failure(f"the exported file differs from the model by {difference}. Try another --opset, or no --half.")
    return difference


def destination(weights: str) -> Path:
    """Beside the weights or, if their folder is read-only, in the current one. Only an export of ours may be there."""
    path = Path(weights).expanduser().with_suffix(".onnx")
    if not os.access(path.parent, os.W_OK):
        path = Path(path.name)
    if os.path.lexists(path):
        if not onnx_file.is_our_export(path):
            raise InputError("export.py would write over it, and did not make it", "Move or rename it.", path)
        ownership.record(path)  # it may lie in a run's folder and be older than that folder's ledger
    return path


@hardware.generators_kept()
def run(**options: Any) -> Path:
    """Export. The options are the flags' names. Returns the ONNX file, beside the weights where it can be."""
    config = ExportOptions(**parse(ExportOptions, options))
    device = hardware.select_device(config.device or "cpu")
    model = read_weights(config.weights, config.cfg, load_plugin(config.plugin)).fused()
    path = destination(config.weights)

    sides = [fit_to_stride(side, model.stride) for side in config.imgsz or [model.image_size]]
    height, width = sides[0], sides[-1]
    shape = (config.batch_size, 3, height, width)
    example = torch.zeros(shape, device=device, dtype=torch.float16 if config.half else torch.float32)
    deployed = Deployed(model, config.layout or model.head.export_layout).eval()
    content = onnx_file.serialize(copy.deepcopy(deployed).to(example), example, config.opset, config.dynamic)

    # Only a file that has passed the check is written, and may replace an earlier export.
    difference = check(OnnxNetwork(path, torch.device("cpu"), content), deployed, shape, config)
    with files.atomic(path) as file:
        file.write(content)

    input_shape = f"any shape like {list(shape)}" if config.dynamic else list(shape)
    console.say(
        f"Input {onnx_file.INPUT}: {input_shape}, RGB from 0 to 1. "
        f"Output {onnx_file.OUTPUT}: the {deployed.layout} layout."
    )
    console.say(f"onnxruntime agrees with the model to {difference}.")
    console.say(
        f"The file is {path} ({console.size(len(content))}). Check its mAP with: "
        f"{console.command('val')} --weights {console.quote(path)}"
    )
    return path


def main() -> None:
    cli.main(ExportOptions, run)


if __name__ == "__main__":
    main()
