"""YOLOv8's head: its layers and its loss."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.models.blocks import Conv, DepthwiseConv
from boxwright.models.heads.base import PRIOR_SIDE, Head, Predictions, cell_positions
from boxwright.models.heads.task_aligned import Candidates, align_tasks, find_candidates
from boxwright.models.spec import HeadSpec
from boxwright.utils.boxes import Array, complete_iou
from boxwright.utils.images import Size
from boxwright.utils.options.hyp import Hyp
from boxwright.utils.training.loss import Loss, LossSums

BINS = 16  # of each side's distance


class AnchorFreeHead(Head):
    """For each cell: a distribution over the distance to each side of the box, then the classes."""

    hyp_group = "anchor_free"
    export_layout = "yolov8"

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
            classes.bias.detach().fill_(math.log(5 / class_count / (PRIOR_SIDE / stride) ** 2))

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

    def build_loss(self, hyp: Hyp, image_size: int) -> Loss:
        return AnchorFreeLoss(self, hyp)

    def class_rows(self) -> dict[str, tuple[int, int]]:
        return {f"class_branches.{level}.2": (1, 0) for level in range(len(self.strides))}


class AnchorFreeLoss:
    """CIoU, class cross-entropy and distribution focal loss (Li et al., 2020), each over the sum of class targets."""

    def __init__(self, head: AnchorFreeHead, hyp: Hyp) -> None:
        self.head, self.smoothing = head, hyp.label_smoothing
        self.weights = {"box": hyp.free_box, "cls": hyp.free_cls, "dfl": hyp.free_dfl}

    def plan(self, targets: Array, size: Size, device: torch.device) -> list[Tensor]:
        return list(find_candidates(targets, size, self.head.strides, device))

    def __call__(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> LossSums:
        candidates = Candidates(*targets)
        sides, logits, centres, strides = self.head.flatten(outputs)
        slots = align_tasks(candidates, self.head.decode_corners(sides.detach(), centres, strides), logits)
        truths = candidates.targets[slots.truths]
        centres, strides = centres[slots.cells % len(centres)], strides[slots.cells % len(centres)]
        sides, chosen = (values.flatten(0, 1).index_select(0, slots.cells) for values in (sides, logits))

        overlap = complete_iou(self.head.decode_corners(sides[None], centres, strides)[0], truths[:, 2:])
        box = ((1 - overlap) * slots.weights).sum()

        # Cross-entropy is softplus(logit) - target x logit, and nearly all targets are 0.
        own = chosen.gather(1, truths[:, 1:2].long().clamp(min=0))[:, 0]
        wanted = (1 - self.smoothing) * own + self.smoothing / 2 * chosen.sum(1)
        cls = functional.softplus(logits).sum() - (wanted * slots.weights).sum()

        distances = (torch.cat([centres - truths[:, 2:4], truths[:, 4:] - centres], 1) / strides).clamp(0, BINS - 1.01)
        nearness = (1 - (distances[..., None] - torch.arange(BINS, device=sides.device)).abs()).clamp(min=0)
        dfl = -((sides.view(-1, 4, BINS).log_softmax(2) * nearness).sum(2).mean(1) * slots.weights).sum()

        sums = [term * gain for term, gain in zip((box, cls, dfl), self.weights.values(), strict=True)]
        return LossSums(torch.stack(sums)[:, None], slots.weights.sum().expand(3, 1))
