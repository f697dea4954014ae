"""Checks every row before training starts."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from tqdm.auto import tqdm

from ..errors import PoliaError
from .boxes import count_clipped, fit_to_image
from .columns import unread_columns
from .conventions import refuse_other_convention
from .fingerprint import file_digest, row_fingerprint
from .images import ImageSource, Size, checked_size
from .rows import Row
from .sources import Rows
from .table import Table

logger = logging.getLogger(__name__)

_ROWS_PER_TASK = 8
_THREADS = 8


class _Opened(NamedTuple):
    row: Row
    sizes: list[Size]
    fingerprint: tuple[str, str]
    clipped_boxes: int


class Screened(NamedTuple):
    rows: Rows  # the good ones
    faults: list[str]  # a line on each skipped one
    sizes: list[list[Size] | None]  # of each row's images, the skipped rows' being None
    fingerprints: list[Any]  # likewise; kept so that the split need not read the images again


def screen(rows: Rows, check: Callable[[Row, list[Size]], object], *, skip_bad: bool, progress: bool) -> Screened:
    """`check` raises PoliaError for a row that it cannot use."""
    faults, all_sizes, fingerprints = [], [], []
    files, clipped = _Files(), Counter[Table]()
    columns: dict[Table, set[str]] = defaultdict(set)
    with tqdm(_open_all(rows, files), "Checking rows", len(rows), leave=False, disable=not progress, delay=1) as opened:
        for index, outcome in enumerate(opened):
            table, _, unread = rows.origin(index)
            extra = columns[table]
            try:
                if isinstance(outcome, PoliaError):
                    raise outcome
                row, sizes, fingerprint, clipped_boxes = outcome
                check(row, sizes)
                clipped[table] += clipped_boxes
                extra.update(unread_columns(row))
            except PoliaError as error:
                sizes, fingerprint = None, None
                faults.append(f"{rows.where(index)}: {error}")
                if not skip_bad:
                    refuse_other_convention(table, unread, files.size)
                    raise PoliaError(f"{faults[0]} (--skip_bad_rows skips such rows)") from None
            all_sizes.append(sizes)
            fingerprints.append(fingerprint)
    for table, extra in columns.items():
        if table.sizes:
            refuse_other_convention(table, unread, files.size)
        if names := ", ".join(sorted(extra - table.used_columns)):
            logger.warning("%s: nothing built in reads these columns, which stay in row.extra: %s.", table.name, names)
        if clipped[table]:
            logger.warning("%s: clipped %d boxes that overshoot their image a little.", table.name, clipped[table])
    if len(faults) == len(rows):
        raise PoliaError(f"no row can be used; the first: {faults[0]}")
    if faults:
        logger.warning("Skipped %d of %d rows:\n%s", len(faults), len(rows), "\n".join(faults[:10]))
    good = rows.select(index for index, sizes in enumerate(all_sizes) if sizes is not None)
    return Screened(good, faults, all_sizes, fingerprints)


class _Files:
    """Decodes and hashes each image file once, however many rows and threads ask for it."""

    def __init__(self) -> None:
        self._sizes: dict[str, Size] = {}
        self._digests: dict[str, str] = {}
        self._locks = [Lock() for _ in range(_THREADS**2)]  # shared among the files, which may be millions

    def size(self, image: ImageSource) -> Size:
        return self._once(image, checked_size, self._sizes) if isinstance(image, Path) else checked_size(image)

    def digest(self, image: Path) -> str:
        return self._once(image, file_digest, self._digests)

    def _once[Value](self, image: Path, read: Callable[[Path], Value], known: dict[str, Value]) -> Value:
        if (name := str(image)) not in known:
            with self._locks[hash(name) % len(self._locks)]:
                if name not in known:
                    known[name] = read(image)
        return known[name]


def _open_all(rows: Rows, files: _Files) -> Iterator[_Opened | PoliaError]:
    def open_row(index: int) -> _Opened | PoliaError:
        table, number, unread = rows.origin(index)
        try:
            row = table.as_written(number, unread)
            sizes = [files.size(image) for image in row.images]
            for crop in (row.positive_crop, row.negative_crop):
                if crop is not None:
                    files.size(crop)
            clipped = 0
            if row.boxes:
                table.sizes[number] = sizes[0]
                clipped = count_clipped(row, sizes[0], table.convention)
                row = fit_to_image(row, sizes[0], table.convention)
            return _Opened(row, sizes, row_fingerprint(row, files.digest), clipped)
        except PoliaError as error:
            return error

    def open_some(start: int) -> list[_Opened | PoliaError]:
        return [open_row(index) for index in range(start, min(start + _ROWS_PER_TASK, len(rows)))]

    # A few rows at a time, so that an early fault is reported at once and embedded images do not pile up.
    starts = range(0, len(rows), _ROWS_PER_TASK)
    with ThreadPoolExecutor(_THREADS) as pool:
        for first in range(0, len(starts), _THREADS):
            for opened in list(pool.map(open_some, starts[first : first + _THREADS])):
                yield from opened
