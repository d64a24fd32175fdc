"""The loss of each head. A loss returns sums and what to divide them by, so that ranks can pool them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from boxwright import utils

from .assign import Candidates, align_tasks, find_candidates, match_anchors
from .detector import Detector
from .heads import BINS, AnchorFreeHead, AnchorHead

_FOCAL_ALPHA = 0.25


class AnchorLoss:
    """YOLOv5's loss. Each term is a mean on each level."""

    def __init__(self, head: AnchorHead, hyp: utils.Hyp, image_size: int) -> None:
        self.head, self.hyp = head, hyp
        by_levels = 3 / len(head.strides)
        self.gains = {
            "box": hyp.box * by_levels,
            "obj": hyp.obj * by_levels * (image_size / 640) ** 2,
            "cls": hyp.cls * by_levels * head.class_count / 80,
        }
        weights = (4.0, 1.0, 0.4) if len(head.strides) == 3 else (4.0, 1.0, 0.25, 0.06, 0.02)
        self.level_weights = [weights[sorted(head.strides).index(stride)] for stride in head.strides]

    def plan(self, targets: utils.Array, size: utils.images.Size, device: torch.device) -> list[Tensor]:
        return [torch.from_numpy(utils.training.loss.pad_targets(targets, device))]

    def __call__(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> utils.training.LossSums:
        levels = [self._level(level, output, targets[0]) for level, output in enumerate(outputs)]
        sums = torch.stack([sums for sums, _ in levels], 1)
        return utils.training.LossSums(sums, torch.stack([normalisers for _, normalisers in levels], 1))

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

        boxes = utils.boxes.to_corners(head.decode_boxes(level, chosen, cells, anchors[:, None]))
        overlap = utils.boxes.complete_iou(boxes, truths[..., 2:])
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

        sums = [term * gain for term, gain in zip((box, obj, cls), self.gains.values(), strict=True)]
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


class AnchorFreeLoss:
    """CIoU, class cross-entropy and distribution focal loss (Li et al., 2020), each over the sum of class targets."""

    def __init__(self, head: AnchorFreeHead, hyp: utils.Hyp) -> None:
        self.head, self.smoothing = head, hyp.label_smoothing
        self.gains = {"box": hyp.free_box, "cls": hyp.free_cls, "dfl": hyp.free_dfl}

    def plan(self, targets: utils.Array, size: utils.images.Size, device: torch.device) -> list[Tensor]:
        return list(find_candidates(targets, size, self.head.strides, device))

    def __call__(self, outputs: Sequence[Tensor], targets: Sequence[Tensor]) -> utils.training.LossSums:
        candidates = Candidates(*targets)
        sides, logits, centres, strides = self.head.flatten(outputs)
        slots = align_tasks(candidates, self.head.decode_corners(sides.detach(), centres, strides), logits)
        truths = candidates.targets[slots.truths]
        centres, strides = centres[slots.cells % len(centres)], strides[slots.cells % len(centres)]
        sides, chosen = (values.flatten(0, 1).index_select(0, slots.cells) for values in (sides, logits))

        overlap = utils.boxes.complete_iou(self.head.decode_corners(sides[None], centres, strides)[0], truths[:, 2:])
        box = ((1 - overlap) * slots.weights).sum()

        # Cross-entropy is softplus(logit) - target x logit, and nearly all targets are 0.
        own = chosen.gather(1, truths[:, 1:2].long().clamp(min=0))[:, 0]
        wanted = (1 - self.smoothing) * own + self.smoothing / 2 * chosen.sum(1)
        cls = functional.softplus(logits).sum() - (wanted * slots.weights).sum()

        distances = (torch.cat([centres - truths[:, 2:4], truths[:, 4:] - centres], 1) / strides).clamp(0, BINS - 1.01)
        nearness = (1 - (distances[..., None] - torch.arange(BINS, device=sides.device)).abs()).clamp(min=0)
        dfl = -((sides.view(-1, 4, BINS).log_softmax(2) * nearness).sum(2).mean(1) * slots.weights).sum()

        sums = [term * gain for term, gain in zip((box, cls, dfl), self.gains.values(), strict=True)]
        return utils.training.LossSums(torch.stack(sums)[:, None], slots.weights.sum().expand(3, 1))


def build_loss(model: Detector, hyp: utils.Hyp) -> utils.training.Loss:
    head = model.head
    return AnchorLoss(head, hyp, model.image_size) if isinstance(head, AnchorHead) else AnchorFreeLoss(head, hyp)
