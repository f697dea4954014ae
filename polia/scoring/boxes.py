"""Finds boxes in text, and measures how well a set of them covers another."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..data.rows import Box, is_proper

# Possessive throughout, so that the time is linear in the text's length.
_NUMBER = r"\s*+(-?+(?:[0-9]++(?:\.[0-9]*+)?+|\.[0-9]++))\s*+"
_PAIR = f"{_NUMBER},{_NUMBER}"
_BOX = re.compile(rf"\[{_PAIR},{_PAIR}\]|\({_PAIR}\)\s*+,\s*+\({_PAIR}\)")


class FoundBox(NamedTuple):
    box: Box
    start: int  # of its first number
    stop: int  # just past its last digit


def find_boxes(text: str) -> list[FoundBox]:
    """Every `[x1, y1, x2, y2]` and `(x1,y1),(x2,y2)`, whatever surrounds it. Inverted ones are kept."""
    found = []
    for match in _BOX.finditer(text):
        first = 1 if match[1] is not None else 5
        x_min, y_min, x_max, y_max = (float(match[first + i]) for i in range(4))
        box = x_min, y_min, x_max, y_max
        if all(map(math.isfinite, box)):
            found.append(FoundBox(box, match.start(first), match.end(first + 3)))
    return found


def union_iou(predicted: Sequence[Box], true: Sequence[Box]) -> float:
    """The IoU between the area that the predicted boxes cover and the area that the true ones cover."""
    sets = [[box for box in boxes if is_proper(box)] for boxes in (predicted, true)]
    if not all(sets) or not all(math.isfinite(edge) for box in sets[0] for edge in box):
        return 0.0
    # The boxes' edges cut the plane into cells, each wholly inside or outside any box.
    edges = [sorted({box[i] for boxes in sets for box in boxes for i in (axis, axis + 2)}) for axis in (0, 1)]
    column, row = ({edge: index for index, edge in enumerate(axis)} for axis in edges)
    covered = np.zeros((2, len(column) - 1, len(row) - 1), dtype=bool)
    for layer, boxes in zip(covered, sets, strict=True):
        for x_min, y_min, x_max, y_max in boxes:
            layer[column[x_min] : column[x_max], row[y_min] : row[y_max]] = True
    # As shares of the whole extent, so that absurdly large coordinates cannot overflow.
    widths, heights = (np.diff(np.divide(axis, max(-axis[0], axis[-1]))) for axis in edges)
    shared, either = (widths @ cells @ heights for cells in (covered.all(axis=0), covered.any(axis=0)))
    return float(shared / either) if shared else 0.0
