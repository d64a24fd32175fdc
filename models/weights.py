"""From any model or weights file to a Detector, and from one Detector's weights into another."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from boxwright.models import families
from boxwright.models.detector import Detector
from boxwright.models.foreign import darknet, peer_checkpoint, peer_yaml
from boxwright.models.spec import ModelSpec
from boxwright.utils import errors
from boxwright.utils.data import cache
from boxwright.utils.data.sources import download
from boxwright.utils.errors import InputError, blame
from boxwright.utils.plugin import NO_PLUGIN, Plugin
from boxwright.utils.system import console, files, text
from boxwright.utils.training.checkpoint import FORMAT

_LITTLE = 0.5  # of the parameters, below which a transfer is probably a mistake
# Darknet and Pascal VOC have their own names for six of COCO's classes.
_COCO_SPELLINGS = {
    "motorbike": "motorcycle",
    "aeroplane": "airplane",
    "sofa": "couch",
    "pottedplant": "potted plant",
    "diningtable": "dining table",
    "tvmonitor": "tv",
}
_RELEASES = {
    r"yolov5[nsmlx]6?\.pt": ("https://github.com/ultralytics/yolov5/releases/download/v7.0", "GPL-3.0"),
    r"(yolov5[nsmlx]6?u|yolov8[nsmlx]|yolo11[nsmlx])\.pt": (
        "https://github.com/ultralytics/assets/releases/download/v8.4.0",
        "AGPL-3.0",
    ),
}


def read_spec(name: str, plugin: Plugin = NO_PLUGIN) -> ModelSpec:
    """An architecture from our yaml, a YOLOv5 or Ultralytics yaml, or a Darknet cfg."""
    if Path(name).suffix == ".cfg":
        with _understanding(name):
            return darknet.read_cfg(Path(name).expanduser()).spec
    path, letter = families.find(name)
    with _understanding(path):
        content = text.read_yaml(path)
        title = Path(name).stem if path.parent == families.FOLDER else name
        return (peer_yaml.read if "backbone" in content else families.read)(content, title, letter)


def is_darknet(weights: str) -> bool:
    """Whether this is the name of Darknet weights: `.weights`, or a backbone such as `yolov4.conv.137`."""
    return re.search(r"\.(weights|backup|conv(\.\d+)?|\d+)$", weights) is not None


def read_weights(name: str, cfg: str = "", plugin: Plugin = NO_PLUGIN) -> Detector:
    """A trained model from our checkpoint, a YOLOv5 or Ultralytics one, or whole Darknet weights."""
    if cfg and not is_darknet(name):
        raise InputError("--cfg goes with Darknet weights only: other files hold their architecture", "Drop it.")
    return _read(name, cfg, partial=False)[0]


def read_for_transfer(name: str, cfg: str) -> tuple[Detector, dict[str, Tensor]]:
    """A model to start from and the part of its state that the file holds, which is less than all for a backbone."""
    return _read(name, cfg, partial=True)


def restore(checkpoint: dict[str, Any], plugin: Plugin = NO_PLUGIN) -> Detector:
    """The averaged model of one of our checkpoints."""
    model = Detector(ModelSpec.from_dict(checkpoint["architecture"]), checkpoint["names"], checkpoint["image_size"])
    model.data = checkpoint["data"]
    model.load_state_dict(checkpoint["model"])
    return model


def transfer(source: Detector, state: dict[str, Tensor], model: Detector) -> None:
    """Copy every tensor that fits, and the head's rows of the classes that both models have. Says what was copied."""
    own = model.state_dict()
    numbers = match_names(source.names, model.names)
    rows_of, source_rows_of = model.head.class_rows(), source.head.class_rows()
    copied = 0
    parameters = dict(model.named_parameters())
    for key, tensor in ((key, tensor) for key, tensor in state.items() if key in own):
        layer = key.removeprefix("head.").rpartition(".")[0]
        if layer in rows_of:
            if rows_of[layer] != source_rows_of[layer] or tensor.shape[1:] != own[key].shape[1:]:
                continue
            anchors, lead = rows_of[layer]
            pairs = [*((row, row) for row in range(lead)), *((lead + new, lead + old) for old, new in numbers.items())]
            new_rows, old_rows = [new for new, _ in pairs], [old for _, old in pairs]
            own[key].unflatten(0, (anchors, -1))[:, new_rows] = tensor.unflatten(0, (anchors, -1))[:, old_rows]
            copied += len(pairs) * anchors * tensor[0].numel()
        elif tensor.shape == own[key].shape:
            own[key].copy_(tensor)
            copied += tensor.numel() if key in parameters else 0

    share = copied / model.parameter_count
    console.say(f"Weights: {copied:,} of {model.parameter_count:,} parameters ({share:.1%}) are transferred.")
    if share < _LITTLE:
        console.warn(
            "little was transferred. If --cfg is not meant to differ from the weights' own architecture, drop it."
        )
    rows_moved = any(
        f"head.{layer}.bias" in state and rows == source_rows_of.get(layer) for layer, rows in rows_of.items()
    )
    kept = numbers if rows_moved and share >= _LITTLE else {}
    groups = {
        "kept": [model.names[new] for new in kept.values()],
        "new": [name for number, name in enumerate(model.names) if number not in kept.values()],
        "dropped": [name for number, name in enumerate(source.names) if number not in kept],
    }
    console.table((f"classes {verb}", console.listing(names) or "none") for verb, names in groups.items())


def match_names(names: Sequence[str], others: Sequence[str]) -> dict[int, int]:
    """For each of `names` that is among `others`, its number there. Spelling counts only where it tells two apart."""

    def plain(name: str) -> str:
        return _COCO_SPELLINGS.get(name.casefold(), name.casefold())

    numbers = {key(name): number for key in (plain, str) for number, name in enumerate(others)}
    found = {number: numbers.get(name, numbers.get(plain(name))) for number, name in enumerate(names)}
    return {number: other for number, other in found.items() if other is not None}


def _read(name: str, cfg: str, partial: bool) -> tuple[Detector, dict[str, Tensor]]:
    path = find_weights(name)
    if path.suffix == ".onnx":
        raise InputError(
            "an ONNX file can be run, but not trained or exported", "Give the .pt that it was made from.", path
        )
    with _understanding(path):
        if is_darknet(name):
            return darknet.read_weights(path, cfg, partial)
        checkpoint = peer_checkpoint.unpickle(path)
        if "format" in checkpoint and "architecture" in checkpoint:
            files.check_format(checkpoint["format"], FORMAT)
            model = restore(checkpoint)
        else:
            model = peer_checkpoint.convert(checkpoint, path)
        if not all(tensor.isfinite().all() for tensor in model.state_dict().values()):
            raise InputError(
                "its weights are not finite: the run that wrote it had diverged", "Use an earlier checkpoint."
            )
    return model, model.state_dict()


def find_weights(name: str) -> Path:
    """A weights file, fetched from its makers' release if it is one of theirs and is not on disk."""
    path = Path(name).expanduser()
    for pattern, (address, licence) in _RELEASES.items():
        if not path.exists() and re.fullmatch(pattern, name):
            with files.locked(cache.folder() / "weights.lock"):
                if not path.exists():
                    console.say(
                        f"Fetching {address}/{name}. These weights are Ultralytics', under the {licence} licence, "
                        "which may extend to models trained from them."
                    )
                    download.fetch(f"{address}/{name}", path, f"Fetch it yourself, and put it into {Path.cwd()}.")
    if not path.is_file():
        raise InputError("no such weights file", "Check the path.", name)
    return path


@contextmanager
def _understanding(path: str | Path) -> Iterator[None]:
    """A model file may hold any structure at all. One that a reader trips over is the file's fault."""
    with blame(path):
        try:
            yield
        except (
            AttributeError,
            LookupError,
            TypeError,
            ValueError,
            ArithmeticError,
            RuntimeError,
            StopIteration,
        ) as error:
            if errors.as_failure(error):
                raise
            cause = (
                f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:200].rstrip(".")
            )
            raise InputError(
                f"not a model that can be read: {cause}",
                "Check that the file is whole, and of a kind that docs/models.md lists.",
            ) from None
