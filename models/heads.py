"""The two heads. Each gives a raw map a level, and decodes the maps to the same boxes and scores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .blocks import Conv, DepthwiseConv
from .spec import HeadSpec

BINS = 16  # of each side's distance in the anchor-free head
_PRIOR_SIDE = 640  # the priors of both heads expect a handful of objects in an image of this size
_MAX_EXPONENT = 8


class Predictions(NamedTuple):
    boxes: Tensor  # (batch, n, 4) centres in pixels
    objectness: Tensor  # (batch, n, 1)
    class_scores: Tensor  # (batch, n, classes), given that there is an object

    @property
    def scores(self) -> Tensor:
        return self.objectness * self.class_scores


def cell_positions(level: Tensor) -> Tensor:
    """(rows, columns, 2): the column and row of each cell of a (batch, channels, rows, columns) map."""
    rows, columns = (torch.arange(side, device=level.device, dtype=torch.float32) for side in level.shape[2:])
    return torch.stack(torch.meshgrid(rows, columns, indexing="ij")[::-1], -1)


class AnchorHead(nn.Module):
    """For each cell and anchor: x, y, width, height, objectness and the classes."""

    anchors: Tensor  # (anchors of all levels, 2) in pixels

    def __init__(self, spec: HeadSpec, inputs: Sequence[int], strides: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.strides, self.class_count = strides, class_count
        self.centre_ranges = spec.centre_ranges or (2.0,) * len(strides)
        self.exponential = spec.exponential or (False,) * len(strides)
        # Until they are fitted, anchors that were only counted are squares from 2 to 8 strides wide.
        spread = [2 * 4 ** ((number + 0.5) / spec.anchor_count) for number in range(spec.anchor_count) for _ in "wh"]
        rows = spec.anchors or [[stride * side for side in spread] for stride in strides]
        self.anchor_counts = [len(row) // 2 for row in rows]
        self.register_buffer(
            "anchors", torch.tensor([float(side) for row in rows for side in row]).view(-1, 2), persistent=False
        )
        self.outputs = nn.ModuleList()
        for channels, count, stride in zip(inputs, self.anchor_counts, strides, strict=True):
            self.outputs.append(output := nn.Conv2d(channels, count * (5 + class_count), 1))
            assert output.bias is not None
            bias = output.bias.detach().view(count, -1)
            bias[:, 4] = math.log(8 / (_PRIOR_SIDE / stride) ** 2)
            bias[:, 5:] = math.log(0.6 / (class_count - 0.99999))

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [output(level) for output, level in zip(self.outputs, features, strict=True)]

    def level_anchors(self, level: int) -> Tensor:
        first = sum(self.anchor_counts[:level])
        return self.anchors[first : first + self.anchor_counts[level]].float()

    def decode_boxes(self, level: int, raw: Tensor, cells: Tensor, anchors: Tensor) -> Tensor:
        """(..., 4) centres in pixels, from the raw values of some cells and anchors of a level."""
        reach = self.centre_ranges[level]
        centre = (raw[..., :2].sigmoid() * reach - (reach - 1) / 2 + cells) * self.strides[level]
        growth = (
            raw[..., 2:4].clamp(max=_MAX_EXPONENT).exp()
            if self.exponential[level]
            else (2 * raw[..., 2:4].sigmoid()) ** 2
        )
        return torch.cat([centre, growth * anchors], -1)

    def decode(self, outputs: Sequence[Tensor]) -> Predictions:
        """Predictions in the order of level, anchor, row and column."""
        boxes, scores = [], []
        for level, output in enumerate(outputs):
            batch, _, rows, columns = output.shape
            raw = output.float().reshape(batch, self.anchor_counts[level], -1, rows, columns).permute(0, 1, 3, 4, 2)
            anchors = self.level_anchors(level).view(-1, 1, 1, 2)
            boxes.append(self.decode_boxes(level, raw, cell_positions(output), anchors).flatten(1, 3))
            scores.append(raw[..., 4:].sigmoid().flatten(1, 3))
        joined = torch.cat(scores, 1)
        return Predictions(torch.cat(boxes, 1), joined[..., :1], joined[..., 1:])

    def class_rows(self) -> dict[str, tuple[int, int]]:
        """The layers that have a row for each class: their anchors, and the rows before each anchor's first class."""
        return {f"outputs.{level}": (count, 5) for level, count in enumerate(self.anchor_counts)}


class AnchorFreeHead(nn.Module):
    """For each cell: a distribution over the distance to each side of the box, then the classes."""

    def __init__(self, spec: HeadSpec, inputs: Sequence[int], strides: Sequence[int], class_count: int) -> None:
        super().__init__()
        self.strides, self.class_count = strides, class_count
        self.class_width = spec.class_width or max(inputs[0], min(class_count, 100))
        box_width = max(4 * BINS, inputs[0] // 4)

        def class_conv(channels: int) -> nn.Module:
            if spec.separable:
                return nn.Sequential(DepthwiseConv(channels, channels, 3), Conv(channels, self.class_width))
            return Conv(channels, self.class_width, 3)

        self.box_branches, self.class_branches = nn.ModuleList(), nn.ModuleList()
        for channels, stride in zip(inputs, strides, strict=True):
            sides, classes = nn.Conv2d(box_width, 4 * BINS, 1), nn.Conv2d(self.class_width, class_count, 1)
            self.box_branches.append(nn.Sequential(Conv(channels, box_width, 3), Conv(box_width, box_width, 3), sides))
            self.class_branches.append(nn.Sequential(class_conv(channels), class_conv(self.class_width), classes))
            assert sides.bias is not None and classes.bias is not None
            # Boxes start about 4 strides wide. With even bins it is 15, which hardly overlaps a small object.
            sides.bias.detach().copy_(-0.4 * torch.arange(BINS).repeat(4))
            classes.bias.detach().fill_(math.log(5 / class_count / (_PRIOR_SIDE / stride) ** 2))

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        branches = zip(self.box_branches, self.class_branches, features, strict=True)
        return [torch.cat([boxes(level), classes(level)], 1) for boxes, classes, level in branches]

    def flatten(self, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """All cells in the order of level, row and column.

        Returns side logits (batch, cells, 4 * BINS), class logits (batch, cells, classes), and each cell's centre in
        pixels (cells, 2) and stride (cells, 1).
        """
        raw = torch.cat([output.permute(0, 2, 3, 1).flatten(1, 2) for output in outputs], 1).float()
        cells = [cell_positions(output).flatten(0, 1) + 0.5 for output in outputs]
        strides = torch.cat(
            [torch.full_like(level[:, :1], stride) for level, stride in zip(cells, self.strides, strict=True)]
        )
        sides, classes = raw.split([4 * BINS, self.class_count], 2)
        return sides, classes, torch.cat(cells) * strides, strides

    @staticmethod
    def decode_corners(sides: Tensor, centres: Tensor, strides: Tensor) -> Tensor:
        """(batch, n, 4) corners in pixels, from (batch, n, 4 * BINS) logits."""
        # Bins go before cells: a softmax over 16 adjacent values is several times slower.
        shares = sides.transpose(1, 2).reshape(sides.shape[0], 4, BINS, sides.shape[1]).softmax(2)
        bins = torch.arange(BINS, device=sides.device, dtype=sides.dtype)
        distances = (shares * bins[:, None]).sum(2).transpose(1, 2) * strides
        return torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], -1)

    def decode(self, outputs: Sequence[Tensor]) -> Predictions:
        sides, classes, centres, strides = self.flatten(outputs)
        low, high = self.decode_corners(sides, centres, strides).chunk(2, -1)
        return Predictions(
            torch.cat([(low + high) / 2, high - low], -1), torch.ones_like(low[..., :1]), classes.sigmoid()
        )

    def class_rows(self) -> dict[str, tuple[int, int]]:
        return {f"class_branches.{level}.2": (1, 0) for level in range(len(self.strides))}
