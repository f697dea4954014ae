"""Reads records from JSON Lines, JSON, CSV, TSV, Parquet, a hub data set or memory."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import PoliaError
from ..files import read_text
from .boxes import BoxConvention
from .delimited import DelimitedRecords
from .rows import Row
from .table import Records, Table

_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")
_FILE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_OTHER_SUFFIXES = (".txt", ".xlsx", ".yaml", ".gz", ".zip")


class Rows:
    """Rows of one or more sources. Each is parsed when it is asked for, so images stay on disk."""

    def __init__(self, entries: list[tuple[Table, int]], unread: frozenset[str] = frozenset()) -> None:
        self._entries = entries
        self._unread = unread

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Row:
        table, number = self._entries[index]
        return table.row(number, self._unread)

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def __add__(self, other: "Rows") -> "Rows":
        return Rows(self._entries + other._entries, self._unread | other._unread)

    def select(self, indices: Iterable[int]) -> "Rows":
        return Rows([self._entries[index] for index in indices], self._unread)

    def without(self, *columns: str) -> "Rows":
        """The same rows, with these columns never read."""
        return Rows(self._entries, self._unread | set(columns))

    def origin(self, index: int) -> tuple[Table, int, frozenset[str]]:
        """A row's source, its number there, and the columns that must not be read."""
        return *self._entries[index], self._unread

    def column(self, index: int, name: str) -> Any:
        """A row's value as it is stored, unchecked."""
        table, number = self._entries[index]
        return table.records[number].get(name)

    def where(self, index: int) -> str:
        """The file and row, for a message. Rows count from 1; in a text file, blank lines and the header count too."""
        table, number = self._entries[index]
        if isinstance(table.records, DelimitedRecords | _JsonLines):
            return f"{table.name}, {table.records.place(number)}"
        return f"{table.name}, row {number + 1}"


RowSource = Rows | str | Path | Sequence[Any]


def load_rows(
    source: RowSource,
    *,
    image_root: str | Path | None = None,
    box_format: str | None = None,
    box_scale: str | int | None = None,
    used_columns: Collection[str] = (),
) -> Rows:
    """Opens a data file, a hub id, a `datasets.Dataset` or a list of dicts.

    A hub id is `owner/name`, `owner/name:split` or `owner/name:config:split`; the split defaults to `train`.
    Relative image paths start at `image_root`: by default the file's folder, or else the working directory.
    `box_format` (xyxy, xywh, cxcywh, yxyx) and `box_scale` (pixels, 1, 100, 1000) say how the source writes its boxes;
    the rows always have pixel corners. `used_columns` are those of `row.extra` that the caller reads.
    """
    convention = BoxConvention.named(box_format, box_scale)
    if isinstance(source, Rows):
        for setting, value in {"image_root": image_root, "box_format": box_format, "box_scale": box_scale}.items():
            if value is not None:
                raise PoliaError(f"{setting} has no effect on rows that are already loaded")
        return source
    if isinstance(source, str | Path):
        name, path = str(source), Path(source).expanduser()
        if path.is_file():
            records, folder = _read_file(path), path.parent
        else:
            records, folder = read_data_set(name)
    elif hasattr(source, "__len__") and hasattr(source, "__getitem__") and not isinstance(source, dict):
        name, records, folder = "the data set", _undecoded(source), Path()
    else:
        raise PoliaError(f"data must be a path, a hub id, a Dataset or a list of rows, not {type(source).__name__}")
    if len(records) == 0:
        raise PoliaError(f"{name} has no rows")
    root = folder if image_root is None else Path(image_root).expanduser()
    table = Table(name, records, root, convention, frozenset(used_columns))
    return Rows([(table, number) for number in range(len(records))])


def _read_file(path: Path) -> Records:
    suffix = path.suffix.lower()
    if suffix not in _FILE_SUFFIXES:
        raise PoliaError(f"{path}: a data file must end in {', '.join(_FILE_SUFFIXES)}")
    if suffix == ".parquet":
        from .parquet import read_parquet

        return _undecoded(read_parquet(path))
    text = read_text(path)
    if suffix in (".csv", ".tsv"):
        return DelimitedRecords(path, text)
    # The content decides, since people save either form under either name.
    if re.match(r"\s*\[", text):
        return _parse_json(text, f"{path}, line", 0)
    return _JsonLines(path, text)


class _JsonLines:
    """Keeps each line as text, which takes a fraction of the memory of its objects."""

    def __init__(self, path: Path, text: str) -> None:
        self._lines = [(number, line) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]
        where = f"{path}, row"
        for number, line in self._lines:
            _parse_json(line, where, number - 1)

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Any:
        return _JSON.decode(self._lines[index][1])

    def place(self, index: int) -> str:
        return f"row {self._lines[index][0]}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"'{name}' is set twice in the object that opens with {pairs[0][0]}: {pairs[0][1]!r:.60}")
    return record


_JSON = json.JSONDecoder(object_pairs_hook=_without_repeats)


def _parse_json(text: str, where: str, lines_before: int) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        raise PoliaError(
            f"{where} {lines_before + error.lineno}: invalid JSON at column {error.colno} ({error.msg}); "
            "a data file holds one object per line, or one list of objects"
        ) from None
    except (ValueError, RecursionError) as error:
        raise PoliaError(f"{where} {lines_before + 1}: invalid JSON ({error})") from None


def read_data_set(name: str) -> tuple[Sequence[Any], Path]:
    """A data set on the hub, or a local copy of one, and the folder where its image paths start."""
    location, *parts = name.split(":")
    path = Path(location).expanduser()
    on_hub = _HUB_ID.fullmatch(location) and path.suffix.lower() not in _FILE_SUFFIXES + _OTHER_SUFFIXES
    if len(parts) > 2 or not (path.is_dir() or on_hub):
        raise PoliaError(f"{name} does not exist, and is not a hub id such as owner/name or owner/name:split")
    import datasets

    config = parts[0] if len(parts) == 2 else None
    try:
        data_set = datasets.load_dataset(str(path), config, split=parts[-1] if parts else "train")
    except Exception as error:  # the hub client, Arrow and datasets each raise their own kinds
        raise PoliaError(f"data set {name} cannot be loaded: {error.__cause__ or error}") from error
    return _undecoded(data_set), path if path.is_dir() else Path()


def _undecoded(records: Any) -> Sequence[Any]:
    """Leaves a Dataset's images as bytes or paths, so that `load_image` applies its limits and conversions."""
    if not hasattr(records, "cast_column"):
        return records
    from datasets import ClassLabel, Image

    records = records.with_format(None)  # a copy, so the caller's features stay as they are
    features = records.info.features
    for column, feature in list(features.items()):
        if isinstance(feature, Image):
            features[column] = Image(decode=False)
        elif isinstance(getattr(feature, "feature", None), Image):
            # cast_column would write every image out again, once for each such column.
            features[column] = replace(feature, feature=Image(decode=False))
    labels = features.get("answer")
    if not isinstance(labels, ClassLabel):
        return records

    def name_labels(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        return batch | {"answer": [None if i is None or i < 0 else labels.int2str(i) for i in batch["answer"]]}

    return records.with_transform(name_labels)
