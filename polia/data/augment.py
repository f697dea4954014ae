"""Varies a training row's image, moves its boxes with it, and keeps its answer true."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from random import Random

import torch
from PIL import Image, ImageStat
from torchvision.transforms.v2 import functional
from torchvision.tv_tensors import BoundingBoxes

from .images import load_image
from .rows import Row, all_boxes, box_text

_SIDES = (0.7, 1.4)  # of the window that `move` shows, as shares of the image's
_ASPECT = 1.15
_NUMBERS = r"\d\s*,\s*\d"  # a point or a box, written in the text
# Text that a change could make false. Letters beyond ASCII may spell any of it.
_SIDEWAYS = (
    r"left|right|east|west|clock|\btime\b|mirror|direction|facing|order|\bread|writ|\btext|\bword|letter|\bsays?\b|"
    r"(?:what|which) number|digit|\bnamed?\b|brand|\bsigns?\b|\b(?:first|second|third|last)\b|"
    r"izquierd|derech|gauche|droit|links|rechts|sinistr|destr|esquerd|direit"
)
_IN_FRAME = (
    r"(?<!furthest )\b(?:left|right)\b(?! of (?!(?:the|this) (?:image|picture|photo|frame|scene)))|"
    r"\b(?:top|bottom|upper|lower|half|corner|edge|side|border)s?\b|cent(?:re|er)|middle|quadrant|pixel|percent|\bsize\b|background"
)
_LIGHT = r"bright|dark|light|dim\b|contrast|expos|shade|satura|\bday|night"

type Transform = Callable[[Image.Image, BoundingBoxes, Row, Random], tuple[Image.Image, BoundingBoxes]]


def _flip(image: Image.Image, boxes: BoundingBoxes, row: Row, rng: Random) -> tuple[Image.Image, BoundingBoxes]:
    if rng.random() >= 0.5:
        return image, boxes
    return functional.horizontal_flip(image), functional.horizontal_flip(boxes)


def _move(image: Image.Image, boxes: BoundingBoxes, row: Row, rng: Random) -> tuple[Image.Image, BoundingBoxes]:
    """Zooms and shifts. All labelled objects stay in view; where those are not known, the whole image does."""
    kept, side, aspect = row.scene or (0, 0, 1, 1), rng.uniform(*_SIDES), _ASPECT ** rng.uniform(-1, 1)
    window = []
    for axis, share in enumerate((side * aspect, side / aspect)):
        low, high = int(kept[axis] * image.size[axis]), math.ceil(kept[axis + 2] * image.size[axis])
        length = max(round(share * image.size[axis]), high - low)
        window.append((rng.randint(high - length, low), length))
    (left, width), (top, height) = window
    margins = [max(x, 0) for x in (-left, -top, left + width - image.width, top + height - image.height)]
    fill = tuple(map(round, ImageStat.Stat(image).mean))
    moved = (functional.pad(image, margins, fill), functional.pad(boxes, margins))
    image, boxes = (functional.crop(x, top + margins[1], left + margins[0], height, width) for x in moved)
    return image, boxes


def _colour(image: Image.Image, boxes: BoundingBoxes, row: Row, rng: Random) -> tuple[Image.Image, BoundingBoxes]:
    """No hue changes, so red stays red."""
    for adjust in (functional.adjust_brightness, functional.adjust_contrast, functional.adjust_saturation):
        image = adjust(image, rng.uniform(0.75, 1.25))
    return image, boxes


# In the order in which they apply, each with the words that rule it out for a row.
AUGMENTATIONS: dict[str, tuple[Transform, str]] = {
    "colour": (_colour, _LIGHT),
    "move": (_move, f"{_IN_FRAME}|{_NUMBERS}"),
    "flip": (_flip, f"{_SIDEWAYS}|{_NUMBERS}"),
}


def usable(row: Row, names: Collection[str]) -> list[str]:
    """Those of `names` that cannot make this row false."""
    if len(row.images) != 1 or row.positive_crop is not None or row.negative_crop is not None:
        return []
    texts = [*(turn.text for turn in row.chat), *(() if row.answer_box else row.answers), *row.labels]
    text = " ".join([*texts, row.completion or ""])
    if any(character.isalpha() and not character.isascii() for character in text):
        return []
    return [name for name, (_, words) in AUGMENTATIONS.items() if name in names and not re.search(words, text, re.I)]


def augmented(row: Row, names: Collection[str], seed: str) -> Row:
    """Rows with one image and one `seed` get one variant of it, so a frozen tower encodes that once."""
    if not (names := usable(row, names)):
        return row
    image, written = load_image(row.images[0]), all_boxes(row)
    corners = torch.tensor(written, dtype=torch.float64).view(-1, 4)
    boxes = BoundingBoxes(corners, format="XYXY", canvas_size=image.size[::-1])
    for name in names:
        image, boxes = AUGMENTATIONS[name][0](image, boxes, row, Random(f"{name} {seed}"))
    moved = dict(zip(written, map(tuple, boxes.tolist()), strict=True))
    row = replace(row, images=(image,), boxes=tuple(moved[box] for box in row.boxes), scene=None)
    return replace(row, answer_box=(box := moved[row.answer_box]), answer=box_text(box)) if row.answer_box else row
