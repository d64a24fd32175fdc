"""Passing finished samples through a plugin's `augment`, and checking what comes back."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from boxwright.utils.boxes import Array, areas
from boxwright.utils.errors import InputError
from boxwright.utils.plugin import Plugin
from boxwright.utils.system.dist import World


@dataclass(frozen=True)
class PluginAugment:
    plugin: Plugin
    class_count: int

    def apply(self, pixels: Array, targets: Array, colour_factors: Array, random: np.random.Generator) -> Array:
        """Change one sample's (height, width, 3) pixels in place. Both targets are (n, 5): class and corners."""
        assert self.plugin.augment is not None
        # Code that ignores `random` would otherwise draw the same numbers in every worker, and others after a resume.
        World().seed(int(random.integers(2**32)))
        image = _coloured(pixels, colour_factors)
        returned = self.plugin.augment(image, targets[:, 1:].copy(), targets[:, 0].astype(np.int64), random)
        pixels[:], boxes, classes = self._checked(returned, pixels.shape)
        height, width, _ = pixels.shape
        boxes = boxes.clip(0, (width, height, width, height))
        kept: Array = np.column_stack([classes, boxes])[areas(boxes) > 0]
        return kept

    def _checked(self, returned: Any, shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
        try:
            image, boxes, classes = returned
            image, boxes, classes = np.asarray(image), np.asarray(boxes, np.float32), np.asarray(classes, np.float64)
        except (TypeError, ValueError):
            raise self._refusal(
                "something else than three arrays", "End it with: return image, boxes, classes"
            ) from None
        if not boxes.size:
            boxes = boxes.reshape(0, 4)
        if image.shape != shape or image.dtype != np.uint8:
            raise self._refusal(f"a {image.dtype} image of shape {image.shape}", f"Return uint8 of shape {shape}.")
        if classes.ndim != 1 or boxes.shape != (len(classes), 4):
            shapes = f"boxes of shape {boxes.shape} and classes of shape {classes.shape}"
            raise self._refusal(shapes, "Return (n, 4) and (n,).")
        if not np.isfinite(boxes).all() or (boxes[:, 2:] < boxes[:, :2]).any():
            raise self._refusal("a box that is not finite, or inside out", "Return left, top, right, bottom in pixels.")
        if not np.isin(classes, range(self.class_count)).all():
            raise self._refusal("an unknown class", f"Return whole numbers from 0 to {self.class_count - 1}.")
        return image, boxes, classes

    def _refusal(self, what: str, remedy: str) -> InputError:
        return InputError(f"augment returned {what}", remedy, self.plugin.path)


def _coloured(pixels: Array, factors: Array) -> Array:
    """A copy with the change of colour that is otherwise left to the training device."""
    if (factors == 1).all():
        return pixels.copy()
    hue, saturation, value = cv2.split(cv2.cvtColor(pixels / np.float32(255), cv2.COLOR_RGB2HSV) * np.float32(factors))
    hsv = cv2.merge([hue % 360, saturation.clip(max=1), value.clip(max=1)])
    return cv2.convertScaleAbs(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB), alpha=255)
