"""Folding BatchNorm into the convolutions before it, for inference."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from boxwright.models.blocks.conv import Conv, LargeKernelConv


def fuse(model: nn.Module) -> None:
    """Fuse a model that is in eval mode, in place."""
    for module in list(model.modules()):
        if isinstance(module, Conv | LargeKernelConv):
            module.fuse()


@torch.no_grad()
def copy_fused(source: nn.Module, fused: nn.Module, norm_eps: float) -> None:
    """Give `fused` the weights that `fuse` would leave in `source`."""
    values = _tensors_by_name(source) | _folded_weights(source, norm_eps)
    for name, module in source.named_modules():
        if isinstance(module, LargeKernelConv):
            values[f"{name}.large.conv.weight"] += module.widen(values[f"{name}.small.conv.weight"])
            values[f"{name}.large.conv.bias"] += values[f"{name}.small.conv.bias"]
    own = _tensors_by_name(fused)
    torch._foreach_copy_(list(own.values()), [values[name] for name in own])


def _tensors_by_name(model: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


def _folded_weights(model: nn.Module, norm_eps: float) -> dict[str, Tensor]:
    """The kernels and biases that `Conv.fuse` would give, by name. Each operation serves all layers at once."""
    layers: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, Conv) and isinstance(module.norm, nn.BatchNorm2d)
    }
    if not layers:
        return {}
    norms = [layer.norm for layer in layers.values()]
    mean, variance, gain, shift = (
        torch.cat([getattr(norm, part) for norm in norms]) for part in ("running_mean", "running_var", "weight", "bias")
    )
    inverse_deviation = torch.rsqrt(variance + norm_eps)
    widths = [norm.num_features for norm in norms]
    factors = (gain * inverse_deviation).view(-1, 1, 1, 1).split(widths)
    kernels = torch._foreach_mul([layer.conv.weight for layer in layers.values()], factors)
    biases = (shift - mean * inverse_deviation * gain).split(widths)
    weights = {}
    for name, kernel, bias in zip(layers, kernels, biases, strict=True):
        weights[f"{name}.conv.weight"], weights[f"{name}.conv.bias"] = kernel, bias
    return weights
