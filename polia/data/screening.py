"""Checks every row before training starts, and sets some aside for evaluation."""

import logging
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from tqdm.auto import tqdm

from ..errors import PoliaError
from .images import ImageSource, Size, image_digest, load_image
from .rows import Row, check_against_image
from .sources import Rows

logger = logging.getLogger(__name__)

MAX_HELD_OUT_ROWS = 256
_ROWS_PER_TASK = 64
_THREADS = 8


def screen(
    rows: Rows, check: Callable[[Row, list[Size]], None], *, skip_bad: bool, progress: bool
) -> tuple[Rows, list[str]]:
    """The good rows, and a line on each skipped one. `check` raises PoliaError for a row that it cannot use."""
    good, faults = [], []
    opened = tqdm(_open_all(rows), "Checking rows", len(rows), leave=False, disable=not progress, delay=1)
    for index, outcome in enumerate(opened):
        try:
            if isinstance(outcome, PoliaError):
                raise outcome
            check(*outcome)
            good.append(index)
        except PoliaError as error:
            faults.append(f"{rows.where(index)}: {error}")
            if not skip_bad:
                raise PoliaError(faults[0]) from None
    if not good:
        raise PoliaError(f"no row can be used; the first: {faults[0]}")
    if faults:
        logger.warning("Skipped %d of %d rows:\n%s", len(faults), len(rows), "\n".join(faults[:10]))
    return rows.select(good), faults


def _open_all(rows: Rows) -> Iterator[tuple[Row, list[Size]] | PoliaError]:
    size_of_file = cache(lambda path: load_image(path).size)

    def open_row(index: int) -> tuple[Row, list[Size]] | PoliaError:
        try:
            row = rows[index]
            sizes = [size_of_file(one) if isinstance(one, Path) else load_image(one).size for one in row.images]
            for crop in (row.positive_crop, row.negative_crop):
                if crop is not None:
                    load_image(crop)
            if sizes:
                check_against_image(row, sizes[0])
            return row, sizes
        except PoliaError as error:
            return error

    # A few rows at a time, so that an early fault is reported at once and embedded images do not pile up.
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(rows), _ROWS_PER_TASK):
            yield from pool.map(open_row, range(start, min(start + _ROWS_PER_TASK, len(rows))))


def hold_out(rows: Rows, share: float) -> tuple[Rows, Rows]:
    """Splits into training and evaluation rows. Rows with the same first image stay on one side.

    The split ignores the run's seed, so a warm start and the run after it set the same rows aside.
    """
    wanted = min(int(len(rows) * share), MAX_HELD_OUT_ROWS)
    by_image: dict[Hashable, list[int]] = defaultdict(list)
    for index in range(len(rows) if wanted else 0):
        row = rows[index]
        by_image[_identity(row.images[0]) if row.images else row.question].append(index)
    held: set[int] = set()
    for members in random.Random(0).sample(list(by_image.values()), len(by_image)):
        if len(held) < wanted and len(held) + len(members) <= len(rows) // 2:
            held.update(members)
    return rows.select(index for index in range(len(rows)) if index not in held), rows.select(sorted(held))


def _identity(image: ImageSource) -> Hashable:
    return image if isinstance(image, Path) else image_digest(image)
