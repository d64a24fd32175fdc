"""Which cells learn which truths.

Targets are (n, 6) rows of image, class and corners in pixels. Both assigners fill a fixed number of slots for each
target and mask the unused ones, so no shape depends on a value on the device, and the host never waits for it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from boxwright import utils

TOP_CELLS = 10
SCORE_POWER, IOU_POWER = 0.5, 6.0
# A box that holds no cell's centre hardly overlaps any prediction at first. Without a floor it would never be learnt.
TINY_BOX_WEIGHT = 0.2
_EPSILON = 1e-9  # Ultralytics' value, which matters: a metric is a sixth power, and often smaller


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
    fits = ratios.maximum(1 / ratios).amax(2) < threshold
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


class AlignedSlots(NamedTuple):
    """Each is (targets x TOP_CELLS,)."""

    cells: Tensor  # counted through the whole batch
    truths: Tensor
    positive: Tensor
    weights: Tensor  # the class target, and 0 in an unused slot


@torch.no_grad()
def align_tasks(targets: Tensor, boxes: Tensor, logits: Tensor, grids: Sequence[tuple[int, int, int]]) -> AlignedSlots:
    """Task-aligned assignment (Feng et al., 2021): each truth takes the cells in it that already predict it best.

    `targets` are on the host, `boxes` (batch, cells, 4) corners, `logits` (batch, cells, classes), and `grids` each
    level's rows, columns and stride. The work grows with the cells inside boxes, not with boxes times cells.
    """
    device, cell_count = boxes.device, boxes.shape[0] * boxes.shape[1]
    truth, cell, counts, tiny = _pairs(targets, grids, device)
    targets = targets.to(device, non_blocking=True)
    overlap = utils.boxes.complete_iou(boxes.flatten(0, 1)[cell], targets[truth, 2:]).clamp(min=0).nan_to_num()
    score = logits.flatten(0, 1)[cell, targets[:, 1].long()[truth]].sigmoid()
    metric = (score**SCORE_POWER * overlap**IOU_POWER).nan_to_num()

    # Floats of one sign order as their bits do, so one integer sort ranks the pairs of every truth.
    ranked = ((truth << 32) - metric.view(torch.int32)).argsort(stable=True)
    ranks = torch.arange(TOP_CELLS, device=device)
    positive = (ranks < counts[:, None]).flatten()
    pair = ranked[((counts.cumsum(0) - counts)[:, None] + ranks.minimum(counts[:, None] - 1)).flatten()]
    cells = cell[pair]

    # A cell that is chosen twice goes to the truth that it overlaps most, of all that contain it. A tiny box has no
    # other cell to go to, so it comes first.
    claim = overlap + 2 * tiny[truth]
    contested = _reduce(positive.int(), cells, cell_count, "sum")[cells] > 1
    winner = _first(claim == _reduce(claim, cell, cell_count, "amax")[cell], cell, cell_count)
    pair = torch.where(contested, winner[cells], pair)
    positive &= _first(positive, cells, cell_count)[cells] == torch.arange(len(cells), device=device)

    truths, metric, overlap = truth[pair], metric[pair] * positive, overlap[pair] * positive
    best_metric, best_overlap = (_reduce(values, truths, len(targets), "amax")[truths] for values in (metric, overlap))
    weights = metric / (best_metric + _EPSILON) * best_overlap
    return AlignedSlots(cells, truths, positive, weights.maximum(TINY_BOX_WEIGHT * (tiny[truths] & positive)))


def _pairs(targets: Tensor, grids: Sequence[tuple[int, int, int]], device: torch.device) -> tuple[Tensor, ...]:
    """Every (truth, cell) with the cell's centre inside the truth, in the order of truths.

    Also returns each truth's number of cells, and whether it is tiny: then it gets the finest cell that it lies in.
    """
    rows, columns, strides = torch.tensor(grids).unbind(1)
    last_cell = torch.stack([columns, rows], 1) - 1
    low, high = (targets[:, None, start : start + 2] / strides[:, None] for start in (2, 4))
    first = ((low - 0.5).floor() + 1).long().clamp(min=0)  # (truths, levels, 2)
    extent = ((high - 0.5).ceil().long() - 1).minimum(last_cell).sub(first - 1).clamp(min=0)
    tiny, finest = extent.prod(2).sum(1) == 0, strides.argmin()
    first[tiny, finest] = ((low + high) / 2).long().clamp(min=0).minimum(last_cell)[tiny, finest]
    extent[tiny, finest] = 1

    sizes, level_cells = extent.prod(2), rows * columns
    corner = (
        targets[:, :1].long() * level_cells.sum()
        + (level_cells.cumsum(0) - level_cells)
        + first[..., 1] * columns
        + first[..., 0]
    )
    flat = sizes.flatten()
    blocks = torch.stack(
        [flat, flat.cumsum(0) - flat, corner.flatten(), extent[..., 0].flatten(), columns.repeat(len(targets))]
    )
    size, start, corner, width, pitch = blocks.to(device, non_blocking=True)
    block = torch.repeat_interleave(size, output_size=int(flat.sum()))
    step = torch.arange(len(block), device=device) - start[block]
    cell = corner[block] + step // width[block] * pitch[block] + step % width[block]
    return block // len(grids), cell, sizes.sum(1).to(device, non_blocking=True), tiny.to(device, non_blocking=True)


def _reduce(values: Tensor, groups: Tensor, count: int, how: str) -> Tensor:
    return values.new_zeros(count).scatter_reduce_(0, groups, values, how, include_self=False)


def _first(mask: Tensor, groups: Tensor, count: int) -> Tensor:
    """The position of each group's first true element."""
    positions = torch.arange(len(mask), device=mask.device, dtype=torch.int32)
    return _reduce(positions.masked_fill(~mask, len(mask)), groups, count, "amin").long()
