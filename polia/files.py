"""Reads text, and writes files so that a kill or a full disk leaves what was there before."""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from .errors import PoliaError, WriteError

STAGING = ".staging"  # within a folder, where its next contents are written


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        form = '"CSV UTF-8"' if path.suffix.lower() == ".csv" else "UTF-8"
        raise PoliaError(f"{path} is not UTF-8 text (line {line}); save it as {form}") from None
    except OSError as error:
        raise PoliaError(f"{path} cannot be read: {error.strerror}") from None


@contextmanager
def parsing_yaml(path: Path) -> Iterator[None]:
    try:
        yield
    except yaml.YAMLError as error:
        cause = str(error).replace('in "<unicode string>",', "at")
        raise PoliaError(f"{path} is not valid YAML: {cause}") from None


def refuse_newer_format(stored: Path, version: int, known: int) -> None:
    if version > known:
        raise PoliaError(f"{stored} has format {version}, from a newer polia; this one reads up to {known}")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file in any failure. torch, safetensors and tokenizers each have their own error for a full disk."""
    try:
        yield
    except PoliaError:
        raise
    except Exception as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise WriteError(f"{path} cannot be written: {getattr(cause, 'strerror', None) or cause!s:.200}") from error


def write_whole(path: Path, text: str | Iterable[str]) -> None:
    """A reader, or a kill, finds the old file or the new one."""
    draft = path.with_name(f"_{path.name}.{os.getpid()}.draft")
    try:
        with writing(path):
            with draft.open("w", encoding="utf-8", errors="replace") as file:
                file.writelines([text] if isinstance(text, str) else text)
            flush(draft)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    write_whole(path, (json.dumps(record) + "\n" for record in records))


def append_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write("".join(json.dumps(record) + "\n" for record in records))


@contextmanager
def staged(folder: Path, markers: Iterable[str]) -> Iterator[Path]:
    """Yields a folder whose files then move into `folder`. The `markers`, which say that all is there, move last."""
    draft = folder / STAGING
    try:
        with writing(folder):
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
            yield draft
            files = sorted((path.relative_to(draft) for path in draft.rglob("*") if path.is_file()), key=str)
            flush(*(draft / name for name in files))
            last = [name for name in files if str(name) in markers]
            for name in last:
                (folder / name).unlink(missing_ok=True)
            for name in sorted(files, key=last.__contains__):
                (folder / name).parent.mkdir(exist_ok=True)
                (draft / name).replace(folder / name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Keeps other jobs out, and clears a killed one's drafts. The system frees the lock of a process that dies."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error is from a cluster file system that has no locks.
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise PoliaError(f"another process is working in {folder}") from None
        for draft in folder.glob("_*.draft"):
            draft.unlink(missing_ok=True)
        yield
