"""Checks every row before training starts, and sets some aside for evaluation."""

import logging
import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tqdm.auto import tqdm

from ..errors import PoliaError
from .images import ImageSource, Size, checked_size, image_digest
from .rows import Row, check_against_image
from .sources import Rows

logger = logging.getLogger(__name__)

MAX_HELD_OUT_ROWS = 256
_ROWS_PER_TASK = 8
_THREADS = 8

_Opened = tuple[Row, list[Size], Hashable] | PoliaError  # a row, its images' sizes, and its subject


class _Screened(Rows):
    """Remembers each row's subject, so that `hold_out` need not read the rows and their images again."""

    def __init__(self, rows: Rows, subjects: list[Hashable]) -> None:
        super().__init__(rows._entries, rows._unread)
        self.subjects = subjects


def screen(
    rows: Rows, check: Callable[[Row, list[Size]], None], *, skip_bad: bool, progress: bool
) -> tuple[Rows, list[str]]:
    """The good rows, and a line on each skipped one. `check` raises PoliaError for a row that it cannot use."""
    good, subjects, faults = [], [], []
    with tqdm(_open_all(rows), "Checking rows", len(rows), leave=False, disable=not progress, delay=1) as opened:
        for index, outcome in enumerate(opened):
            try:
                if isinstance(outcome, PoliaError):
                    raise outcome
                row, sizes, subject = outcome
                check(row, sizes)
                good.append(index)
                subjects.append(subject)
            except PoliaError as error:
                faults.append(f"{rows.where(index)}: {error}")
                if not skip_bad:
                    raise PoliaError(faults[0]) from None
    if not good:
        raise PoliaError(f"no row can be used; the first: {faults[0]}")
    if faults:
        logger.warning("Skipped %d of %d rows:\n%s", len(faults), len(rows), "\n".join(faults[:10]))
    return _Screened(rows.select(good), subjects), faults


def _open_all(rows: Rows) -> Iterator[_Opened]:
    file_sizes: dict[str, Size] = {}

    def size_of(image: ImageSource) -> Size:
        if not isinstance(image, Path):
            return checked_size(image)
        if (name := str(image)) not in file_sizes:
            file_sizes[name] = checked_size(image)
        return file_sizes[name]

    def open_row(index: int) -> _Opened:
        try:
            row = rows[index]
            sizes = [size_of(image) for image in row.images]
            for crop in (row.positive_crop, row.negative_crop):
                if crop is not None:
                    size_of(crop)
            if sizes:
                check_against_image(row, sizes[0])
            return row, sizes, _subject(row)
        except PoliaError as error:
            return error

    def open_some(start: int) -> list[_Opened]:
        return [open_row(index) for index in range(start, min(start + _ROWS_PER_TASK, len(rows)))]

    # A few rows at a time, so that an early fault is reported at once and embedded images do not pile up.
    starts = range(0, len(rows), _ROWS_PER_TASK)
    with ThreadPoolExecutor(_THREADS) as pool:
        for first in range(0, len(starts), _THREADS):
            for opened in list(pool.map(open_some, starts[first : first + _THREADS])):
                yield from opened


def hold_out(rows: Rows, share: float) -> tuple[Rows, Rows]:
    """Splits into training and evaluation rows. Rows with the same first image stay on one side.

    The split ignores the run's seed, so a warm start and the run after it set the same rows aside.
    """
    wanted = min(int(len(rows) * share), MAX_HELD_OUT_ROWS)
    if not wanted:
        return rows, rows.select([])
    subjects = rows.subjects if isinstance(rows, _Screened) else [_subject(row) for row in rows]
    counts, held, taken = Counter(subjects), set(), 0
    for subject in random.Random(0).sample(list(counts), len(counts)):
        if taken < wanted and taken + counts[subject] <= len(rows) // 2:
            held.add(subject)
            taken += counts[subject]
    return (
        rows.select(index for index, subject in enumerate(subjects) if subject not in held),
        rows.select(index for index, subject in enumerate(subjects) if subject in held),
    )


def _subject(row: Row) -> Hashable:
    """What the row asks about: its first image, or with none, the question itself."""
    if not row.images:
        return (row.question,)
    return str(row.images[0]) if isinstance(row.images[0], Path) else image_digest(row.images[0])
