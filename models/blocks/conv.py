"""Convolutions with their BatchNorm and activation."""

import math

import torch
from torch import Tensor, nn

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
