"""The output folder: which run it holds, and checkpoints that appear and disappear whole."""

import errno
import fcntl
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import PoliaError

# A folder or checkpoint with no RUN_FILE has the same layout, and no identity to check.
FORMAT = 1
RUN_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
# These hold training images and questions. Trainer's uploads to the hub leave out names that start with "_".
REPORT_FILE = "_report.html"
SAMPLES_FOLDER = "_samples"
_STAGING = ".staging"
_REPLACED = "replaced-"


def holds_model(folder: Path) -> bool:
    return (folder / "config.json").exists() or (folder / "adapter_config.json").exists()


def refuse_used_folder(folder: Path) -> None:
    if folder.is_file():
        raise PoliaError(f"output_dir {folder} is a file")
    log = folder / METRICS_FILE
    if (log.is_file() and log.stat().st_size) or holds_model(folder) or any(folder.glob("checkpoint-*")):
        raise PoliaError(f"{folder} already holds a run or a model; choose another output_dir, or resume that run")


def write_whole(path: Path, text: str | Iterable[str]) -> None:
    """A reader, or a kill, finds the old file or the new one."""
    draft = path.with_name(f"_{path.name}.{os.getpid()}.draft")
    try:
        with draft.open("w", encoding="utf-8", errors="replace") as file:
            file.writelines([text] if isinstance(text, str) else text)
        _flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_identity(folder: Path, identity: Mapping[str, Any]) -> None:
    write_whole(folder / RUN_FILE, json.dumps({"format": FORMAT, **identity}, indent=2))


def read_identity(folder: Path) -> dict[str, Any] | None:
    if not (folder / RUN_FILE).is_file():
        return None
    try:
        saved = json.loads((folder / RUN_FILE).read_text(encoding="utf-8"))
        version = int(saved["format"])
    except (ValueError, KeyError, TypeError):
        raise PoliaError(f"{folder / RUN_FILE} is damaged, or was not written by polia") from None
    refuse_newer_format(folder, version, FORMAT)
    return saved


def refuse_newer_format(stored: Path, version: int, known: int) -> None:
    if version > known:
        raise PoliaError(f"{stored} has format {version}, from a newer polia; this one reads up to {known}")


def check_identity(folder: Path, identity: Mapping[str, Any]) -> bool:
    """Whether the folder says which run it holds. Raises if that is another one."""
    if (saved := read_identity(folder)) is None:
        return False
    if changed := [
        f"{name} was {saved.get(name)}, now {own}" for name, own in identity.items() if saved.get(name) != own
    ]:
        raise PoliaError(
            f"{folder} holds another run ({'; '.join(changed)}). Resume with the first command's settings, or "
            "start a new run in another output_dir, with a checkpoint as its model"
        )
    return True


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Keeps other runs out, and tidies up after a kill. The system frees the lock of a process that dies."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error is from a cluster file system that has no locks.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise PoliaError(f"another process is working in {folder}") from None
        for old in (folder / _STAGING).glob(f"{_REPLACED}*"):
            if not (home := folder / old.name.removeprefix(_REPLACED)).exists():
                old.rename(home)
        shutil.rmtree(folder / _STAGING, ignore_errors=True)
        for draft in [*folder.glob("_*.draft"), *(folder / SAMPLES_FOLDER).glob("_*.draft")]:
            draft.unlink(missing_ok=True)
        yield


def staging(folder: Path) -> Path:
    """Where a checkpoint is written until it is whole."""
    return folder / _STAGING


def publish(checkpoint: Path) -> None:
    """Moves the staged checkpoint of this name into place, once it is on the disk."""
    drafts = staging(checkpoint.parent)
    draft = drafts / checkpoint.name
    for path in (*draft.rglob("*"), draft):
        _flush(path)
    # After a resume from an earlier checkpoint, the later ones belong to a path that the run has left.
    if later := [path for path in _checkpoints(checkpoint.parent) if _step(path) > _step(checkpoint)]:
        aside = Path(tempfile.mkdtemp(prefix="superseded-", dir=checkpoint.parent))
        for path in later:
            path.rename(aside / path.name)
    if checkpoint.exists():
        checkpoint.rename(drafts / f"{_REPLACED}{checkpoint.name}")
    draft.rename(checkpoint)
    _flush(checkpoint.parent)
    shutil.rmtree(drafts)


def drop_old_checkpoints(newest: Path, limit: int | None, best: str | None) -> None:
    """Keeps `limit` of them, and always the newest and the best."""
    if not limit or limit < 0:
        return
    checkpoints, kept = _checkpoints(newest.parent), {newest.name, *([Path(best).name] if best else [])}
    surplus = max(len(checkpoints) - max(limit, len(kept)), 0)
    for old in [path for path in checkpoints if path.name not in kept][:surplus]:
        # Moved first, so that half a checkpoint is never seen.
        shutil.rmtree(old.rename(staging(newest.parent)))


def _step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def _checkpoints(folder: Path) -> list[Path]:
    return sorted((path for path in folder.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name)), key=_step)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
