"""Opens a benchmark from the hub or from a local copy. Its images stay on disk until a row is asked for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from ..data.sources import Rows, load_rows, read_data_set
from ..errors import PoliaError
from .benchmarks import BENCHMARKS
from .journal import Record


@dataclass(frozen=True)
class _Lazy:
    count: int
    record: Callable[[int], Record]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Record:
        try:
            return self.record(index)
        except (KeyError, TypeError, ValueError) as error:
            raise PoliaError(f"the record is not in the benchmark's published layout ({error!r:.80})") from error


def load_benchmark(name: str, copy: str | None = None, coco_images: str | None = None) -> Rows:
    """`copy` is a folder or another hub id with the same layout."""
    benchmark = BENCHMARKS[name]
    if name == "vsr" and not coco_images:
        raise PoliaError("vsr has no images of its own, so it needs coco_images: a folder with those of COCO 2017")
    location = copy or benchmark.hub_id
    table, root = _open(location, benchmark.part, benchmark.columns)
    records: Any = table
    if name == "tallyqa":
        records = _one_question_each(table)
    elif name == "gqa":
        records = _with_images(table, _open(location, "testdev_balanced_images:testdev", ("id", "image"))[0])
    elif name == "vsr" and coco_images:
        records = _with_coco_paths(table, Path(coco_images).expanduser())
    elif name == "vstar" and not Path(location).expanduser().is_dir():
        root = Path(snapshot_download(location, repo_type="dataset", allow_patterns=list(table["image"])))
    rows: Any = _Lazy(len(records), lambda index: benchmark.to_row(records[index]))
    return load_rows(rows, image_root=root, box_format="xyxy", box_scale="pixels", used_columns=("decimals", "pair"))


def _open(location: str, part: str, columns: Sequence[str]) -> tuple[Any, Path]:
    table: Any
    table, root = read_data_set(f"{location}:{part}")
    if missing := [column for column in columns if column not in table.column_names]:
        raise PoliaError(f"{location} lacks {', '.join(missing)}; its columns are {', '.join(table.column_names)}")
    return table, root


def _one_question_each(table: Any) -> _Lazy:
    questions = [(index, qa) for index, listed in enumerate(table["qa"]) for qa in listed]
    return _Lazy(len(questions), lambda index: table[questions[index][0]] | {"qa": questions[index][1]})


def _with_images(table: Any, images: Any) -> _Lazy:
    places = {image_id: index for index, image_id in enumerate(images["id"])}
    return _Lazy(len(table), lambda index: table[index] | {"image": images[places[table[index]["imageId"]]]["image"]})


def _with_coco_paths(table: Any, coco: Path) -> _Lazy:
    def record(index: int) -> Record:
        paths = [coco.absolute() / folder / table[index]["image"] for folder in ("", "train2017", "val2017")]
        return table[index] | {"image": next(filter(Path.is_file, paths), paths[0])}

    return _Lazy(len(table), record)
