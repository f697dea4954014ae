"""One picture from which to judge proposed crops at a glance."""

import random
import textwrap
from collections.abc import Callable, Sequence

from PIL import Image, ImageDraw, ImageFont

from polia.data.images import load_image
from polia.data.rows import Row

from .views import evidence_region, make_views

MAX_ROWS_SHOWN = 60
_COLUMNS = 4
_SIDE = 180
_MARGIN = 10
_CAPTION = 36


def draw_contact_sheet(indices: Sequence[int], row_at: Callable[[int], Row]) -> Image.Image:
    """Evenly spaced rows, each as its image with the evidence outlined, the crop, its line number and its question."""
    count = min(len(indices), MAX_ROWS_SHOWN)
    width, height = 2 * _SIDE + 3 * _MARGIN, _SIDE + _CAPTION + 2 * _MARGIN
    sheet = Image.new("RGB", (min(count, _COLUMNS) * width, -(-count // _COLUMNS) * height), "white")
    canvas, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for cell in range(count):
        line = cell * len(indices) // count
        row = row_at(indices[line])
        x, y = cell % _COLUMNS * width + _MARGIN, cell // _COLUMNS * height + _MARGIN
        image = load_image(row.images[0])
        small = _fitted(image)
        if row.boxes:
            region = evidence_region(row.boxes, image.size)
            corners = [edge * small.size[i % 2] / image.size[i % 2] for i, edge in enumerate(region)]
            ImageDraw.Draw(small).rectangle(corners, outline="magenta", width=2)
        sheet.paste(small, (x, y))
        sheet.paste(_fitted(make_views(row, None, random.Random())[0]), (x + _SIDE + _MARGIN // 2, y))
        caption = textwrap.fill(f"{line + 1}. {row.question[:200]}", 56, max_lines=2, placeholder="...")
        canvas.text((x, y + _SIDE + 4), caption, "black", font)
    return sheet


def _fitted(image: Image.Image) -> Image.Image:
    return image.resize([max(1, side * _SIDE // max(image.size)) for side in image.size])
