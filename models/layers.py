"""A spec's layers as modules. A probe shows each layer's channels and stride, so that no block has to declare them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from boxwright.models.blocks.backbone import BACKBONE, FEATURES, Backbone, Features
from boxwright.models.blocks.base import chain
from boxwright.models.blocks.table import BLOCKS
from boxwright.models.spec import Layer, ModelSpec
from boxwright.utils.errors import InputError, blame, is_from_plugin
from boxwright.utils.plugin import Plugin

MAX_PARAMETERS = 500_000_000
PROBE_SIDE = 1024
_PLUGIN_PROBE_SHRINK = 4


def build_layers(spec: ModelSpec, plugin: Plugin) -> tuple[nn.ModuleList, dict[int, Tensor]]:
    """The modules, and each one's (0, channels, rows, columns) output for a batch of no images, which costs nothing."""
    modules = nn.ModuleList()
    maps = {-1: torch.empty(0, 3, PROBE_SIDE, PROBE_SIDE)}
    budget = MAX_PARAMETERS
    for number, layer in enumerate(spec.layers):
        inputs = [maps[source] for source in layer.sources]
        with blame(spec.name, layer.line):
            try:
                if layer.plugin_block:
                    module, maps[number] = _build_plugin_block(layer, inputs, budget, plugin)
                elif layer.block == BACKBONE:  # its maps are read through FEATURES layers, so the image stands in
                    module, maps[number] = Backbone(**layer.arguments), maps[-1]
                elif layer.block == FEATURES:
                    module, maps[number] = _build_features(layer, modules[layer.sources[0]])
                else:
                    module, maps[number] = _build(layer, inputs, budget)
                if not 1 <= maps[number].shape[2] <= 4 * PROBE_SIDE:
                    raise ValueError("its output is far larger than the image")
            except (RuntimeError, ValueError, TypeError, IndexError, ZeroDivisionError) as error:
                if is_from_plugin(error):
                    raise
                raise _misfit(layer, number, inputs, error) from None
        budget -= parameter_count(module)
        modules.append(module)
    return modules, maps


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _build(layer: Layer, inputs: list[Tensor], budget: int) -> tuple[nn.Module, Tensor]:
    """A layer's module and its output. Its size is checked before any memory is taken for it."""

    def make(channels_in: int) -> nn.Module:
        return BLOCKS[layer.block](channels_in, **layer.arguments)

    with torch.device("meta"):
        _check_budget(_repeat(make, layer, inputs[0].shape[1]), budget)
    module = _repeat(make, layer, inputs[0].shape[1]).eval()
    with torch.no_grad():
        return module, module(*inputs)


def _build_plugin_block(layer: Layer, inputs: list[Tensor], budget: int, plugin: Plugin) -> tuple[nn.Module, Tensor]:
    """Ordinary code, such as `x.view(len(x), -1)`, fails on a batch of no images. So it gets one small image."""

    def make(channels_in: int) -> nn.Module:
        channels_out = layer.arguments.get("channels", channels_in)
        return plugin.blocks[layer.plugin_block](channels_in, channels_out, *layer.arguments["arguments"])

    module = _repeat(make, layer, inputs[0].shape[1])
    if not isinstance(module, nn.Module):
        raise InputError(f"the block '{layer.plugin_block}' is no nn.Module", f"Correct BLOCKS in {plugin.name}.")
    _check_budget(module, budget)
    small = [torch.zeros(1, x.shape[1], *(side // _PLUGIN_PROBE_SHRINK for side in x.shape[2:])) for x in inputs]
    with torch.no_grad():
        output = module.eval()(*small)
    if not isinstance(output, Tensor) or output.ndim != 4:
        raise ValueError("its output is no tensor of batch, channels, rows and columns")
    return module, torch.empty(0, output.shape[1], *(side * _PLUGIN_PROBE_SHRINK for side in output.shape[2:]))


def _build_features(layer: Layer, backbone: nn.Module) -> tuple[nn.Module, Tensor]:
    if not isinstance(backbone, Backbone):
        raise TypeError("its source is no backbone")
    side = PROBE_SIDE // layer.arguments["stride"]
    return Features(backbone, **layer.arguments), torch.empty(0, layer.arguments["channels"], side, side)


def _repeat(make: Callable[[int], nn.Module], layer: Layer, channels_in: int) -> nn.Module:
    """The layer's copies in a chain. `make` builds one from its input's channel count."""
    copies = []
    for _ in range(layer.copies):
        copies.append(make(channels_in))
        channels_in = layer.arguments.get("channels", channels_in)
    return chain(copies) if layer.copies > 1 else copies[0]


def _check_budget(module: nn.Module, budget: int) -> None:
    if parameter_count(module) > budget:
        cause = f"the model passes the limit of {MAX_PARAMETERS:,} parameters"
        raise InputError(cause, "Check its width and channels.")


def _misfit(layer: Layer, number: int, inputs: list[Tensor], error: Exception) -> InputError:
    shapes = " and ".join(f"{x.shape[1]} channels at stride {PROBE_SIDE / x.shape[2]:g}" for x in inputs)
    block, detail = layer.plugin_block or layer.block, str(error).rstrip(".")
    cause = f"layer {number} ({block}) does not fit its input of {shapes}: {detail}"
    return InputError(cause, "Check its sources and arguments.")
