"""Reads records from JSON Lines, JSON, CSV, TSV, Parquet, a detection set, a hub data set or memory."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import PoliaError
from ..files import read_text
from ..settings.paths import DATA_SUFFIXES, refuse_missing_data
from .boxes import BoxConvention
from .delimited import DelimitedRecords
from .detection import DetectionRecords, named_questions
from .label_files import LabelSet, is_coco, read_coco, read_voc, read_yolo, refuse_folder_of_labels, voc_files
from .layouts import Columns, columns_of, named_columns
from .rows import Row
from .table import Records, Table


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

    def using(self, columns: Collection[str]) -> "Rows":
        """The same rows, for a caller that reads these columns."""
        tables = {table: replace(table, used_columns=table.used_columns | set(columns)) for table in self.tables}
        return Rows([(tables[table], number) for table, number in self._entries], self._unread)

    @property
    def tables(self) -> list[Table]:
        return list(dict.fromkeys(table for table, _ in self._entries))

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
        if isinstance(table.records, DelimitedRecords | DetectionRecords | _JsonLines):
            return f"{table.name}, {table.records.place(number)}"
        return f"{table.name}, row {number + 1}"


RowSource = Rows | str | Path | Sequence[Any]


def load_rows(
    source: RowSource,
    *,
    image_root: str | Path | None = None,
    box_format: str | None = None,
    box_scale: str | int | None = None,
    columns: Columns | Sequence[str] | None = None,
    questions: Sequence[str] | None = None,
    used_columns: Collection[str] = (),
) -> Rows:
    """Opens a data file, a detection set, a hub id, a `datasets.Dataset` or a list of dicts.

    Args:
        source: a folder or a hub id may end in `:split`, and a hub id in `:config:split`. The default is `train`.
        image_root: where relative image paths start: by default the file's folder, or else the working directory.
        box_format: how the source writes its boxes: xyxy, xywh, cxcywh or yxyx. The rows always have pixel corners.
        box_scale: what they count in: pixels, 1, 100 or 1000.
        columns: the source's own column for a field, as in `{"question": "query"}`.
        questions: what is made from a detection set's labels: count, locate, which or exists.
        used_columns: those of `row.extra` that the caller reads.
    """
    options = {"box_format": box_format, "box_scale": box_scale, "columns": columns, "questions": questions}
    if isinstance(source, Rows):
        for setting, value in ({"image_root": image_root} | options).items():
            if value is not None:
                raise PoliaError(f"{setting} has no effect on rows that are already loaded")
        return source
    rows = open_source(source, image_root, **options)
    refuse_unused(rows, **options)
    return rows.using(used_columns) if used_columns else rows


def open_source(source: Any, image_root: str | Path | None, **options: Any) -> Rows:
    """Takes those of `load_rows`' options that apply to this kind of source."""
    convention = BoxConvention.named(options["box_format"], options["box_scale"])
    columns, questions = named_columns(options["columns"]), named_questions(options["questions"])
    root = None if image_root is None else Path(image_root).expanduser()
    if isinstance(source, str | Path):
        name, (records, folder) = str(source), _read(str(source), root, columns)
    elif hasattr(source, "__len__") and hasattr(source, "__getitem__") and not isinstance(source, dict):
        name, records, folder = "the data set", _undecoded(source, columns), Path()
    else:
        raise PoliaError(f"data must be a path, a hub id, a Dataset or a list of rows, not {type(source).__name__}")
    if isinstance(records, LabelSet):
        convention, columns, root = records.convention, {}, Path()
        records = DetectionRecords(records, questions)
    if len(records) == 0:
        raise PoliaError(f"{name} has no rows")
    table = Table(name, records, root or folder, convention, columns, frozenset())
    return Rows([(table, number) for number in range(len(records))])


def refuse_unused(rows: Rows, **options: Any) -> None:
    detects = {isinstance(table.records, DetectionRecords) for table in rows.tables}
    for name in (name for name, value in options.items() if value is not None):
        if (name == "questions") not in detects:
            raise PoliaError(f"{name} has no effect {'without' if name == 'questions' else 'on'} a detection set")
    for field, column in named_columns(options.get("columns")).items():
        names = {name.partition(".")[0] for name in columns_of(field, {field: column})} | {column}
        if names.isdisjoint(column_names(rows, names)):
            raise PoliaError(f"columns names '{column}' for {field}, but no row has such a column")


def column_names(rows: Rows, wanted: Collection[str]) -> Iterator[str]:
    """Those of `wanted` that some row has. It reads no further than it must."""
    missing = set(wanted)
    for table, number, _ in map(rows.origin, range(len(rows))):
        if not missing:
            return
        with suppress(PoliaError, TypeError):  # the rows' own check reports these
            yield from (found := missing.intersection(table.records[number]))
            missing -= found


def _read(name: str, root: Path | None, columns: Columns) -> tuple[Records | LabelSet, Path]:
    """The records, and the folder where their image paths start."""
    location, _, split = (name, "", "") if Path(name).expanduser().exists() else name.rpartition(":")
    path = Path(location or name).expanduser()
    if path.suffix.lower() in (".yaml", ".yml") and path.is_file():
        return read_yolo(path, split or None, root), path
    if path.is_file() and not split:
        return _read_file(path, root, columns), path.parent
    if path.is_dir() and (files := voc_files(path, split or None)):
        return read_voc(files, root), path
    if path.is_dir():
        refuse_folder_of_labels(path)
    return read_data_set(name, columns)


def _read_file(path: Path, root: Path | None, columns: Columns) -> Records | LabelSet:
    suffix = path.suffix.lower()
    if suffix not in DATA_SUFFIXES:
        raise PoliaError(f"{path}: a data file must end in {', '.join(DATA_SUFFIXES)} or, for YOLO, .yaml")
    if suffix == ".parquet":
        from .parquet import read_parquet

        return _undecoded(read_parquet(path), columns)
    text = read_text(path)
    if suffix in (".csv", ".tsv"):
        return DelimitedRecords(path, text, columns)
    # The content decides, since people save either form under either name.
    if re.match(r"\s*\[", text):
        return _parse_json(text, f"{path}, line", 0)
    is_one_object = '"annotations"' in text and '"categories"' in text and not re.search(r"\}\s*\n\s*\{", text)
    if is_one_object and is_coco(content := _parse_json(text, f"{path}, line", 0)):
        return read_coco(path, content, root)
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


def read_data_set(name: str, columns: Columns | None = None) -> tuple[Sequence[Any], Path]:
    """A data set on the hub, or a local copy of one, and the folder where its image paths start."""
    location, *parts = name.split(":")
    path = Path(location).expanduser()
    refuse_missing_data(name)
    import datasets

    config, split = parts[0] if len(parts) == 2 else None, parts[-1] if parts else "train"
    try:
        if (path / "dataset_dict.json").is_file():  # from save_to_disk, as is a folder with state.json
            data_set = datasets.load_from_disk(str(path / split))
        elif (path / "state.json").is_file() and not parts:
            data_set = datasets.load_from_disk(str(path))
        else:
            data_set = datasets.load_dataset(str(path.resolve() if path.is_dir() else path), config, split=split)
    except Exception as error:  # the hub client, Arrow and datasets each raise their own kinds
        raise PoliaError(f"data set {name} cannot be loaded: {error.__cause__ or error}") from error
    return _undecoded(data_set, columns or {}), path if path.is_dir() else Path()


def _undecoded(records: Any, columns: Columns) -> Sequence[Any]:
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
    labels = features.get(answer := columns_of("answer", columns)[0])
    if not isinstance(labels, ClassLabel):
        return records

    def name_labels(batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        return batch | {answer: [None if i is None or i < 0 else labels.int2str(i) for i in batch[answer]]}

    return records.with_transform(name_labels)
