"""Reads CSV and TSV. Cells are text, so an answer such as `007` or `NA` stays as it is written."""

import ast
import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import PoliaError
from .layouts import IMAGE_FIELDS, LAYOUTS, Columns, columns_of, field_name

_DELIMITERS = ",;\t|"
_MAX_HEADER_ROW = 20
_LINE = re.compile(r".*\n|.+")
_PANDAS_UNNAMED = re.compile(r"Unnamed: [\d.]+")
_FAILED_FORMULA = re.compile(r"#(N/A|NAME\?|(VALUE|REF|NUM|NULL|DIV/0)!)")
_PRINTED_EXPONENT = re.compile(r"-?\d(?:\.\d+)?([eE])([-+]\d\d)")
_DECIMAL_COMMA = re.compile(r"[-+]?[\d.]+,\d+(E[-+]?\d+| ?%)?", re.I)
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_QUOTED_LIST = re.compile(rf"[\[(](?:\s*+{_QUOTED}\s*+,?)*+\s*[\])]")
# A file's name may hold a comma, so one divides paths only where it follows an image's extension.
_END_OF_PATH = re.compile(r"(\.(?:avif|bmp|gif|jpe?g|png|tiff?|webp)) *+(?:[,;|\n]\s*|$)", re.I)


class DelimitedRecords:
    """The rows below the header. A fault in one is raised when it is read, so that it can be skipped."""

    def __init__(self, path: Path, text: str, columns: Columns) -> None:
        # The default refuses a cell of more than 131,072 characters.
        csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
        self._delimiter, header_row, header = _find_header(path, text, columns_of("question", columns))
        self._fields = {name: field for field in LAYOUTS for name in columns_of(field, columns)}
        self._names = ["" if _PANDAS_UNNAMED.fullmatch(cell) else field_name(cell) for cell in header]
        for name, count in Counter(filter(None, self._names)).items():
            if count > 1:
                raise PoliaError(f"{path}, row {header_row}: {count} columns are named '{name}'")
        # pandas and R write their index first, with no name.
        self._index_columns = next(column for column, name in enumerate(self._names) if name)
        self._rows = [
            (row, line, cells)
            for row, line, cells in islice(_split(path, text, self._delimiter), header_row, None)
            if any(cells) and not _repeats(header, cells)
        ]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        cells = self._rows[index][2]
        # Even an empty cell too many or too few may have shifted the others into the wrong columns.
        if len(cells) != len(self._names):
            advice = f"put a cell that holds {self._delimiter!r} in double quotes"
            raise PoliaError(
                f"the header has {len(self._names)} cells, but this row has {len(cells)}; "
                + (advice if len(cells) > len(self._names) else "give every column a cell, even if it is empty")
            )
        record = {}
        for column, (name, cell) in enumerate(zip(self._names, cells, strict=True)):
            if name:
                record[name] = self._value(name, cell) if cell else None
            elif cell and column >= self._index_columns:
                raise PoliaError(f"column {column + 1} holds {cell!r:.60}, but has no name in the header")
        return record

    def place(self, index: int) -> str:
        return _place(*self._rows[index][:2])

    def _value(self, name: str, cell: str) -> Any:
        field = self._fields.get(name)
        if field in ("question", "answer") and _FAILED_FORMULA.fullmatch(cell):
            raise PoliaError(f"'{name}' is {cell}, the mark of a spreadsheet formula that failed")
        # Spreadsheets divide cells by semicolons in the countries that write a decimal comma.
        if field == "answer" and self._delimiter == ";" and _DECIMAL_COMMA.fullmatch(cell):
            raise PoliaError(
                f"the answer {cell:.60} is ambiguous in a file with semicolons; write a decimal as 2.5, "
                "a thousand as 1000 and a list as 2, 5"
            )
        if field == "answer" and (number := _PRINTED_EXPONENT.fullmatch(cell)):
            if number[1] == "E" and int(number[2]) >= 11:
                raise PoliaError(f"the answer {cell:.60} looks like a long number that Excel rounded; write it in full")
            return float(cell)  # pandas writes 0.00001 as 1e-05, which no model would answer
        return _read_paths(cell) if field in IMAGE_FIELDS else cell


def _read_paths(text: str) -> Any:
    """From JSON, a list as Python or NumPy prints it, or `a.png; b.png`."""
    if text.startswith(('[{"', '{"')):  # objects that name their file, as verl's do
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    if not _QUOTED_LIST.fullmatch(text):
        return [path for path in _END_OF_PATH.sub("\\1\0", text).split("\0") if path]
    if "\\" not in text:
        return [quoted[1:-1] for quoted in re.findall(_QUOTED, text)]
    try:
        # One by one: NumPy prints no commas, and Python would join neighbouring strings.
        return [(json.loads if quoted[0] == '"' else ast.literal_eval)(quoted) for quoted in re.findall(_QUOTED, text)]
    except (ValueError, SyntaxError):
        raise PoliaError(f"the list of images {text:.60} has a stray backslash; write paths with /") from None


def _find_header(path: Path, text: str, questions: tuple[str, ...]) -> tuple[str, int, tuple[str, ...]]:
    """The delimiter, number and cells of the first row that names a column of `questions`. Titles may stand above."""
    found = []
    for delimiter in "\t" * (path.suffix.lower() == ".tsv") + _DELIMITERS:
        with suppress(PoliaError):  # under a wrong delimiter, quotes seem misplaced
            for row, _, cells in islice(_split(path, text, delimiter), _MAX_HEADER_ROW):
                if ranks := [questions.index(name) for name in map(field_name, cells) if name in questions]:
                    found.append((min(ranks), delimiter, row, cells))
    if not found:
        first = text.lstrip().partition("\n")[0]
        raise PoliaError(
            f"{path} has no header that names a '{questions[0]}' column; its first line is {first!r:.80}. "
            "--columns question=NAME reads another"
        )
    # By name first, since a title such as "Problem" may stand above the header.
    return min(found, key=lambda header: (header[0], header[2]))[1:]


def _repeats(header: tuple[str, ...], cells: tuple[str, ...]) -> bool:
    """Files that were joined repeat their header, with its byte-order mark."""
    return cells[1:] == header[1:] and cells[0].lstrip("\ufeff").strip('"') == header[0]


def _split(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, int, tuple[str, ...]]]:
    """Each row's number, first line and cells."""
    lines = (match[0] for match in _LINE.finditer(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    row = line = 1
    try:
        for cells in reader:
            yield row, line, tuple(map(str.strip, cells))
            row, line = row + 1, reader.line_num + 1
    except csv.Error:
        raise PoliaError(
            f"{path}, {_place(row, line)}: a cell opens with a double quote, but does not end with one; "
            'put the whole cell in quotes, and write each quote inside it as ""'
        ) from None


def _place(row: int, line: int) -> str:
    """The row in a spreadsheet, and the line in an editor once a cell with a line break has parted the two."""
    return f"row {row}" if row == line else f"row {row} (line {line})"
