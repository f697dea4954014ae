"""Opens a Parquet file as a memory-mapped `datasets.Dataset`, so that its images stay on disk."""

import hashlib
from pathlib import Path

import datasets
import pyarrow as pa
from datasets.table import table_cast
from filelock import FileLock
from pyarrow.parquet import ParquetFile
from tqdm.auto import tqdm

from ..errors import PoliaError

_BATCH_ROWS = 64


def read_parquet(path: Path) -> datasets.Dataset:
    """`Dataset.from_parquet` would hold a whole row group in memory, and pandas writes a million rows as one."""
    status = path.stat()
    version = hashlib.sha256(repr((path.resolve(), status.st_size, status.st_mtime_ns)).encode()).hexdigest()
    copy = Path(datasets.config.HF_DATASETS_CACHE) / "polia" / f"{version[:32]}.arrow"
    try:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.with_suffix(".lock")):  # one process of a run converts, and the others wait
            if not copy.exists():
                _convert(path, copy)
        return datasets.Dataset.from_file(str(copy))
    except (OSError, ValueError, pa.ArrowException) as error:
        raise PoliaError(f"{path} cannot be read as Parquet: {error}") from error


def _convert(path: Path, copy: Path) -> None:
    draft = copy.with_suffix(".part")
    with ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        if file.metadata.num_rows == 0:
            raise ValueError("it has no rows")
        schema = datasets.Features.from_arrow_schema(file.schema_arrow).arrow_schema
        bar = tqdm(desc=f"Reading {path.name}", total=file.metadata.num_rows, leave=False, delay=1)
        with bar, draft.open("wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                writer.write_table(table_cast(pa.Table.from_batches([batch]), schema))
                bar.update(len(batch))
    draft.replace(copy)
