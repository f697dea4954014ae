"""The two crops that the teacher is shown: the evidence, and something else of the same size."""

import math
import random
from collections.abc import Sequence

from PIL import Image

from polia.data.images import Size, checked_size, load_image
from polia.data.rows import Box, Row
from polia.errors import PoliaError

Region = tuple[int, int, int, int]  # left, top, right, bottom, in whole pixels


def check_views(row: Row, negative: str | None) -> None:
    """Raises PoliaError where `make_views` could not make them."""
    if row.positive_crop is None and not row.boxes:
        raise PoliaError("missing field 'boxes' or 'positive_crop'; `vzero prepare` can propose boxes")
    if negative not in (None, "black") and row.negative_crop is None and not row.boxes:
        raise PoliaError(f"a {negative} negative must avoid the evidence, so it needs 'boxes'; or give 'negative_crop'")


def crop_size(row: Row, sizes: Sequence[Size]) -> Size:
    """Of both views. `sizes` are those of the row's images."""
    return _size(evidence_region(row.boxes, sizes[0])) if row.positive_crop is None else checked_size(row.positive_crop)


def make_views(row: Row, negative: str | None, rng: random.Random) -> list[Image.Image]:
    """The positive crop, and the negative one unless `negative` is None."""
    image = load_image(row.images[0]) if row.boxes else None
    target = evidence_region(row.boxes, image.size) if image else None
    if row.positive_crop is not None:
        positive = load_image(row.positive_crop)
    else:
        assert image is not None
        positive = image.crop(target)
    if negative is None:
        return [positive]
    wrong = None
    if row.negative_crop is not None:
        wrong = load_image(row.negative_crop)
    elif negative != "black" and image and target:
        wrong = (_downsampled if negative == "downsampled" else _nearby)(image, target, rng)
    return [positive, wrong.resize(positive.size) if wrong else Image.new("RGB", positive.size)]


def evidence_region(boxes: Sequence[Box], size: Size) -> Region:
    """The smallest region around the boxes, within the image and at least a pixel each way."""
    left, top = (min(max(math.floor(min(box[i] for box in boxes)), 0), size[i] - 1) for i in (0, 1))
    right, bottom = (min(math.ceil(max(box[i + 2] for box in boxes)), size[i]) for i in (0, 1))
    return left, top, max(right, left + 1), max(bottom, top + 1)


def _downsampled(image: Image.Image, target: Region, rng: random.Random) -> Image.Image | None:
    """A region of the target's size, drawn at random from the halved image, outside the target."""
    width, height = _size(target)
    halved = image.reduce(2)
    # Rounded outwards: a halved pixel that holds any of the target counts as target.
    outside = _strips_around((target[0] // 2, target[1] // 2, -(-target[2] // 2), -(-target[3] // 2)), halved.size)
    places = [max(_size(strip)[0] - width + 1, 0) * max(_size(strip)[1] - height + 1, 0) for strip in outside]
    if not any(places):
        return _largest(halved, outside)
    left, top, right, bottom = rng.choices(outside, places)[0]
    x, y = rng.randint(left, right - width), rng.randint(top, bottom - height)
    return halved.crop((x, y, x + width, y + height))


def _nearby(image: Image.Image, target: Region, rng: random.Random) -> Image.Image | None:
    """The target, moved just off itself by the shortest way that stays in the image."""
    width, height = _size(target)
    moves = [(-width, 0), (width, 0), (0, -height), (0, height)]
    rng.shuffle(moves)
    for dx, dy in sorted(moves, key=lambda move: abs(sum(move))):
        left, top = target[0] + dx, target[1] + dy
        if 0 <= left <= image.width - width and 0 <= top <= image.height - height:
            return image.crop((left, top, left + width, top + height))
    return _largest(image, _strips_around(target, image.size))


def _strips_around(target: Region, size: Size) -> list[Region]:
    """Any region that avoids the target lies within one of these four."""
    (left, top, right, bottom), (width, height) = target, size
    return [(0, 0, left, height), (right, 0, width, height), (0, 0, width, top), (0, bottom, width, height)]


def _largest(image: Image.Image, strips: list[Region]) -> Image.Image | None:
    strip = max(strips, key=lambda strip: math.prod(_size(strip)))
    return image.crop(strip) if all(_size(strip)) else None


def _size(region: Region) -> Size:
    return region[2] - region[0], region[3] - region[1]
