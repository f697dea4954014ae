"""The files of a long job that may be stopped at any moment."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ..errors import PoliaError
from ..files import append_lines, refuse_newer_format, write_lines

PROGRESS_FILE = "progress.jsonl"

Record = dict[str, Any]


class Journal:
    """JSON Lines: what the job is, then its results so far. Opening it refuses the results of another job."""

    def __init__(
        self, path: Path, job: Record, fields: Mapping[str, Any], migrate: Callable[[Record], Record] = dict
    ) -> None:
        """`fields` gives the types of a result's fields. `migrate` puts an earlier release's job in today's terms."""
        self._path = path
        self.records: list[Record] = []
        content = path.read_bytes() if path.is_file() else b""
        whole = content[: content.rfind(b"\n") + 1]  # a stop may have cut the last line short
        if not content:
            write_lines(path, [job])
            return
        try:
            earlier, *self.records = map(json.loads, whole.splitlines())
            version = int(earlier["format"])
            if version <= job["format"] and earlier.get("job") == job.get("job"):
                check_fields(self.records, fields)
        except (ValueError, KeyError, TypeError):
            raise PoliaError(f"{path} is damaged, or was not written by polia; choose another output_dir") from None
        refuse_newer_format(path, version, job["format"])
        if earlier.get("job") != job.get("job"):
            raise PoliaError(f"{path.parent} holds the work of another command; choose another output_dir")
        if not self.records:  # nothing was done, so there is nothing to keep apart
            write_lines(path, [job])
            return
        earlier = migrate(earlier)  # which may have recorded less
        if changed := [name for name in job if earlier.get(name, job[name]) != job[name]]:
            raise PoliaError(f"{path.parent} was made with other {' and '.join(changed)}; choose another output_dir")
        os.truncate(path, len(whole))

    def add(self, records: list[Record]) -> None:
        append_lines(self._path, records)
        self.records += records


def check_fields(records: Iterable[Any], fields: Mapping[str, Any]) -> None:
    """Raises TypeError for a record that is not as it was written. An absent field reads as None."""
    for record in records:
        if not (isinstance(record, dict) and all(isinstance(record.get(name), kind) for name, kind in fields.items())):
            raise TypeError
