"""The layers that detectors are made of. Each takes its input's channel count, then the arguments of its spec."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "silu": nn.SiLU,
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "leakyrelu": nn.LeakyReLU,
    "mish": nn.Mish,
    "hardswish": nn.Hardswish,
    "gelu": nn.GELU,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "identity": nn.Identity,
}


def activation(name: str) -> nn.Module:
    """A key of ACTIVATIONS, which may be followed by its parameter: 'leakyrelu 0.1'."""
    key, *parameters = name.split()
    return ACTIVATIONS[key](*map(float, parameters))


def chain(modules: Iterable[nn.Module]) -> nn.Sequential:
    return nn.Sequential(*modules)


class Block(nn.Module):
    __call__: Callable[..., Tensor]


class Conv(Block):
    """Convolution, BatchNorm and activation. The detector swaps SiLU for the activation of its spec."""

    def __init__(
        self,
        inputs: int,
        channels: int,
        kernel: int = 1,
        stride: int = 1,
        padding: int | None = None,
        groups: int = 1,
        dilation: int = 1,
        linear: bool = False,
        norm: bool = True,
    ) -> None:
        super().__init__()
        padding = dilation * (kernel - 1) // 2 if padding is None else padding
        self.conv = nn.Conv2d(inputs, channels, kernel, stride, padding, dilation, groups, bias=not norm)
        self.norm: nn.Module = nn.BatchNorm2d(channels) if norm else nn.Identity()
        self.activation: nn.Module = nn.Identity() if linear else nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.activation(self.norm(self.conv(x)))
        return result

    def fuse(self) -> None:
        """Fold BatchNorm into the convolution, for inference."""
        if isinstance(self.norm, nn.BatchNorm2d):
            self.conv, self.norm = nn.utils.fuse_conv_bn_eval(self.conv, self.norm), nn.Identity()


class DepthwiseConv(Conv):
    def __init__(self, inputs: int, channels: int, kernel: int = 1, stride: int = 1, linear: bool = False) -> None:
        super().__init__(inputs, channels, kernel, stride, groups=math.gcd(inputs, channels), linear=linear)


class Focus(Block):
    """Moves each 2 x 2 patch of pixels into channels."""

    def __init__(self, inputs: int, channels: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.merge = Conv(4 * inputs, channels, kernel, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], 1))


class Bottleneck(Block):
    def __init__(
        self,
        inputs: int,
        channels: int,
        residual: bool = True,
        groups: int = 1,
        expansion: float = 0.5,
        first_kernel: int = 1,
    ) -> None:
        super().__init__()
        hidden = int(channels * expansion)
        self.enter = Conv(inputs, hidden, first_kernel)
        self.leave = Conv(hidden, channels, 3, groups=groups)
        self.residual = residual and inputs == channels

    def forward(self, x: Tensor) -> Tensor:
        y = self.leave(self.enter(x))
        return x + y if self.residual else y


class C3(Block):
    """Half of the channels pass through a chain of units, and half go around it."""

    def __init__(
        self,
        inputs: int,
        channels: int,
        repeats: int = 1,
        residual: bool = True,
        groups: int = 1,
        expansion: float = 0.5,
        first_kernel: int = 1,
    ) -> None:
        super().__init__()
        hidden = int(channels * expansion)
        self.enter = Conv(inputs, hidden)
        self.units = chain(Bottleneck(hidden, hidden, residual, groups, 1, first_kernel) for _ in range(repeats))
        self.bypass = Conv(inputs, hidden)
        self.merge = Conv(2 * hidden, channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([self.units(self.enter(x)), self.bypass(x)], 1))


class BottleneckCSP(Block):
    """C3's forerunner, which normalises after the join."""

    def __init__(
        self,
        inputs: int,
        channels: int,
        repeats: int = 1,
        residual: bool = True,
        groups: int = 1,
        expansion: float = 0.5,
    ) -> None:
        super().__init__()
        hidden = int(channels * expansion)
        self.enter = Conv(inputs, hidden)
        self.units = chain(Bottleneck(hidden, hidden, residual, groups, 1) for _ in range(repeats))
        self.leave = nn.Conv2d(hidden, hidden, 1, bias=False)
        self.bypass = nn.Conv2d(inputs, hidden, 1, bias=False)
        self.norm = nn.BatchNorm2d(2 * hidden)
        self.activation = nn.SiLU()
        self.merge = Conv(2 * hidden, channels)

    def forward(self, x: Tensor) -> Tensor:
        joined = torch.cat([self.leave(self.units(self.enter(x))), self.bypass(x)], 1)
        return self.merge(self.activation(self.norm(joined)))


class C2f(Block):
    """A chain of units on half of the channels, with every step of the chain kept for the join."""

    def __init__(
        self,
        inputs: int,
        channels: int,
        repeats: int = 1,
        residual: bool = False,
        groups: int = 1,
        expansion: float = 0.5,
    ) -> None:
        super().__init__()
        hidden = int(channels * expansion)
        self.enter = Conv(inputs, 2 * hidden)
        self.units = nn.ModuleList(Bottleneck(hidden, hidden, residual, groups, 1, 3) for _ in range(repeats))
        self.merge = Conv((2 + repeats) * hidden, channels)

    def forward(self, x: Tensor) -> Tensor:
        bypass, entering = self.enter(x).chunk(2, 1)
        parts = [bypass, entering.clone()]  # with channels last a half is strided, and several times slower to use
        for unit in self.units:
            parts.append(unit(parts[-1]))
        return self.merge(torch.cat(parts, 1))


class C3k2(C2f):
    """C2f with narrow bottlenecks or, if `nested`, a small C3 as each unit."""

    def __init__(
        self, inputs: int, channels: int, repeats: int = 1, nested: bool = False, expansion: float = 0.5
    ) -> None:
        super().__init__(inputs, channels, repeats, expansion=expansion)
        hidden = int(channels * expansion)
        self.units = nn.ModuleList(
            C3(hidden, hidden, 2, first_kernel=3) if nested else Bottleneck(hidden, hidden, first_kernel=3)
            for _ in range(repeats)
        )


class Attention(Block):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.heads = max(channels // 64, 1)
        self.value_width = channels // self.heads
        self.key_width = self.value_width // 2
        self.project = Conv(channels, channels + 2 * self.heads * self.key_width, linear=True)
        self.position = DepthwiseConv(channels, channels, 3, linear=True)
        self.merge = Conv(channels, channels, linear=True)

    def forward(self, x: Tensor) -> Tensor:
        batch, _, height, width = x.shape
        widths = [self.key_width, self.key_width, self.value_width]
        query, key, value = self.project(x).reshape(batch, self.heads, sum(widths), height * width).split(widths, 2)
        # Written out, because ONNX opsets below 14 have no scaled_dot_product_attention.
        weights = (query.transpose(2, 3) @ key * self.key_width**-0.5).softmax(3)
        attended = (value @ weights.transpose(2, 3)).reshape(x.shape)
        return self.merge(attended + self.position(value.reshape(x.shape)))


class AttentionUnit(Block):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.attention = Attention(channels)
        self.mlp = nn.Sequential(Conv(channels, 2 * channels), Conv(2 * channels, channels, linear=True))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        result: Tensor = x + self.mlp(x)
        return result


class C2PSA(Block):
    """Self-attention on half of the channels."""

    def __init__(self, inputs: int, channels: int, repeats: int = 1, expansion: float = 0.5) -> None:
        super().__init__()
        hidden = int(inputs * expansion)
        self.enter = Conv(inputs, 2 * hidden)
        self.units = chain(AttentionUnit(hidden) for _ in range(repeats))
        self.merge = Conv(2 * hidden, channels)

    def forward(self, x: Tensor) -> Tensor:
        plain, attended = self.enter(x).chunk(2, 1)
        return self.merge(torch.cat([plain, self.units(attended)], 1))


class SPP(Block):
    """Joins a map with its maxima over several window sizes."""

    def __init__(self, inputs: int, channels: int, pools: tuple[int, ...] = (5, 9, 13)) -> None:
        super().__init__()
        self.pools = pools
        self.enter = Conv(inputs, inputs // 2)
        self.merge = Conv(inputs // 2 * (len(pools) + 1), channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.enter(x)
        return self.merge(torch.cat([x, *(functional.max_pool2d(x, size, 1, size // 2) for size in self.pools)], 1))


class SPPF(SPP):
    """The same maxima for less work, from one window applied three times."""

    def __init__(self, inputs: int, channels: int, pool: int = 5) -> None:
        super().__init__(inputs, channels, (pool,) * 3)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.enter(x)]
        for size in self.pools:
            parts.append(functional.max_pool2d(parts[-1], size, 1, size // 2))
        return self.merge(torch.cat(parts, 1))


class GhostConv(Block):
    """Makes half of its channels from the other half, cheaply."""

    def __init__(self, inputs: int, channels: int, kernel: int = 1, stride: int = 1, linear: bool = False) -> None:
        super().__init__()
        self.enter = Conv(inputs, channels // 2, kernel, stride, linear=linear)
        self.ghost = DepthwiseConv(channels // 2, channels // 2, 5, linear=linear)

    def forward(self, x: Tensor) -> Tensor:
        x = self.enter(x)
        return torch.cat([x, self.ghost(x)], 1)


class GhostBottleneck(Block):
    def __init__(self, inputs: int, channels: int, kernel: int = 3, stride: int = 1) -> None:
        super().__init__()
        hidden = channels // 2
        shrink = DepthwiseConv(hidden, hidden, kernel, stride, linear=True) if stride > 1 else nn.Identity()
        self.units = nn.Sequential(GhostConv(inputs, hidden), shrink, GhostConv(hidden, channels, linear=True))
        self.bypass = chain(
            [DepthwiseConv(inputs, inputs, kernel, stride, linear=True), Conv(inputs, channels, linear=True)]
            if stride > 1
            else []
        )

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.units(x) + self.bypass(x)
        return result


class C3Ghost(C3):
    def __init__(self, inputs: int, channels: int, repeats: int = 1, expansion: float = 0.5) -> None:
        super().__init__(inputs, channels, 0, expansion=expansion)
        hidden = int(channels * expansion)
        self.units = chain(GhostBottleneck(hidden, hidden) for _ in range(repeats))


class Concat(Block):
    """Joins its sources along channels. With `groups`, it takes slice `group` of each."""

    def __init__(self, _inputs: int, groups: int = 1, group: int = 0) -> None:
        super().__init__()
        self.groups, self.group = groups, group

    def forward(self, *sources: Tensor) -> Tensor:
        parts = [source.chunk(self.groups, 1)[self.group] for source in sources] if self.groups > 1 else sources
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


class Shortcut(Block):
    """Adds the channels that its sources have in common, and keeps the first one's width."""

    def __init__(self, _inputs: int) -> None:
        super().__init__()
        self.activation = nn.Identity()

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        for other in others:
            shared = min(x.shape[1], other.shape[1])
            x = x + other[:, :shared] if shared == x.shape[1] else torch.cat([x[:, :shared] + other, x[:, shared:]], 1)
        result: Tensor = self.activation(x)
        return result


def max_pool(_inputs: int, kernel: int, stride: int | None = None, padding: int = 0, extra: int = 0) -> nn.Module:
    """`extra` is further padding on the right and bottom, as Darknet's even windows have."""
    pool = nn.MaxPool2d(kernel, stride, padding)
    return nn.Sequential(nn.ConstantPad2d((0, extra, 0, extra), -math.inf), pool) if extra else pool


def upsample(_inputs: int, factor: int = 2, mode: str = "nearest") -> nn.Module:
    return nn.Upsample(scale_factor=factor, mode=mode)


def pad(_inputs: int, sides: tuple[int, ...]) -> nn.Module:
    """Zeros on the left, right, top and bottom, or as many on all four."""
    left, right, top, bottom = sides * 4 if len(sides) == 1 else sides
    return nn.ZeroPad2d((left, right, top, bottom))


def dropout(_inputs: int, probability: float = 0.5) -> nn.Module:
    return nn.Dropout(probability)


def identity(_inputs: int) -> nn.Module:
    return nn.Identity()


BLOCKS: dict[str, Callable[..., nn.Module]] = {
    "conv": Conv,
    "depthwise_conv": DepthwiseConv,
    "focus": Focus,
    "bottleneck": Bottleneck,
    "bottleneck_csp": BottleneckCSP,
    "c3": C3,
    "c2f": C2f,
    "c3k2": C3k2,
    "c2psa": C2PSA,
    "spp": SPP,
    "sppf": SPPF,
    "ghost_conv": GhostConv,
    "ghost_bottleneck": GhostBottleneck,
    "c3_ghost": C3Ghost,
    "concat": Concat,
    "shortcut": Shortcut,
    "max_pool": max_pool,
    "upsample": upsample,
    "pad": pad,
    "dropout": dropout,
    "identity": identity,
}
