"""One source's records, and what turns each into a row."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from ..errors import PoliaError
from .boxes import BoxConvention, fit_to_image
from .detection import DetectionRecords
from .images import Size, checked_size
from .layouts import Columns
from .parsing import parse_as_written
from .rows import Row


class Records(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    records: Records
    image_root: Path
    convention: BoxConvention
    columns: Columns
    used_columns: frozenset[str]
    # Of the first image of each row with boxes, so that reading the row again opens no image.
    sizes: dict[int, Size] = field(default_factory=dict)

    def as_written(self, number: int, unread: Collection[str]) -> Row:
        """The row with its boxes in the source's convention, unchecked."""
        row = parse_as_written(self.records[number], self.image_root, unread, self.columns)
        if isinstance(self.records, DetectionRecords):
            row = replace(row, scene=self.records.scene(number))
        if row.answer_box and not row.images:
            raise PoliaError("the answer is a box, but the row has no image; give any other list as text")
        return row

    def row(self, number: int, unread: Collection[str]) -> Row:
        row = self.as_written(number, unread)
        if not row.boxes:
            return row
        if number not in self.sizes:
            self.sizes[number] = checked_size(row.images[0])
        return fit_to_image(row, self.sizes[number], self.convention)
