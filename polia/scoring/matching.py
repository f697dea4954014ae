"""Pairs written boxes with true ones, one to one, so that a box too many is a miss."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from ..data.rows import Box

USUAL_IOU = 0.5


def pairwise_iou(first: Sequence[Box] | np.ndarray, second: Sequence[Box] | np.ndarray) -> np.ndarray:
    """[len(first), len(second)]; 0 for a box that is inverted or not finite."""
    ours, theirs = (np.asarray(boxes, dtype=float).reshape(-1, 4) for boxes in (first, second))
    ours = ours[:, None]
    with np.errstate(all="ignore"):
        sides = np.minimum(ours[..., 2:], theirs[:, 2:]) - np.maximum(ours[..., :2], theirs[:, :2])
        shared = sides.clip(min=0).prod(axis=-1)
        areas = sum((boxes[..., 2:] - boxes[..., :2]).prod(axis=-1) for boxes in (ours, theirs))
        return np.nan_to_num(shared / (areas - shared), nan=0.0, posinf=0.0, neginf=0.0)


def match_boxes(
    predicted: Sequence[Box], true: Sequence[Box], threshold: float = USUAL_IOU
) -> dict[int, tuple[int, float]]:
    """By predicted box, its true one and their IoU: the most pairs that reach `threshold`, and of such the closest."""
    ious = pairwise_iou(predicted, true)
    worth = np.where((ious >= threshold) & (ious > 0), ious + len(true), 0)
    pairs = zip(*linear_sum_assignment(worth, maximize=True), strict=True)
    return {int(ours): (int(theirs), float(ious[ours, theirs])) for ours, theirs in pairs if worth[ours, theirs]}
