"""Checks every row before training starts."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from ..errors import PoliaError
from .fingerprint import row_fingerprint
from .images import ImageSource, Size, checked_size
from .rows import Row, check_against_image
from .sources import Rows

logger = logging.getLogger(__name__)

_ROWS_PER_TASK = 8
_THREADS = 8

_Opened = tuple[Row, Any, Any] | PoliaError  # a row, its images' sizes, and its fingerprint


class Screened(NamedTuple):
    rows: Rows  # the good ones
    faults: list[str]  # a line on each skipped one
    sizes: list[list[Size] | None]  # of each row's images, the skipped rows' being None
    fingerprints: list[Any]  # likewise; kept so that the split need not read the images again


def screen(rows: Rows, check: Callable[[Row, list[Size]], None], *, skip_bad: bool, progress: bool) -> Screened:
    """`check` raises PoliaError for a row that it cannot use."""
    faults, all_sizes, fingerprints = [], [], []
    with tqdm(_open_all(rows), "Checking rows", len(rows), leave=False, disable=not progress, delay=1) as opened:
        for index, outcome in enumerate(opened):
            try:
                if isinstance(outcome, PoliaError):
                    raise outcome
                row, sizes, fingerprint = outcome
                check(row, sizes)
            except PoliaError as error:
                sizes, fingerprint = None, None
                faults.append(f"{rows.where(index)}: {error}")
                if not skip_bad:
                    raise PoliaError(faults[0]) from None
            all_sizes.append(sizes)
            fingerprints.append(fingerprint)
    if len(faults) == len(rows):
        raise PoliaError(f"no row can be used; the first: {faults[0]}")
    if faults:
        logger.warning("Skipped %d of %d rows:\n%s", len(faults), len(rows), "\n".join(faults[:10]))
    good = rows.select(index for index, sizes in enumerate(all_sizes) if sizes is not None)
    return Screened(good, faults, all_sizes, fingerprints)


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
            return row, sizes, row_fingerprint(row)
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
