"""Draws boxes on an image, and lays pictures out as one sheet."""

import textwrap
from collections.abc import Collection, Sequence
from itertools import zip_longest
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from ..errors import PoliaError
from ..files import writing
from .images import IMAGE_SUFFIXES, ImageSource
from .rows import Box, is_proper

_COLOUR = "magenta"
_MARGIN = 10
_CAPTION = 36
_PIXELS_PER_CHARACTER = 6.6


def with_boxes(
    image: Image.Image, boxes: Sequence[Box], labels: Sequence[str] = (), side: int | None = None
) -> Image.Image:
    """A copy, scaled so that its longer edge is `side` if that is given."""
    drawn = image.resize([max(1, own * side // max(image.size)) for own in image.size]) if side else image.copy()
    canvas, width = ImageDraw.Draw(drawn), max(2, max(drawn.size) // 200)
    font = ImageFont.load_default(6 * width)
    for box, label in zip_longest(boxes, labels):
        corners = [min(max(edge / image.size[i % 2], 0), 1) * (drawn.size[i % 2] - 1) for i, edge in enumerate(box)]
        if is_proper(box):
            canvas.rectangle(corners, outline=_COLOUR, width=width)
            place = corners[0] + 2 * width, corners[1] + width
            canvas.text(place, " ".join((label or "").split())[:40], "white", font, stroke_width=1, stroke_fill="black")
    return drawn


def contact_sheet(cells: Sequence[tuple[Sequence[Image.Image], str]], side: int, columns: int) -> Image.Image:
    """Each cell is pictures of at most `side` pixels, and a caption."""
    pictures = max(1, *(len(images) for images, _ in cells))
    width, height = pictures * (side + _MARGIN) + _MARGIN, side + _CAPTION + 2 * _MARGIN
    sheet = Image.new("RGB", (min(len(cells), columns) * width, -(-len(cells) // columns) * height), "white")
    canvas, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for number, (images, caption) in enumerate(cells):
        x, y = number % columns * width + _MARGIN, number // columns * height + _MARGIN
        for index, image in enumerate(images):
            sheet.paste(image, (x + index * (side + _MARGIN // 2), y))
        lines = textwrap.fill(
            caption[:300], int((width - 2 * _MARGIN) / _PIXELS_PER_CHARACTER), max_lines=2, placeholder="..."
        )
        canvas.text((x, y + side + 4), lines, "black", font)
    return sheet


def check_output(path: Path, inputs: Collection[ImageSource]) -> None:
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        raise PoliaError(f"{path} must end in .png, .jpg or another image's extension")
    if path.exists() and any(isinstance(image, Path) and image.exists() and image.samefile(path) for image in inputs):
        raise PoliaError(f"{path} is one of the input images, and would be overwritten")


def save_picture(picture: Image.Image, path: Path) -> None:
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path, quality=90)
