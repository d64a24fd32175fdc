"""Self-attention over all cells of a map."""

import torch
from torch import Tensor, nn

from boxwright.models.blocks.base import Block, chain
from boxwright.models.blocks.conv import Conv, DepthwiseConv


class Attention(Block):
    """Heads of about 64 channels. A depthwise convolution of the values stands in for a position encoding."""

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
    """Residual attention, then a residual MLP."""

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


class PSA(AttentionUnit):
    """YOLOv10's forerunner of C2PSA, with one unit."""

    def __init__(self, inputs: int, channels: int, expansion: float = 0.5) -> None:
        hidden = int(inputs * expansion)
        super().__init__(hidden)
        self.enter = Conv(inputs, 2 * hidden)
        self.merge = Conv(2 * hidden, channels)

    def forward(self, x: Tensor) -> Tensor:
        plain, attended = self.enter(x).chunk(2, 1)
        return self.merge(torch.cat([plain, super().forward(attended)], 1))
