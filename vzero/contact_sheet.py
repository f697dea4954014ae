"""One picture from which to judge proposed crops at a glance."""

import random
from collections.abc import Callable, Sequence

from PIL import Image

from polia.data.drawing import contact_sheet, with_boxes
from polia.data.images import load_image
from polia.data.rows import Row

from .views import evidence_region, make_views

MAX_ROWS_SHOWN = 60
_SIDE = 180


def draw_contact_sheet(indices: Sequence[int], row_at: Callable[[int], Row]) -> Image.Image:
    """Evenly spaced rows, each as its image with the evidence outlined, the crop, its line number and its question."""
    count, cells = min(len(indices), MAX_ROWS_SHOWN), []
    for line in (cell * len(indices) // count for cell in range(count)):
        row = row_at(indices[line])
        image, (crop,) = load_image(row.images[0]), make_views(row, None, random.Random())
        regions = [evidence_region(row.boxes, image.size)] if row.boxes else []
        pictures = [with_boxes(image, regions, side=_SIDE), with_boxes(crop, [], side=_SIDE)]
        cells.append((pictures, f"{line + 1}. {row.question}"))
    return contact_sheet(cells, _SIDE, columns=4)
