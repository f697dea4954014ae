"""Finds boxes in text, and measures how well a set of them covers another."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ..data.images import Size
from ..data.rows import Box, is_proper

MAX_BOXES_PER_COMPLETION = 1_000
# For a text whose model is not known: that of most families, and no smaller than the usual resized image.
USUAL_FRAME = (1000, 1000)
_ANY_FRAME = (2**31, 2**31)
_MOST_BOXES_ON_A_GRID = 200  # a grid is quicker for a few, but its cost is quadratic

_Placed = tuple[int, int, int, int, int]  # 0 if predicted or 1 if true, then each edge's index along its axis

# Possessive throughout, so that the time is linear in the text's length.
_NUMBER = r"-?+(?:[0-9]++(?:\.[0-9]++)?+|\.[0-9]++)"
_SPACED = rf"\s*+{_NUMBER}\.?+\s*+"
_POINT = rf"\({_SPACED},{_SPACED}\)"
_BARE = re.compile(rf"\[{_SPACED}(?:,{_SPACED}){{3}}\]|{_POINT}(?:\s*+(?:,\s*+(?:and\s*+)?|and\s*+){_POINT})*+")
_KEY = re.compile(
    r"(?:bbox|box_2d|bounding_box)\w{0,20}+(?: [0-9]++(?=:))?[\s\\\"'`*:=>]*+|<box>|<\|(?:box_start|begin_of_box)\|>",
    re.IGNORECASE,
)
_NEXT = rf"(?:\.?+\s*+,\s*+|\s++){_NUMBER}"
_TWO_AND_TWO = rf"{_NUMBER}{_NEXT}\s*+[)\]]\s*+,?\s*+[(\[]\s*+{_NUMBER}{_NEXT}(?=\s*+[)\]])"
_NO_THIRD_POINT = rf"(?!\s*+[)\]]\s*+,\s*+[(\[]{_SPACED},{_SPACED}[)\]])"
_FOUR = rf"{_NUMBER}(?:{_NEXT}){{3}}(?!(?:\s*+,\s*+| ++){_NUMBER}\s*+(?:[],)}}<]|\Z))"
_KEYED = re.compile(rf"[\s\[(]*+(?:{_FOUR}|{_TWO_AND_TWO}{_NO_THIRD_POINT})")
_NEXT_IN_LIST = re.compile(r"\s*+[)\]]\s*+,\s*+(?=[(\[])")
_NUMBERS = re.compile(_NUMBER)


class FoundBox(NamedTuple):
    box: Box
    start: int  # of its first number
    stop: int  # just past its last digit


def find_boxes(text: str, frame: Size = USUAL_FRAME) -> list[FoundBox]:
    """The boxes after a `bbox` key or a box token, up to the limit. Inverted ones are kept.

    Only in a text with none of those is `[x1, y1, x2, y2]` or `(x1,y1),(x2,y2)` a box, if it lies within `frame`.
    """
    keyed = filter(None, map(_read, _keyed(text)))
    bare = filter(None, (_read(match) for match in _BARE.finditer(text) if "and" not in match[0]))
    within = (found for found in bare if all(0 <= edge <= frame[i % 2] for i, edge in enumerate(found.box)))
    return list(islice(keyed, MAX_BOXES_PER_COMPLETION)) or list(islice(within, MAX_BOXES_PER_COMPLETION))


def _keyed(text: str) -> Iterator[re.Match[str]]:
    for key in _KEY.finditer(text):
        before: re.Match[str] | None = key
        while before and (match := _KEYED.match(text, before.end())):
            yield match
            before = _NEXT_IN_LIST.match(text, match.end())


def _read(match: re.Match[str]) -> FoundBox | None:
    numbers = list(islice(_NUMBERS.finditer(match.string, *match.span()), 5))
    if len(numbers) != 4:
        return None
    x_min, y_min, x_max, y_max = (float(number[0]) for number in numbers)
    box = x_min, y_min, x_max, y_max
    return FoundBox(box, numbers[0].start(), numbers[3].end()) if all(map(math.isfinite, box)) else None


def answer_iou(answer: str | None, true: Box, scale: Sequence[float] = (1, 1)) -> float:
    """Where the answer is to be a box. It must give exactly one. `scale` takes its x and y to pixels."""
    found = find_boxes(answer or "", _ANY_FRAME) or find_boxes(f"bbox: {answer}")
    boxes: list[Any] = [tuple(edge * scale[i % 2] for i, edge in enumerate(match.box)) for match in found]
    return union_iou(boxes, [true]) if len(boxes) == 1 else 0.0


def union_iou(predicted: Sequence[Box], true: Sequence[Box]) -> float:
    """The IoU between the area that the predicted boxes cover and the area that the true ones cover."""
    boxes = [(side, box) for side, given in enumerate((predicted, true)) for box in given if is_proper(box)]
    if len({side for side, _ in boxes}) < 2 or not all(math.isfinite(edge) for _, box in boxes for edge in box):
        return 0.0
    edges = [sorted({edge for _, box in boxes for edge in box[axis::2]}) for axis in (0, 1)]
    # As shares of the whole extent, so that absurdly large coordinates cannot overflow.
    xs, ys = (np.divide(axis, max(-axis[0], axis[-1])) for axis in edges)
    column, row = ({edge: index for index, edge in enumerate(axis)} for axis in edges)
    placed = [(side, column[box[0]], row[box[1]], column[box[2]], row[box[3]]) for side, box in boxes]
    shared, either = (_areas_by_grid if len(boxes) <= _MOST_BOXES_ON_A_GRID else _areas_by_sweep)(placed, xs, ys)
    return min(float(shared / either), 1.0) if shared else 0.0


def _areas_by_grid(boxes: Sequence[_Placed], xs: np.ndarray, ys: np.ndarray) -> tuple[float, float]:
    """The boxes' edges cut the plane into cells, each wholly inside or outside any box."""
    covered = np.zeros((2, len(xs) - 1, len(ys) - 1), dtype=bool)
    for side, left, top, right, bottom in boxes:
        covered[side, left:right, top:bottom] = True
    shared, either = (np.diff(xs) @ cells @ np.diff(ys) for cells in (covered.all(axis=0), covered.any(axis=0)))
    return shared, either


def _areas_by_sweep(boxes: Sequence[_Placed], xs: np.ndarray, ys: np.ndarray) -> tuple[float, float]:
    """A vertical line moves from left to right, and stops where a box starts or ends."""
    heights = ys.tolist()
    line = _Stretch(heights)
    stops = sorted((xs[box[edge]], edge, box) for box in boxes for edge in (1, 3))
    shared = either = previous = 0.0
    for x, edge, (side, _, top, _, bottom) in stops:
        shared += (x - previous) * line.shared
        either += (x - previous) * (sum(line.covered) - line.shared)
        line.cover(heights[top], heights[bottom], side, 1 if edge == 1 else -1)
        previous = x
    return shared, either


class _Stretch:
    """A node of a segment tree: how much of a line each of two sets of intervals covers, and how much both do."""

    def __init__(self, edges: Sequence[float]) -> None:
        self._low, self._high, middle = edges[0], edges[-1], len(edges) // 2
        self._halves = (_Stretch(edges[: middle + 1]), _Stretch(edges[middle:])) if len(edges) > 2 else ()
        self._spanning = [0, 0]  # intervals of each set that cover all of it
        self.covered, self.shared = [0.0, 0.0], 0.0

    def cover(self, low: float, high: float, side: int, change: int) -> None:
        if low <= self._low and self._high <= high:
            self._spanning[side] += change
        else:
            for half in self._halves:
                if low < half._high and half._low < high:
                    half.cover(low, high, side, change)
        covered = shared = 0.0
        for half in self._halves:
            covered, shared = covered + half.covered[side], shared + half.shared
        self.covered[side] = self._high - self._low if self._spanning[side] else covered
        self.shared = min(self.covered) if any(self._spanning) else shared
