"""Write a detector as ONNX, and check the file against the model."""

import copy
import os
from pathlib import Path
from typing import Any

import torch

from boxwright.models.foreign import onnx_file
from boxwright.models.foreign.onnx_file import Deployed
from boxwright.models.weights import read_weights
from boxwright.utils.errors import Failure
from boxwright.utils.images import fit_to_stride
from boxwright.utils.options import cli
from boxwright.utils.options.export import ExportOptions
from boxwright.utils.options.fields import parse
from boxwright.utils.plugin import load_plugin
from boxwright.utils.system import console, hardware

# The largest difference allowed in a box, in pixels, and in a score, by whether the file is fp16.
TOLERANCES = {False: (0.05, 1e-3), True: (8.0, 0.05)}


def check(path: Path, deployed: Deployed, shapes: list[tuple[int, ...]], half: bool) -> str:
    """Compare the file's output with the fp32 model's, on inputs of these shapes. Returns how far they differ."""
    network, worst = onnx_file.OnnxNetwork(path, torch.device("cpu")), torch.zeros(2)
    for shape in shapes:
        images = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        expected, actual = deployed(images), network.run(images)
        if expected.shape != actual.shape:
            raise Failure(f"the exported file gives {list(actual.shape)}, and the model {list(expected.shape)}.")
        gaps = (expected - actual).abs().transpose(1, 2 if deployed.layout == "yolov8" else 1)
        worst = worst.maximum(torch.stack([gaps[..., :4].max(), gaps[..., 4:].max()]))
    difference = f"{worst[0]:.2g} px in boxes and {worst[1]:.2g} in scores"
    if not (worst <= torch.tensor(TOLERANCES[half])).all():
        raise Failure(f"the exported file differs from the model by {difference}. Try another --opset, or no --half.")
    return difference


def run(**options: Any) -> Path:
    """Export. The options are the flags' names. Returns the ONNX file, beside the weights where it can be."""
    config = ExportOptions(**parse(ExportOptions, options))
    device = hardware.select_device(config.device or "cpu")
    model = read_weights(config.weights, config.cfg, load_plugin(config.plugin)).fused()
    sides = [fit_to_stride(side, model.stride) for side in config.imgsz or [model.image_size]]
    shape = (config.batch_size, 3, sides[0], sides[-1])
    deployed = onnx_file.Deployed(model, config.layout or model.head.export_layout).eval()

    path = Path(config.weights).expanduser().with_suffix(".onnx")
    if not os.access(path.parent, os.W_OK):
        path = Path(path.name)
    # Only a file that has passed the check gets the name, and may replace an earlier export.
    draft = path.with_name(f".{path.name}.draft")
    try:
        example = torch.zeros(shape, device=device, dtype=torch.float16 if config.half else torch.float32)
        onnx_file.write(draft, copy.deepcopy(deployed).to(example), example, config.opset, config.dynamic)
        other = (
            [(config.batch_size + 1, 3, sides[0] + model.stride, sides[-1] + 2 * model.stride)]
            if config.dynamic
            else []
        )
        difference = check(draft, deployed, [shape, *other], config.half)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    console.say(
        f"Input {onnx_file.INPUT}: {'any shape like ' * config.dynamic}{list(shape)}, RGB from 0 to 1. "
        f"Output {onnx_file.OUTPUT}: the {deployed.layout} layout."
    )
    console.say(f"onnxruntime agrees with the model to {difference}.")
    console.say(
        f"The file is {path} ({console.size(path.stat().st_size)}). Check its mAP with: "
        f"{console.command('val')} --weights {console.quote(path)}"
    )
    return path


def main() -> None:
    cli.main(ExportOptions, run)


if __name__ == "__main__":
    main()
