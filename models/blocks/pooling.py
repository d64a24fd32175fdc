"""Max pools, and the spatial pyramids (He et al., 2015) that are made of them."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.models.blocks.base import Block
from boxwright.models.blocks.conv import Conv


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
    """The same maxima for less work, from one window applied again and again."""

    def __init__(
        self,
        inputs: int,
        channels: int,
        pool: int = 5,
        pool_count: int = 3,
        residual: bool = False,
        linear_entry: bool = False,
    ) -> None:
        super().__init__(inputs, channels, (pool,) * pool_count)
        self.residual = residual and inputs == channels
        if linear_entry:
            self.enter.activation = nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.enter(x)]
        for size in self.pools:
            parts.append(functional.max_pool2d(parts[-1], size, 1, size // 2))
        y = self.merge(torch.cat(parts, 1))
        return x + y if self.residual else y


def max_pool(_inputs: int, kernel: int, stride: int | None = None, padding: int = 0, extra: int = 0) -> nn.Module:
    """`extra` is further padding on the right and bottom, as Darknet's even windows have."""
    pool = nn.MaxPool2d(kernel, stride, padding)
    return nn.Sequential(nn.ConstantPad2d((0, extra, 0, extra), -math.inf), pool) if extra else pool
