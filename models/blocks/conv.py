"""Convolutions with their BatchNorm and activation."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.models.blocks.base import Block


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


class GhostConv(Block):
    """Makes half of its channels from the other half, cheaply."""

    def __init__(self, inputs: int, channels: int, kernel: int = 1, stride: int = 1, linear: bool = False) -> None:
        super().__init__()
        self.enter = Conv(inputs, channels // 2, kernel, stride, linear=linear)
        self.ghost = DepthwiseConv(channels // 2, channels // 2, 5, linear=linear)

    def forward(self, x: Tensor) -> Tensor:
        x = self.enter(x)
        return torch.cat([x, self.ghost(x)], 1)


class SCDown(Block):
    """Changes the channels and then shrinks the map, in two cheap steps."""

    def __init__(self, inputs: int, channels: int, kernel: int = 3, stride: int = 2) -> None:
        super().__init__()
        self.enter = Conv(inputs, channels)
        self.leave = DepthwiseConv(channels, channels, kernel, stride, linear=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.leave(self.enter(x))


class LargeKernelConv(Block):
    """A depthwise 7 x 7 with a 3 x 3 beside it, which fusing adds to its middle."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.large = DepthwiseConv(channels, channels, 7, linear=True)
        self.small: Conv | None = DepthwiseConv(channels, channels, 3, linear=True)
        self.activation = nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.activation(self.large(x) if self.small is None else self.large(x) + self.small(x))
        return result

    def fuse(self) -> None:
        if self.small is None:
            return
        self.large.fuse()
        self.small.fuse()
        large, small = self.large.conv, self.small.conv
        assert large.bias is not None and small.bias is not None
        large.weight.detach().add_(self.widen(small.weight))
        large.bias.detach().add_(small.bias)
        self.small = None

    @staticmethod
    def widen(small_kernel: Tensor) -> Tensor:
        return functional.pad(small_kernel, (2, 2, 2, 2))
