"""Laying one thumbnail over another, to compare their fine detail. Unrelated images may agree in outline only."""

from typing import NamedTuple

import cv2
import numpy as np

from boxwright.utils.boxes import Array, areas
from boxwright.utils.data.duplicates.neighbours import View, turned, turned_points
from boxwright.utils.data.duplicates.thumbnails import SIDE

# Gaussian blurs, in pixels of a thumbnail.
_GRAIN_BLUR = 0.8  # removes what resampling and compression change
_DETAIL_BLUR = 1.8  # what this one takes away is the detail
_OUTLINE_BLUR = 6.0
_CONTRAST_BLUR = 3.0
_NOISE = 2.0  # grey levels; fainter detail is not amplified
_MARGIN = 3  # pixels at the edges, where a blur depends on what was cropped
_LEAST_OVERLAP = 0.6  # of each of the two images
_LEAST_OUTLINE_CORRELATION = 0.6
_ITERATIONS = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 20, 1e-3)


class Overlay(NamedTuple):
    """One thumbnail, laid over another."""

    turn: int
    to_other: Array  # (2, 3) the affine map from the pixels of the turned thumbnail to the other's
    similarity: float  # the correlation of their detail
    worst_spot: float  # the largest local difference of their detail

    def moved(self, boxes: Array) -> Array:
        """(n, 4) corners in shares of the one image, as they lie on the other. Those that fall outside it are gone."""
        points = turned_points(boxes.reshape(-1, 2), self.turn) * SIDE - 0.5
        points = (points @ self.to_other[:, :2].T + self.to_other[:, 2] + 0.5) / SIDE
        corners = points.reshape(-1, 2, 2).clip(0, 1)
        moved: Array = np.concatenate([corners.min(1), corners.max(1)], axis=1)
        return moved[np.flatnonzero(areas(moved))]


def overlay(thumbnail: Array, other: Array, view: View) -> Overlay | None:
    """Align `thumbnail`, starting from its `view`. None if the two do not fit."""
    moving, fixed = turned(thumbnail, view.turn).astype(np.float32, order="C"), other.astype(np.float32)
    warp = _alignment(moving, fixed, view)
    if warp is None:
        return None
    to_other = cv2.invertAffineTransform(warp)
    if _overlap(to_other, SIDE).mean() * min(np.linalg.det(warp[:, :2]), 1) < _LEAST_OVERLAP:
        return None
    inside = _overlap(to_other, SIDE, _MARGIN)

    ours, theirs = _detail(_warped(moving, to_other), _DETAIL_BLUR) * inside, _detail(fixed, _DETAIL_BLUR) * inside
    similarity = (ours * theirs).sum() / (np.linalg.norm(ours) * np.linalg.norm(theirs) + 1e-6)
    return Overlay(view.turn, to_other, float(similarity), float(_differences(ours, theirs).max()))


def differences_at(points: Array, picture: Array, other: Array, laid: Overlay) -> Array:
    """How much two larger versions of the thumbnails differ at (n, 2) points, which are in shares of `other`."""
    side, linear = len(other), laid.to_other[:, :2]
    zoom = side / SIDE
    shift = zoom * laid.to_other[:, 2] + (zoom - 1) / 2 * (1 - linear.sum(1))  # a pixel's centre moves with the zoom
    to_other = np.column_stack([linear, shift])
    aligned = _warped(turned(picture, laid.turn).astype(np.float32, order="C"), to_other)
    differences = _differences(_detail(aligned, _DETAIL_BLUR), _detail(other.astype(np.float32), _DETAIL_BLUR))
    columns, rows = (points * side).astype(int).clip(0, side - 1).T
    at_points: Array = (differences * _overlap(to_other, side, _MARGIN))[rows, columns]
    return at_points


def _overlap(affine: Array, side: int, margin: int = 0) -> Array:
    """The pixels of a square that another one covers once it is mapped, less a margin."""
    covered = cv2.warpAffine(np.ones((side, side), np.uint8), affine, (side, side))
    return cv2.erode(covered, np.ones((3, 3), np.uint8), iterations=margin, borderValue=(0,)) > 0


def _warped(picture: Array, affine: Array) -> Array:
    return cv2.warpAffine(picture, affine, picture.shape, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)


def _differences(detail: Array, other: Array) -> Array:
    """Around each pixel, in units of the contrast there."""
    return np.sqrt(_blurred((detail - other) ** 2, _DETAIL_BLUR))


def _alignment(moving: Array, fixed: Array, view: View) -> Array | None:
    """The affine map from the pixels of `fixed` to those of `moving`: first by outlines, and then by detail."""
    left, top = np.array([view.x, view.y]) * SIDE + (1 - view.zoom) * (SIDE - 1) / 2
    warp: Array = np.array([[view.zoom, 0, left], [0, view.zoom, top]], np.float32)
    for blur, smoothing in ((_OUTLINE_BLUR, 7), (_DETAIL_BLUR, 1)):
        pictures = _detail(fixed, blur), _detail(moving, blur)
        everywhere = np.ones(fixed.shape, np.uint8)
        try:
            fit, warp = cv2.findTransformECC(*pictures, warp, cv2.MOTION_AFFINE, _ITERATIONS, everywhere, smoothing)
        except cv2.error:  # which is how it says that it does not converge
            return None
        if not fit >= _LEAST_OUTLINE_CORRELATION:
            return None
    return warp


def _detail(picture: Array, blur: float) -> Array:
    """At an even contrast, so that a frame or a scale bar does not outweigh the rest."""
    detail = _blurred(picture, _GRAIN_BLUR) - _blurred(picture, blur)
    even: Array = detail / np.sqrt(_blurred(detail**2, _CONTRAST_BLUR) + _NOISE**2)
    return even


def _blurred(picture: Array, blur: float) -> Array:
    return cv2.GaussianBlur(picture, (0, 0), blur)
