"""Putting a timm model under the neck and head of any ModelSpec.

Every layer keeps its number, and the neck its channels, so that a neck and head can be transferred from --weights.
Layer 0 becomes the timm model. Each layer of the old backbone that is read later becomes a projection of one of its
maps, and the others do nothing.
"""

import dataclasses
from collections.abc import Mapping

from torch import Tensor

from boxwright.models import backbones
from boxwright.models.blocks.backbone import BACKBONE, FEATURES
from boxwright.models.layers import PROBE_SIDE, build_layers
from boxwright.models.spec import Layer, ModelSpec
from boxwright.utils.errors import InputError
from boxwright.utils.plugin import Plugin

_LAST_STRIDE = 32  # of a classifier
_POOLING = ("spp", "sppf", "max_pool")
_JOINER = " on "


def graft(spec: ModelSpec, name: str, plugin: Plugin) -> ModelSpec:
    """The spec with the timm model of this name in place of its own backbone."""
    title = spec.name.removesuffix(_JOINER + spec.backbone)
    layers = list(spec.layers) if spec.backbone else _without_backbone(spec, plugin)
    strides = sorted({layer.arguments["stride"] for layer in layers if layer.block == FEATURES})
    layers[0] = Layer(BACKBONE, (-1,), backbones.describe(name, strides))
    return dataclasses.replace(spec, name=title + _JOINER + layers[0].arguments["name"], layers=tuple(layers))


def _without_backbone(spec: ModelSpec, plugin: Plugin) -> list[Layer]:
    _, maps = build_layers(spec, plugin)
    end = _first_of_neck(spec, maps)
    neck = spec.layers[end:]
    read = {*spec.head.sources, *(source for layer in neck for source in layer.sources)}
    if read & {-1, 0}:
        cause = "its neck or head reads the image or the first layer, so it has no backbone to replace"
        raise InputError(cause, "Drop --backbone, or use a packaged --cfg.", spec.name)

    def replacement(number: int) -> Layer:
        if number not in read:
            return Layer("identity", (-1,), {})
        return Layer(FEATURES, (0,), {"stride": round(_stride(maps[number])), "channels": maps[number].shape[1]})

    return [*map(replacement, range(end)), *neck]


def _first_of_neck(spec: ModelSpec, maps: Mapping[int, Tensor]) -> int:
    """The first layer that does what no classifier does: it upsamples, passes stride 32, or pools at that stride."""
    for number, layer in enumerate(spec.layers):
        before, after = _stride(maps[layer.sources[0]]), _stride(maps[number])
        upsamples = after <= before / 2
        if upsamples or after > _LAST_STRIDE or (layer.block in _POOLING and round(before) == _LAST_STRIDE):
            return number
    return len(spec.layers)


def _stride(probed: Tensor) -> float:
    return PROBE_SIDE / probed.shape[2]
