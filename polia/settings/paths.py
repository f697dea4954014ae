"""Tells a path that is missing from a hub id, with no library loaded."""

import re
from pathlib import Path

from ..errors import PoliaError

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_FILE_SUFFIXES = (*DATA_SUFFIXES, ".yaml", ".yml", ".txt", ".xlsx", ".gz", ".zip")


def refuse_missing_data(name: str) -> None:
    location, *parts = name.split(":")
    path = Path(location).expanduser()
    on_hub = re.fullmatch(r"[\w-][\w.-]*/[\w.-]+", location) and path.suffix.lower() not in _FILE_SUFFIXES
    is_split = path.is_dir() or (path.is_file() and path.suffix.lower() in (".yaml", ".yml"))
    if not Path(name).expanduser().exists() and (len(parts) > 2 or not (is_split or on_hub)):
        raise PoliaError(f"{name} does not exist, and is not a hub id such as owner/name or owner/name:split")


def refuse_missing_model(name: str | Path) -> None:
    if not Path(name).expanduser().exists() and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", str(name)):
        raise PoliaError(f"model {name} cannot be loaded: there is no such folder")
