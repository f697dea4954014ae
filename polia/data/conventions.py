"""Notices a source whose boxes, taken together, fit another convention better than the one they are read in.

Each convention gets a score that is roughly the log-likelihood of the boxes under it.
"""

import math
import random
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import product

from ..errors import PoliaError
from .boxes import FORMATS, SCALES, BoxConvention
from .cells import stated_size
from .images import ImageSource, Size
from .rows import Box, all_boxes
from .table import Table

_CHECKED_ROWS, _OTHER_ROWS = 500, 200  # the most that are looked at; the others' images must first be opened
_MISFIT = -6  # a row's score where its boxes are inverted or outside its image
_LEAD, _LEAD_PER_ROW = 12, 0.05  # what another convention must win by: three misfits, and 1% of a large file
_USED_SIDE = 0.8  # objects may well keep out of an image's last fifth

_Sample = tuple[tuple[Box, ...], Size]  # a row's boxes as written, and its image's size


def refuse_other_convention(table: Table, unread: Collection[str], size_of: Callable[[ImageSource], Size]) -> None:
    given = table.convention
    if given.format and given.scale:
        return
    samples = _samples(table, unread, size_of)
    current = BoxConvention(given.format or "xyxy", given.scale or "pixels")
    fitting = {sample for sample in samples if not current.fault(*sample)}
    to_beat = _score(current, samples, fitting) + _LEAD + _LEAD_PER_ROW * len(samples)
    scores = {}
    for other in map(BoxConvention._make, product(FORMATS, SCALES)):
        fits = _rows_that_fit(other, samples, fitting)
        if fits and (other.scale == current.scale or _spans_images(other, fits)):
            scores[other] = _score(other, samples, fits)
    # Numbers alone cannot tell every pair apart, such as x first from y first in thousandths.
    to_beat = max(to_beat, max(scores.values(), default=0) + _MISFIT)
    best = [
        other
        for other in sorted(scores, key=lambda other: -scores[other])
        if scores[other] > to_beat and given.format in (None, other.format) and given.scale in (None, other.scale)
    ]
    if not best:
        return
    sign = f"{len(samples) - len(fitting)} of {len(samples)} rows looked at do not fit their image"
    sign = sign if len(fitting) < len(samples) else "they all keep to the top left of their images"
    advice = "; or ".join(f"{_flags(other, current)} for {other}" for other in best)
    raise PoliaError(
        f"{table.name}: the boxes do not look like {current}, since {sign}. Give {advice}. "
        f"If they are right as they are, give {_flags(current, given)}"
    )


def _samples(table: Table, unread: Collection[str], size_of: Callable[[ImageSource], Size]) -> set[_Sample]:
    """From the whole source, though the check may have stopped early or covered a part. Repeats prove nothing more."""
    rng, samples = random.Random(0), set()
    checked = rng.sample(sorted(table.sizes), min(len(table.sizes), _CHECKED_ROWS))
    for number in {*checked, *rng.sample(range(len(table.records)), min(len(table.records), _OTHER_ROWS))}:
        with suppress(PoliaError):  # the check itself reports these
            row = table.as_written(number, unread)
            if row.boxes:
                size = table.sizes.get(number) or size_of(row.images[0])
                # A resized image explains its misfits by itself.
                if stated_size(row, size) == size:
                    samples.add((all_boxes(row), size))
    return samples


def _rows_that_fit(other: BoxConvention, samples: set[_Sample], fitting: set[_Sample]) -> set[_Sample]:
    """No rows, unless nearly all do: it may spoil 2% that fit now, and miss 20% in all."""
    misfits, spoiled = set(), 0
    for sample in samples:
        if other.fault(*sample):
            misfits.add(sample)
            spoiled += sample in fitting
            if spoiled > 0.02 * len(samples) or len(misfits) > 0.2 * len(samples):
                return set()
    return samples - misfits


def _spans_images(convention: BoxConvention, fits: set[_Sample]) -> bool:
    """Small numbers fit any larger scale, so it counts only if some box then passes the middle on each axis."""
    corners = [(convention.corners(box, size), size) for boxes, size in fits for box in boxes]
    return all(any(box[2 + axis] > size[axis] / 2 for box, size in corners) for axis in (0, 1))


def _score(convention: BoxConvention, samples: set[_Sample], fits: set[_Sample]) -> float:
    full = convention.full_side
    return _MISFIT * (len(samples) - len(fits)) + (math.fsum(_odds(size, full) for _, size in fits) if full else 0)


def _odds(size: Size, full_side: int) -> float:
    """The log of how much likelier a box that fits is on this scale than in pixels; bounded, so no one row decides."""
    ratios = (side / full_side for side in size)
    odds = sum(math.log(ratio) if ratio < 1 else 2 * math.log(max(ratio * _USED_SIDE, 1)) for ratio in ratios)
    return min(max(odds, -1.5), 3)


def _flags(wanted: BoxConvention, current: BoxConvention) -> str:
    changed = zip(BoxConvention._fields, wanted, current, strict=True)
    return " ".join(f"--box_{name} {value}" for name, value, now in changed if value != now)
