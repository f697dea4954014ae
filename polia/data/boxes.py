"""Turns boxes as a source writes them into pixel corners that lie in their image."""

import re
from dataclasses import replace
from typing import NamedTuple

from ..errors import PoliaError
from .cells import stated_size
from .images import Size
from .rows import Box, Row, all_boxes, box_text, is_proper

FORMATS = {
    "xyxy": "[x_min, y_min, x_max, y_max]",
    "xywh": "[x_min, y_min, width, height]",
    "cxcywh": "[x_centre, y_centre, width, height]",
    "yxyx": "[y_min, x_min, y_max, x_max]",
}
SCALES = {"pixels": "pixels", "1": "fractions", "100": "percent", "1000": "thousandths (0-1000)"}
_OTHER_NAMES = {"corners": "xyxy", "centre": "cxcywh", "center": "cxcywh", "yfirst": "yxyx"}
_CLIPPED_PIXELS, _CLIPPED_SHARE = 5, 0.01  # a box is clipped if it overshoots by no more than the larger of these


class BoxConvention(NamedTuple):
    """What is None was not stated, and is read as xyxy or pixels."""

    format: str | None = None
    scale: str | None = None

    @classmethod
    def named(cls, box_format: str | None, box_scale: str | int | None) -> "BoxConvention":
        order = None if box_format is None else re.sub("[-_ ]", "", str(box_format).lower())
        order, scale = order and _OTHER_NAMES.get(order, order), None if box_scale is None else str(box_scale).lower()
        if order not in (None, *FORMATS):
            raise PoliaError(f"box_format must be one of {', '.join(FORMATS)}, not {box_format!r:.60}")
        if scale not in (None, *SCALES):
            raise PoliaError(f"box_scale must be one of {', '.join(SCALES)}, not {box_scale!r:.60}")
        return cls(order, scale)

    @property
    def full_side(self) -> int | None:
        """The number that stands for the image's whole width or height. Pixels have none."""
        return None if self.scale is None or self.scale == "pixels" else int(self.scale)

    def __str__(self) -> str:
        return f"{FORMATS[self.format or 'xyxy']} in {SCALES[self.scale or 'pixels']}"

    def corners(self, box: Box, size: Size) -> Box:
        """In pixels."""
        x, y, third, fourth = box
        if self.format == "xywh":
            box = x, y, x + third, y + fourth
        elif self.format == "cxcywh":
            box = x - third / 2, y - fourth / 2, x + third / 2, y + fourth / 2
        elif self.format == "yxyx":
            box = y, x, fourth, third
        if full := self.full_side:
            left, top, right, bottom = (round(edge * size[i % 2] / full, 6) for i, edge in enumerate(box))
            return left, top, right, bottom
        return box

    def fault(self, boxes: tuple[Box, ...], size: Size) -> str | None:
        """Why one row's boxes cannot be in this convention."""
        if self.scale != "1" and max(map(max, boxes)) <= 1 < min(size):
            return f"box {box_text(boxes[0])} looks like fractions of the image, which --box_scale 1 reads"
        for written in boxes:
            box = self.corners(written, size)
            if not is_proper(box):
                return f"box {box_text(written)} is inverted or empty as {self}; see --box_format"
            inside = _clip(box, size)
            if inside != box and not (is_proper(inside) and _is_near(box, inside, size)):
                return (
                    f"box {box_text(written)} lies outside the {size[0]} x {size[1]} image as {self}; see --box_scale"
                )
        return None


_PIXEL_CORNERS = BoxConvention()


def fit_to_image(row: Row, size: Size, convention: BoxConvention = _PIXEL_CORNERS) -> Row:
    """The row, which has boxes, with them as clipped pixel corners. `size` is that of its first image, as displayed."""
    if not convention.full_side and (stated := stated_size(row, size)) != size:
        raise PoliaError(f"the boxes are for a {stated[0]:g} x {stated[1]:g} image, but it is {size[0]} x {size[1]}")
    if fault := convention.fault(all_boxes(row), size):
        raise PoliaError(fault)
    boxes = tuple(_clip(convention.corners(box, size), size) for box in row.boxes)
    if row.answer_box is None:
        return row if boxes == row.boxes else replace(row, boxes=boxes)
    answer_box = _clip(convention.corners(row.answer_box, size), size)
    return replace(row, boxes=boxes, answer=box_text(answer_box), answer_box=answer_box)


def count_clipped(row: Row, size: Size, convention: BoxConvention) -> int:
    """How many boxes `fit_to_image` clips."""
    corners = (convention.corners(box, size) for box in all_boxes(row))
    return sum(_clip(box, size) != box for box in corners)


def _clip(box: Box, size: Size) -> Box:
    # Tools differ by one on where the last pixel ends. Such a box stays, also since saved runs know their rows by it.
    if min(box) >= -1 and box[2] <= size[0] + 1 and box[3] <= size[1] + 1:
        return box
    return max(box[0], 0.0), max(box[1], 0.0), min(box[2], float(size[0])), min(box[3], float(size[1]))


def _is_near(box: Box, clipped: Box, size: Size) -> bool:
    return all(abs(box[i] - clipped[i]) <= max(_CLIPPED_PIXELS, _CLIPPED_SHARE * size[i % 2]) for i in range(4))
