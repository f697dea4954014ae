"""A run's output folder: its files' names, its record, and checkpoints that appear and disappear whole."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from .errors import PoliaError
from .files import STAGING, flush, refuse_newer_format, write_whole

# A folder or checkpoint with no RUN_FILE has the same layout, and no record to check.
FORMAT = 1
RUN_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
# Trainer's uploads to the hub leave out names that start with "_".
REPORT_FILE = "_report.html"
ROWS_FILE = "_rows.json"
SAMPLES_PAGE = "report.html"  # in `samples_folder`
OLD_SAMPLES_FOLDER = "_samples"  # where a run kept its samples before they moved beside it
MODEL_MARKERS = ("config.json", "adapter_config.json")
# What else saving a model and its processor may write or delete.
_MODEL_FILES = re.compile(
    r"(tokenizer(_config)?|(generation|processor|(video_)?preprocessor)_config|vocab|polia|\w+_tokens(_map)?)\.json"
    r"|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|chat_template\.\w+|additional_chat_templates"
    r"|tokenizer\.model|merges\.txt|training_args\.bin|MODEL_CARD\.md|serving_template\.jinja"
)
_REPLACED = "replaced-"


def samples_folder(run: Path) -> Path:
    """It holds training images and questions, so it lies beside the run's folder, which people upload."""
    run = Path(os.path.abspath(run))  # noqa: PTH100 - `resolve` would follow a link, away from what the user named
    return run.with_name(f"{run.name}.samples")


def holds_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in MODEL_MARKERS)


def has_logged_steps(folder: Path) -> bool:
    """The evaluation before the first step does not count: a run that fails there has nothing to lose."""
    log = folder / METRICS_FILE
    return log.is_file() and any(not line.startswith(b'{"step": 0,') for line in log.read_bytes().splitlines())


def refuse_used_folder(folder: Path) -> None:
    if folder.is_file():
        raise PoliaError(f"output_dir {folder} is a file")
    if has_logged_steps(folder) or holds_model(folder) or any(folder.glob("checkpoint-*")):
        raise PoliaError(f"{folder} already holds a run or a model; choose another output_dir, or resume that run")
    read_record(folder)  # ours may be there, from a run that ended before its first step
    if own := next((path for path in folder.glob("*") if _MODEL_FILES.fullmatch(path.name)), None):
        raise PoliaError(f"{own} would be overwritten; move it, or choose another output_dir")


def write_record(folder: Path, record: Mapping[str, Any]) -> None:
    write_whole(folder / RUN_FILE, json.dumps({"format": FORMAT, **record}, indent=2, default=str) + "\n")


def read_record(folder: Path) -> dict[str, Any] | None:
    if not (folder / RUN_FILE).is_file():
        return None
    try:
        record = json.loads((folder / RUN_FILE).read_text(encoding="utf-8"))
        refuse_newer_format(folder, int(record["format"]), FORMAT)
        record["method"]
    except PoliaError:
        raise
    except (ValueError, KeyError, TypeError):
        raise PoliaError(f"{folder / RUN_FILE} is damaged, or was not written by polia") from None
    return record


def checkpoints(folder: Path) -> list[Path]:
    """From the earliest to the latest."""
    return sorted((path for path in folder.glob("*") if re.fullmatch(r"checkpoint-\d+", path.name)), key=_step)


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def publish(checkpoint: Path) -> None:
    """Moves the staged checkpoint of this name into place, once it is on the disk."""
    drafts = checkpoint.parent / STAGING
    draft = drafts / checkpoint.name
    flush(*draft.rglob("*"), draft)
    # After a resume from an earlier checkpoint, the later ones belong to a path that the run has left.
    set_aside([path for path in checkpoints(checkpoint.parent) if _step(path) > _step(checkpoint)])
    if checkpoint.exists():
        checkpoint.rename(drafts / f"{_REPLACED}{checkpoint.name}")
    draft.rename(checkpoint)
    flush(checkpoint.parent)
    shutil.rmtree(drafts)


def clear_staging(folder: Path) -> None:
    """Drops half-written checkpoints, and puts back one that was being replaced."""
    for old in (folder / STAGING).glob(f"{_REPLACED}*"):
        if not (home := folder / old.name.removeprefix(_REPLACED)).exists():
            old.rename(home)
    shutil.rmtree(folder / STAGING, ignore_errors=True)


def set_aside(paths: list[Path]) -> None:
    if paths:
        aside = Path(tempfile.mkdtemp(prefix="superseded-", dir=paths[0].parent))
        shutil.copymode(aside.parent, aside)
        for path in paths:
            path.rename(aside / path.name)


def remove(old_checkpoints: Iterable[Path]) -> None:
    for checkpoint in old_checkpoints:
        # Moved first, so that half a checkpoint is never seen.
        shutil.rmtree(checkpoint.rename(checkpoint.parent / STAGING))
