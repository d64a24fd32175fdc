"""YOLOv5's and Darknet's head: its layers, its assignment and its loss."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.models.heads.base import PRIOR_SIDE, Head, Predictions, cell_positions
from boxwright.models.spec import HeadSpec
from boxwright.utils.boxes import Array, complete_iou, to_corners
from boxwright.utils.images import Size
from boxwright.utils.options.hyp import Hyp
from boxwright.utils.training.loss import PADDING_CLASS, Loss, LossSums, pad_targets

_MAX_EXPONENT = 8
_FOCAL_ALPHA = 0.25


class AnchorHead(Head):
    """For each cell and anchor: x, y, width, height, objectness and the classes."""

    hyp_group = "anchor"
    export_layout = "yolov5"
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
            bias[:, 4] = math.log(8 / (PRIOR_SIDE / stride) ** 2)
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

    def build_loss(self, hyp: Hyp, image_size: int) -> Loss:
        return AnchorLoss(self, hyp, image_size)

    def class_rows(self) -> dict[str, tuple[int, int]]:
        """The layers that have a row for each class: their anchors, and the rows before each anchor's first class."""
        return {f"outputs.{level}": (count, 5) for level, count in enumerate(self.anchor_counts)}


class AnchorSlots(NamedTuple):
    """Each is (targets, anchors, 3): the target's own cell, and its nearer horizontal and vertical neighbours."""

    cells: Tensor  # with a last axis of column and row
    positive: Tensor


def match_anchors(
    targets: Tensor, anchors: Tensor, stride: int, rows: int, columns: int, threshold: float
) -> AnchorSlots:
    """YOLOv5's assignment on one level."""
    low, high = targets[:, 2:4], targets[:, 4:6]
    ratios = (high - low)[:, None] / anchors
    is_real = targets[:, 1:2] != PADDING_CLASS
    fits = (ratios.maximum(1 / ratios).amax(2) < threshold) & is_real
    x, y = ((low + high) / (2 * stride)).unbind(1)
    column, row = x.floor().clamp(0, columns - 1), y.floor().clamp(0, rows - 1)
    beside, above = column + (x - column - 0.5).sign(), row + (y - row - 0.5).sign()
    inside = [
        torch.ones_like(fits[:, 0]),
        (beside != column) & (beside >= 0) & (beside < columns),
        (above != row) & (above >= 0) & (above < rows),
    ]
    cells = torch.stack([column, row, beside.clamp(0, columns - 1), row, column, above.clamp(0, rows - 1)], 1)
    return AnchorSlots(
        cells.view(-1, 1, 3, 2).expand(-1, len(anchors), -1, -1), fits[:, :, None] & torch.stack(inside, 1)[:, None]
    )


class AnchorLoss:
    """YOLOv5's loss. Each term is a mean on each level."""

    def __init__(self, head: AnchorHead, hyp: Hyp, image_size: int) -> None:
        self.head, self.hyp = head, hyp
        by_levels = 3 / len(head.strides)
        self.weights = {
            "box": hyp.box * by_levels,
            "obj": hyp.obj * by_levels * (image_size / 640) ** 2,
            "cls": hyp.cls * by_levels * head.class_count / 80,
        }
        weights = (4.0, 1.0, 0.4) if len(head.strides) == 3 else (4.0, 1.0, 0.25, 0.06, 0.02)
        self.level_weights = [weights[sorted(head.strides).index(stride)] for stride in head.strides]

    def plan(self, targets: Array, size: Size, device: torch.device) -> list[Tensor]:
        return [torch.from_numpy(pad_targets(targets, device))]

    def __call__(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> LossSums:
        levels = [self._level(level, output, targets[0]) for level, output in enumerate(outputs)]
        sums = torch.stack([sums for sums, _ in levels], 1)
        return LossSums(sums, torch.stack([normalisers for _, normalisers in levels], 1))

    def _level(self, level: int, output: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        head, hyp, anchors = self.head, self.hyp, self.head.level_anchors(level)
        _, _, rows, columns = output.shape
        raw = output.permute(0, 2, 3, 1).reshape(-1, 5 + head.class_count)  # by image, row, column and anchor
        cells, positive = match_anchors(targets, anchors, head.strides[level], rows, columns, hyp.anchor_t)
        truths = targets[:, None, None]
        place = (truths[..., 0].long() * rows + cells[..., 1].long()) * columns + cells[..., 0].long()
        slots = place * len(anchors) + torch.arange(len(anchors), device=raw.device)[:, None]
        # Unlike indexing, index_select sums the gradients of a repeated slot in a fixed order on a CPU.
        chosen = raw.index_select(0, slots.flatten()).view(*slots.shape, raw.shape[1]).float()

        boxes = to_corners(head.decode_boxes(level, chosen, cells, anchors[:, None]))
        overlap = complete_iou(boxes, truths[..., 2:])
        box = ((1 - overlap) * positive).sum()

        objectness = raw[:, 4].float()
        wanted = torch.zeros_like(objectness).scatter_reduce_(
            0, slots.flatten(), (overlap.detach() * positive).flatten(), "amax"
        )
        obj = self._cross_entropy(objectness, wanted, hyp.obj_pw).sum() * self.level_weights[level]

        is_class = truths[..., 1:2] == torch.arange(head.class_count, device=raw.device)
        wanted = (is_class * (1 - hyp.label_smoothing) + hyp.label_smoothing / 2).expand_as(chosen[..., 5:])
        entropy = self._cross_entropy(chosen[..., 5:], wanted, hyp.cls_pw).mean(-1)
        cls = (entropy * positive).sum() * (head.class_count > 1)

        sums = [term * gain for term, gain in zip((box, obj, cls), self.weights.values(), strict=True)]
        count = positive.sum().float()
        return torch.stack(sums), torch.stack([count, torch.full_like(count, len(raw)), count])

    def _cross_entropy(self, logits: Tensor, wanted: Tensor, positive_weight: float) -> Tensor:
        weight = None if positive_weight == 1 else logits.new_full((1,), positive_weight)
        loss = functional.binary_cross_entropy_with_logits(logits, wanted, pos_weight=weight, reduction="none")
        if not self.hyp.fl_gamma:
            return loss
        # The floor keeps the gradient of a power below 1 finite where a prediction is exactly right.
        miss = torch.lerp(logits.sigmoid(), (-logits).sigmoid(), wanted).clamp(min=1e-7)
        return loss * miss**self.hyp.fl_gamma * (wanted * _FOCAL_ALPHA + (1 - wanted) * (1 - _FOCAL_ALPHA))
