"""YOLO12's blocks (Tian et al., 2025), in which a cell attends only to its own band of the map."""

import torch
from torch import Tensor, nn

from boxwright.models.blocks.base import Block, chain
from boxwright.models.blocks.conv import Conv, DepthwiseConv
from boxwright.models.blocks.csp import C3

HEAD_WIDTH = 32


class AreaAttention(Block):
    """The cells, row by row, are cut into `areas` equal runs, and attend within their run."""

    def __init__(self, channels: int, areas: int) -> None:
        super().__init__()
        if channels % HEAD_WIDTH:
            raise ValueError(f"attention needs a multiple of {HEAD_WIDTH} channels, and gets {channels}")
        self.heads, self.areas = channels // HEAD_WIDTH, max(areas, 1)
        self.project = Conv(channels, 3 * channels, linear=True)
        self.position = DepthwiseConv(channels, channels, 7, linear=True)
        self.merge = Conv(channels, channels, linear=True)

    def forward(self, x: Tensor) -> Tensor:
        batch, _, rows, columns = x.shape
        # A map that does not divide is one area. YOLO12's own always divide. An `if` would be frozen by an export.
        divides = rows * columns % self.areas == 0
        areas = 1 + divides * (self.areas - 1)
        run = rows * columns // areas
        projected = self.project(x).reshape(batch, self.heads, 3 * HEAD_WIDTH, areas, run)
        query, key, value = projected.transpose(2, 3).split(HEAD_WIDTH, 3)  # (batch, heads, areas, width, run)
        weights = ((query * HEAD_WIDTH**-0.5).transpose(3, 4) @ key).softmax(4)
        attended = (value @ weights.transpose(3, 4)).transpose(2, 3).reshape(x.shape)
        return self.merge(attended + self.position(value.transpose(2, 3).reshape(x.shape)))


class AreaUnit(Block):
    """Residual area attention, then a residual MLP."""

    def __init__(self, channels: int, areas: int, mlp_ratio: float) -> None:
        super().__init__()
        hidden = int(channels * mlp_ratio)
        self.attention = AreaAttention(channels, areas)
        self.mlp = nn.Sequential(Conv(channels, hidden), Conv(hidden, channels, linear=True))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.normal_(module.weight, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        result: Tensor = x + self.mlp(x)
        return result


class A2C2f(Block):
    """A chain of units with every step kept for the join. A unit is two AreaUnits or, without `attention`, a C3.

    With attention and `layer_scale`, the result is multiplied by a small learnt factor and added to the input.
    """

    def __init__(
        self,
        inputs: int,
        channels: int,
        repeats: int = 1,
        attention: bool = True,
        areas: int = 1,
        layer_scale: bool = False,
        mlp_ratio: float = 2,
        expansion: float = 0.5,
    ) -> None:
        super().__init__()
        hidden = int(channels * expansion)

        def unit() -> nn.Module:
            if attention:
                return chain(AreaUnit(hidden, areas, mlp_ratio) for _ in range(2))
            return C3(hidden, hidden, 2, first_kernel=3)

        self.enter = Conv(inputs, hidden)
        self.units = nn.ModuleList(unit() for _ in range(repeats))
        self.merge = Conv((1 + repeats) * hidden, channels)
        self.gamma = nn.Parameter(torch.full((channels,), 0.01)) if attention and layer_scale else None

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.enter(x)]
        for unit in self.units:
            parts.append(unit(parts[-1]))
        y = self.merge(torch.cat(parts, 1))
        return y if self.gamma is None else x + self.gamma[:, None, None] * y
