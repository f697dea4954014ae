"""Shrinks an image and its boxes to what a page stores."""

import base64
import io
from collections.abc import Sequence

from PIL import Image

from ..data.rows import Box
from .samples import Corners, Picture

_LONGEST_SIDE = 448
_LONGEST_LOSSLESS_SIDE = 128  # the page enlarges such a picture, and JPEG's blur would show


def make_picture(caption: str, image: Image.Image, true_boxes: Sequence[Box] = ()) -> Picture:
    scale, encoded = min(_LONGEST_SIDE / max(image.size), 1), io.BytesIO()
    small = image.resize([max(round(side * scale), 1) for side in image.size])  # `thumbnail` can leave a side of 0
    encoding = "png" if max(small.size) <= _LONGEST_LOSSLESS_SIDE else "jpeg"
    small.save(encoded, encoding)
    boxes = [corners(box, image.size) for box in true_boxes]
    return Picture(caption, *image.size, encoding, base64.b64encode(encoded.getvalue()).decode(), boxes)


def corners(box: Box, size: tuple[int, int]) -> Corners:
    """A model may write any number, but an edge that is far outside the image need only stay outside."""
    return [round(min(max(edge, -size[i % 2]), 2 * size[i % 2]), 2) for i, edge in enumerate(box)]
