"""Turning plans into pixels. Nothing here draws a random number."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from boxwright.utils.boxes import Array
from boxwright.utils.data.samples.plan import Piece, Plan, transform_corners
from boxwright.utils.images import GREY
from boxwright.utils.system import hardware


def render(plan: Plan, sources: Sequence[Array], output: Array) -> None:
    """Draw a plan, all but its colour, into an (height, width, 3) array."""
    canvases = [output, *(np.empty_like(output) for _ in plan.layers[1:])]
    for pieces, canvas in zip(plan.layers, canvases, strict=True):
        canvas.fill(GREY)
        for piece, reach in zip(pieces, _reaches(pieces, canvas), strict=True):
            _draw(piece, sources[piece.source], canvas, *reach)
    if len(canvases) > 1:
        cv2.addWeighted(output, plan.first_weight, canvases[1], 1 - plan.first_weight, 0, dst=output)


def _reaches(pieces: list[Piece], canvas: Array) -> list[list[int]]:
    """The corners of the part of the canvas that each piece can cover."""
    far = canvas.shape[1::-1]
    boxes, in_front = transform_corners(np.array([t.clip for t in pieces]), np.array([t.matrix for t in pieces]))
    return list(np.where(in_front[:, None], boxes.clip(0, far * 2).round(), (0, 0, *far)).astype(int).tolist())


def _draw(piece: Piece, source: Array, canvas: Array, left: int, top: int, right: int, bottom: int) -> None:
    """Warp a piece straight into its part of the canvas."""
    if right <= left or bottom <= top:
        return
    x1, y1, x2, y2 = piece.clip
    # OpenCV counts from the centres of the first pixels, of the part that is read and the part that is written.
    into_source = np.array([[1, 0, x1 + 0.5], [0, 1, y1 + 0.5], [0, 0, 1]])
    into_window = np.array([[1, 0, -left - 0.5], [0, 1, -top - 0.5], [0, 0, 1]])
    matrix = into_window @ piece.matrix @ into_source
    part, window = source[y1:y2, x1:x2], canvas[top:bottom, left:right]
    size = right - left, bottom - top
    if piece.matrix[2, :2].any():
        cv2.warpPerspective(part, matrix, size, window, cv2.INTER_LINEAR, cv2.BORDER_TRANSPARENT)
    else:
        # An upright piece fills its window, and can leave no seam of grey at its edge.
        upright = not piece.matrix[0, 1] and not piece.matrix[1, 0]
        cv2.warpAffine(
            part,
            matrix[:2],
            size,
            window,
            cv2.INTER_LINEAR,
            cv2.BORDER_REPLICATE if upright else cv2.BORDER_TRANSPARENT,
        )


def to_input(images: Tensor, colour_factors: Tensor | None = None) -> Tensor:
    """(batch, height, width, 3) uint8 as the network's input: (batch, 3, height, width) from 0 to 1.

    `colour_factors` is (batch, 3): the factors of each image's hue, saturation and value.
    """
    pixels = images.permute(0, 3, 1, 2)
    layout = hardware.memory_format(images.device)
    if colour_factors is None:
        return pixels.to(torch.float32, memory_format=layout).div_(255)
    red, green, blue = pixels.to(torch.float32, memory_format=torch.contiguous_format).unbind(1)
    hue_gain, saturation_gain, value_gain = colour_factors[:, :, None, None].unbind(1)
    value = red.maximum(green).clamp_(min=blue)
    chroma = value - red.minimum(green).clamp_(max=blue)
    # Hue in sixths of a turn. Its distance from cyan is linear in the channels, and green against blue tells the side.
    # With whole numbers as input, a chroma below 1 is 0, where hue does not matter.
    from_cyan = (value + chroma).add_(red).sub_(green).sub_(blue).div_(chroma.clamp(min=1))
    hue = from_cyan.copysign_(green - blue).neg_().add_(3).mul_(hue_gain).remainder_(6)
    saturation = chroma.div_(value.clamp(min=1)).mul_(saturation_gain).clamp_(max=1)
    value = value.mul_(value_gain / 255).clamp_(max=1)
    chroma = saturation.mul_(value)
    # A channel is at `value` within a sixth of its own hue, and falls by `chroma` over the next sixth.
    falls = (hue - 3).abs_().neg_().add_(2), (hue - 2).abs_().sub_(1), (hue - 4).abs_().sub_(1)
    channels = [torch.addcmul(value, fall.clamp_(0, 1), chroma, value=-1) for fall in falls]
    return torch.stack(channels, 3).permute(0, 3, 1, 2).contiguous(memory_format=layout)
