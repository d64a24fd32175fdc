"""A ModelSpec as an nn.Module."""

import copy
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from boxwright.models import blocks
from boxwright.models.heads.anchor import AnchorHead
from boxwright.models.heads.anchor_free import AnchorFreeHead
from boxwright.models.heads.base import Head, Predictions
from boxwright.models.spec import Layer, ModelSpec
from boxwright.utils.errors import InputError, blame
from boxwright.utils.options.hyp import Hyp
from boxwright.utils.training.loss import Loss

MAX_PARAMETERS = 500_000_000
NORM_MOMENTUM = 0.03
_PROBE_SIDE = 1024


class Detector(nn.Module):
    """From (batch, 3, height, width) RGB between 0 and 1 to a raw map for each level."""

    __call__: Callable[..., list[Tensor]]
    fixed_size = None  # it takes any multiple of its stride

    def __init__(self, spec: ModelSpec, names: Sequence[str], image_size: int = 640) -> None:
        super().__init__()
        self.names, self.image_size = tuple(names), image_size
        self.data = ""  # the dataset that it was trained on, where that is known
        self.layers = nn.ModuleList()
        # A batch of no images shows each layer's channels and stride, and costs nothing.
        maps = {-1: torch.empty(0, 3, _PROBE_SIDE, _PROBE_SIDE)}
        budget = MAX_PARAMETERS
        for number, layer in enumerate(spec.layers):
            with blame(spec.name, layer.line):
                module, maps[number] = _build(layer, number, [maps[source] for source in layer.sources], budget)
            budget -= _parameter_count(module)
            self.layers.append(module)

        features = [maps[source] for source in spec.head.sources]
        strides = [_PROBE_SIDE // level.shape[2] for level in features]
        if any(stride * level.shape[2] != _PROBE_SIDE for stride, level in zip(strides, features, strict=True)):
            raise InputError(
                "the head's maps are no whole fractions of the image",
                "Check the layers' strides and padding.",
                spec.name,
            )
        self.stride = max(_PROBE_SIDE // level.shape[2] for level in maps.values())
        head = AnchorHead if spec.head.kind == "anchor" else AnchorFreeHead
        self.head: Head = head(spec.head, [level.shape[1] for level in features], strides, len(names))
        self.spec = spec.with_head(class_width=self.head.class_width) if isinstance(self.head, AnchorFreeHead) else spec
        self._kept = {
            source for number, layer in enumerate(spec.layers) for source in layer.sources if source != number - 1
        } | set(spec.head.sources)
        self._apply_style()
        self.train()

    def forward(self, images: Tensor) -> list[Tensor]:
        x, kept = images, {-1: images}
        for number, (layer, module) in enumerate(zip(self.spec.layers, self.layers, strict=True)):
            x = module(*(x if source == number - 1 else kept[source] for source in layer.sources))
            if number in self._kept:
                kept[number] = x
        outputs: list[Tensor] = self.head([kept[source] for source in self.spec.head.sources])
        return outputs

    def predict(self, images: Tensor) -> Predictions:
        return self.head.decode(self(images))

    def build_loss(self, hyp: Hyp) -> Loss:
        return self.head.build_loss(hyp, self.image_size)

    @property
    def parameter_count(self) -> int:
        return _parameter_count(self)

    def architecture_digest(self) -> "hashlib._Hash":
        return hashlib.sha256(repr((self.spec.layers, self.spec.head.kind, self.spec.head.sources)).encode())

    def describe(self) -> dict[str, Any]:
        """What a weights file holds besides the weights."""
        return {
            "architecture": self.spec.to_dict(),
            "names": list(self.names),
            "image_size": self.image_size,
            "stride": self.stride,
            "data": self.data,
        }

    def fused(self) -> "Detector":
        """A copy for inference, with BatchNorm folded into the convolutions."""
        model = copy.deepcopy(self).eval().requires_grad_(False)
        for module in list(model.modules()):
            if isinstance(module, blocks.Conv):
                module.fuse()
        return model

    @torch.no_grad()
    def load_unfused(self, source: "Detector") -> None:
        """Give this fused model the weights of `source.fused()`, in place. They must have one architecture."""
        values = _tensors_by_name(source) | _folded_weights(source)
        own = _tensors_by_name(self)
        torch._foreach_copy_(list(own.values()), [values[name] for name in own])

    def freeze(self, numbers: Sequence[int]) -> None:
        """One number freezes that many first layers, and several freeze those layers. The head is the last."""
        parts = [*self.layers, self.head]
        for number in range(numbers[0]) if len(numbers) == 1 else numbers:
            if number >= len(parts):
                raise InputError(f"--freeze reaches layer {number}", f"This model has layers 0 to {len(parts) - 1}.")
            parts[number].requires_grad_(False)
        if not any(parameter.requires_grad for parameter in self.parameters()):
            raise InputError("--freeze leaves nothing to train", f"Leave at least the head, layer {len(parts) - 1}.")

    def outer_kernels(self) -> list[Tensor]:
        """The kernels that touch the image or give the outputs, which Muon leaves to AdamW."""
        stem = next(module for module in self.modules() if isinstance(module, nn.Conv2d))
        outputs = [
            module for module in self.head.modules() if isinstance(module, nn.Conv2d) and module.bias is not None
        ]
        return [module.weight for module in (stem, *outputs)]

    def _apply_style(self) -> None:
        for name, module in list(self.named_modules()):
            if isinstance(module, nn.BatchNorm2d):
                module.eps, module.momentum = self.spec.norm_eps, NORM_MOMENTUM
            elif isinstance(module, nn.SiLU):
                self.set_submodule(name, blocks.activation(self.spec.activation))
        for layer, module in zip(self.spec.layers, self.layers, strict=True):
            for name, activation in layer.activations.items():
                module.set_submodule(name, blocks.activation(activation))
        # A layer that leads to no output would get no gradient, which DDP does not allow.
        needed = set(self.spec.head.sources)
        for number in reversed(range(len(self.layers))):
            self.layers[number].requires_grad_(number in needed)
            needed.update(self.spec.layers[number].sources if number in needed else ())


def _build(layer: Layer, number: int, inputs: list[Tensor], budget: int) -> tuple[nn.Module, Tensor]:
    """A layer's module and its output. Its size is checked before any memory is taken for it."""

    def construct() -> nn.Module:
        widths = itertools.chain([inputs[0].shape[1]], itertools.repeat(layer.arguments.get("channels", 0)))
        copies = [
            blocks.BLOCKS[layer.block](width, **layer.arguments) for width in itertools.islice(widths, layer.copies)
        ]
        return blocks.chain(copies) if layer.copies > 1 else copies[0]

    try:
        with torch.device("meta"):
            if _parameter_count(construct()) > budget:
                raise InputError(
                    f"the model passes the limit of {MAX_PARAMETERS:,} parameters", "Check its width and channels."
                )
        module = construct().eval()
        with torch.no_grad():
            output = module(*inputs)
        if not 1 <= output.shape[2] <= 4 * _PROBE_SIDE:
            raise ValueError("its output is far larger than the image")
    except (RuntimeError, ValueError, TypeError, IndexError, ZeroDivisionError) as error:
        shapes = " and ".join(f"{x.shape[1]} channels at stride {_PROBE_SIDE / x.shape[2]:g}" for x in inputs)
        raise InputError(
            f"layer {number} ({layer.block}) does not fit its input of {shapes}: {str(error).rstrip('.')}",
            "Check its sources and arguments.",
        ) from None
    return module, output


def _tensors_by_name(model: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


def _folded_weights(model: Detector) -> dict[str, Tensor]:
    """The kernels and biases that `Conv.fuse` would give, by name. Each operation serves all layers at once."""
    layers: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, blocks.Conv) and isinstance(module.norm, nn.BatchNorm2d)
    }
    if not layers:
        return {}
    norms = [layer.norm for layer in layers.values()]
    mean, variance, gain, shift = (
        torch.cat([getattr(norm, part) for norm in norms]) for part in ("running_mean", "running_var", "weight", "bias")
    )
    inverse_deviation = torch.rsqrt(variance + model.spec.norm_eps)
    widths = [norm.num_features for norm in norms]
    factors = (gain * inverse_deviation).view(-1, 1, 1, 1).split(widths)
    kernels = torch._foreach_mul([layer.conv.weight for layer in layers.values()], factors)
    biases = (shift - mean * inverse_deviation * gain).split(widths)
    weights = {}
    for name, kernel, bias in zip(layers, kernels, biases, strict=True):
        weights[f"{name}.conv.weight"], weights[f"{name}.conv.bias"] = kernel, bias
    return weights


def _parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
