"""YOLOv5's and Ultralytics' `.pt` files, which are pickles of their model objects.

They are read through torch's `weights_only` unpickler, with an inert stand-in for each of their classes.
"""

import dataclasses
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from boxwright.models import blocks
from boxwright.models.detector import Detector
from boxwright.models.foreign import peer_yaml
from boxwright.models.heads.anchor import AnchorHead
from boxwright.models.heads.anchor_free import BINS, AnchorFreeHead
from boxwright.models.spec import ModelSpec
from boxwright.utils.data.sources.record import MAX_CLASSES
from boxwright.utils.errors import InputError
from boxwright.utils.options.common import MAX_IMAGE_SIZE
from boxwright.utils.options.fields import checked
from boxwright.utils.system import console

_HARMLESS = re.compile(
    r"(models|utils|ultralytics|yolov5|torch\.nn\.modules)(\.[a-z_0-9]+)*\.([A-Z]\w*|v\d+\w+Loss)"
    r"|numpy(\._?core\.multiarray)?\.(scalar|_reconstruct|ndarray|dtype)|numpy\.dtypes\.\w+"
    r"|pathlib(\._local)?\.\w*Path|argparse\.Namespace|types\.SimpleNamespace|builtins\.range|torch\.torch_version\.TorchVersion"
    r"|dill\._dill\._load_type"
)

# For each of our modules, what they call its children. A child that is not listed has the same name.
_CHILDREN: dict[type, dict[str, str]] = {
    blocks.Conv: {"norm": "bn", "activation": "act"},
    blocks.Focus: {"merge": "conv"},
    blocks.Bottleneck: {"enter": "cv1", "leave": "cv2"},
    blocks.C3: {"enter": "cv1", "bypass": "cv2", "merge": "cv3", "units": "m"},
    blocks.BottleneckCSP: {
        "enter": "cv1",
        "bypass": "cv2",
        "leave": "cv3",
        "merge": "cv4",
        "units": "m",
        "norm": "bn",
        "activation": "act",
    },
    blocks.C2f: {"enter": "cv1", "merge": "cv2", "units": "m"},
    blocks.C2PSA: {"enter": "cv1", "merge": "cv2", "units": "m"},
    blocks.AttentionUnit: {"attention": "attn", "mlp": "ffn"},
    blocks.Attention: {"project": "qkv", "position": "pe", "merge": "proj"},
    blocks.SPP: {"enter": "cv1", "merge": "cv2"},
    blocks.GhostConv: {"enter": "cv1", "ghost": "cv2"},
    blocks.GhostBottleneck: {"units": "conv", "bypass": "shortcut"},
    AnchorHead: {"outputs": "m"},
    AnchorFreeHead: {"box_branches": "cv2", "class_branches": "cv3"},
}


class _StandIn:
    """Takes whatever a pickle would construct or call it with, keeps the attributes, and does nothing."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


def _stand_ins(names: list[str]) -> list[Any]:
    """Something inert for each name that a pickle calls, if all of them are known."""
    classes = [name.rpartition(".")[2] for name in names]
    for name in classes:
        peer_yaml.refuse_other_task(name)
    if unknown := [name for name in names if not _HARMLESS.fullmatch(name)]:
        cause = f"opening it would call {console.listing(unknown)}, which is never done"
        raise InputError(cause, "Use a checkpoint of an unmodified YOLOv5 or Ultralytics.")
    # Where dill was installed, it pickled types such as set as a call that looks them up.
    return [(lambda _: _StandIn) if name == "_load_type" else type(name, (_StandIn,), {}) for name in classes]


def unpickle(path: Path) -> dict[str, Any]:
    """The dictionary in a `.pt` file, ours or theirs."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
            with torch.serialization.safe_globals([_StandIn, *zip(_stand_ins(names), names, strict=True)]):
                content = torch.load(path, "cpu", weights_only=True)
    except (InputError, MemoryError):
        raise
    except Exception:  # a damaged pickle or zip raises nearly anything
        raise InputError("not a PyTorch checkpoint that is whole and safe to open", "Fetch or copy it again.") from None
    return content if isinstance(content, dict) else {"model": content}


def convert(checkpoint: dict[str, Any], path: Path) -> Detector:
    theirs: Any = checkpoint.get("ema") or checkpoint.get("model")
    if not isinstance(theirs, _StandIn):
        raise InputError(
            "it holds no model, at most its bare tensors", "Give the .pt that the trainer wrote, such as best.pt."
        )
    stored: Any = theirs
    *layers, head = stored._modules["model"]._modules.values()
    peer_yaml.refuse_other_task(type(head).__name__)
    spec = _with_stored_head(peer_yaml.read(stored.yaml, path.stem), head, stored.stride)
    names = getattr(stored, "names", None)
    names = [names[key] for key in sorted(names)] if isinstance(names, dict) else names
    if not isinstance(names, list | tuple) or len(names) != head.nc:
        names = range(checked("its class count", head.nc, int, 1, MAX_CLASSES))
    names = list(map(str, names))

    # The yaml gives the wiring. Activations and eps differ between releases, so the stored modules decide those.
    draft = Detector(spec, names)
    pairs = [
        list(_pairs(ours, their)) for ours, their in zip([*draft.layers, draft.head], [*layers, head], strict=True)
    ]
    model = Detector(_with_stored_style(spec, pairs), names, _image_size(checkpoint, draft.stride))
    with torch.no_grad():
        for name, ours, their in (pair for layer in pairs for pair in layer):
            tensors = their._parameters | their._buffers
            for key, tensor in [*ours.named_parameters(recurse=False), *ours.named_buffers(recurse=False)]:
                if key in ("anchors", "num_batches_tracked"):
                    continue
                if tensors[key].shape != tensor.shape:
                    raise ValueError(
                        f"{name}.{key} is {list(tensors[key].shape)}, where its yaml makes it {list(tensor.shape)}"
                    )
                tensor.copy_(tensors[key])
    model.load_state_dict(draft.state_dict())
    return model


def _with_stored_head(spec: ModelSpec, head: Any, strides: torch.Tensor) -> ModelSpec:
    if "cv3" not in head._modules:
        pixels = head._buffers["anchors"].float() * strides.float().view(-1, 1, 1)
        return spec.with_head(kind="anchor", anchors=tuple(map(tuple, pixels.flatten(1).tolist())), anchor_count=0)
    if "one2one_cv2" in head._modules or head.reg_max != BINS:
        raise InputError(
            "its end-to-end head (YOLOv10, YOLO26) is not supported", "Use a yolov5, yolov8 or yolo11 model."
        )
    first, _, last = head._modules["cv3"]._modules["0"]._modules.values()
    return spec.with_head(
        kind="anchor_free", separable="conv" not in first._modules, class_width=last._parameters["weight"].shape[1]
    )


def _pairs(ours: nn.Module, theirs: Any, path: str = "") -> Iterator[tuple[str, nn.Module, Any]]:
    """Each of our modules, with its path and its stored counterpart."""
    yield path, ours, theirs
    names = next((names for kind, names in _CHILDREN.items() if isinstance(ours, kind)), {})
    for name, child in ours.named_children():
        yield from _pairs(child, theirs._modules[names.get(name, name)], f"{path}.{name}".lstrip("."))


def _with_stored_style(spec: ModelSpec, pairs: list[list[tuple[str, nn.Module, Any]]]) -> ModelSpec:
    def name_of(activation: Any) -> str:
        return f"{type(activation).__name__.lower()} {getattr(activation, 'negative_slope', '')}".strip()

    found = [
        {path: (ours, name_of(their)) for path, ours, their in layer if path.endswith("activation")} for layer in pairs
    ]
    usual = next(name for layer in found for _, name in layer.values())
    layers = [
        dataclasses.replace(
            layer,
            activations={
                path: name
                for path, (ours, name) in own.items()
                if name != ("identity" if isinstance(ours, nn.Identity) else usual)
            },
        )
        for layer, own in zip(spec.layers, found, strict=False)
    ]
    eps = next(their.eps for layer in pairs for _, ours, their in layer if isinstance(ours, nn.BatchNorm2d))
    return dataclasses.replace(spec, layers=tuple(layers), activation=usual, norm_eps=float(eps))


def _image_size(checkpoint: dict[str, Any], stride: int) -> int:
    """The size that it was trained at, where the file says. Their P6 models are made for 1280."""
    options = checkpoint.get("train_args") or checkpoint.get("opt") or {}
    size = (vars(options) if isinstance(options, _StandIn) else options).get("imgsz")
    return size if isinstance(size, int) and 16 <= size <= MAX_IMAGE_SIZE else 1280 if stride > 32 else 640
