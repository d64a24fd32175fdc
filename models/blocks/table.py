"""Every block by its name in a model yaml. The yaml's arguments are the constructor's, checked by their annotations."""

from collections.abc import Callable

from torch import nn

from boxwright.models.blocks import area_attention, attention, conv, csp, pooling, routing

BLOCKS: dict[str, Callable[..., nn.Module]] = {
    "conv": conv.Conv,
    "depthwise_conv": conv.DepthwiseConv,
    "focus": conv.Focus,
    "bottleneck": csp.Bottleneck,
    "bottleneck_csp": csp.BottleneckCSP,
    "c3": csp.C3,
    "c2f": csp.C2f,
    "c3k2": csp.C3k2,
    "c2psa": attention.C2PSA,
    "psa": attention.PSA,
    "a2c2f": area_attention.A2C2f,
    "c2f_cib": csp.C2fCIB,
    "sc_down": conv.SCDown,
    "spp": pooling.SPP,
    "sppf": pooling.SPPF,
    "ghost_conv": conv.GhostConv,
    "ghost_bottleneck": csp.GhostBottleneck,
    "c3_ghost": csp.C3Ghost,
    "concat": routing.Concat,
    "shortcut": routing.Shortcut,
    "max_pool": pooling.max_pool,
    "upsample": routing.upsample,
    "pad": routing.pad,
    "dropout": routing.dropout,
    "identity": routing.identity,
}
