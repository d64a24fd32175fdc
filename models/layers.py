"""A spec's layers as modules. A probe shows each layer's channels and stride, so that no block has to declare them."""

import torch
from torch import Tensor, nn

from boxwright.models.blocks.base import chain
from boxwright.models.blocks.table import BLOCKS
from boxwright.models.spec import Layer, ModelSpec
from boxwright.utils.errors import InputError, blame

MAX_PARAMETERS = 500_000_000
PROBE_SIDE = 1024


def build_layers(spec: ModelSpec) -> tuple[nn.ModuleList, dict[int, Tensor]]:
    """The modules, and each one's (0, channels, rows, columns) output for a batch of no images, which costs nothing."""
    modules = nn.ModuleList()
    maps = {-1: torch.empty(0, 3, PROBE_SIDE, PROBE_SIDE)}
    budget = MAX_PARAMETERS
    for number, layer in enumerate(spec.layers):
        inputs = [maps[source] for source in layer.sources]
        with blame(spec.name, layer.line):
            try:
                module, maps[number] = _build(layer, inputs, budget)
            except (RuntimeError, ValueError, TypeError, IndexError, ZeroDivisionError) as error:
                raise _misfit(layer, number, inputs, error) from None
        budget -= parameter_count(module)
        modules.append(module)
    return modules, maps


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _build(layer: Layer, inputs: list[Tensor], budget: int) -> tuple[nn.Module, Tensor]:
    """A layer's module and its output. Its size is checked before any memory is taken for it."""
    with torch.device("meta"):
        _check_budget(_construct(layer, inputs[0].shape[1]), budget)
    module = _construct(layer, inputs[0].shape[1]).eval()
    with torch.no_grad():
        output = module(*inputs)
    if not 1 <= output.shape[2] <= 4 * PROBE_SIDE:
        raise ValueError("its output is far larger than the image")
    return module, output


def _construct(layer: Layer, input_channels: int) -> nn.Module:
    copies = []
    for _ in range(layer.copies):
        copies.append(BLOCKS[layer.block](input_channels, **layer.arguments))
        input_channels = layer.arguments.get("channels", input_channels)
    return chain(copies) if layer.copies > 1 else copies[0]


def _check_budget(module: nn.Module, budget: int) -> None:
    if parameter_count(module) > budget:
        cause = f"the model passes the limit of {MAX_PARAMETERS:,} parameters"
        raise InputError(cause, "Check its width and channels.")


def _misfit(layer: Layer, number: int, inputs: list[Tensor], error: Exception) -> InputError:
    shapes = " and ".join(f"{x.shape[1]} channels at stride {PROBE_SIDE / x.shape[2]:g}" for x in inputs)
    cause = f"layer {number} ({layer.block}) does not fit its input of {shapes}: {str(error).rstrip('.')}"
    return InputError(cause, "Check its sources and arguments.")
