"""Tells rows apart by their content, so that one is known again in a file that was moved, sorted or extended."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

from ..errors import PoliaError
from .images import image_digest
from .rows import Row


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:20]


def file_digest(image: Path) -> str:
    try:
        return image_digest(image.read_bytes())
    except OSError as error:
        raise PoliaError(f"image {image} cannot be read: {error}") from error


def row_fingerprint(row: Row, digest_file: Callable[[Path], str] = file_digest) -> tuple[str, str]:
    """Of what the model is asked, and of what that is about: the first image, or with none, the question."""
    images = [digest_file(image) if isinstance(image, Path) else image_digest(image) for image in row.images]
    return digest([row.turns or row.question, images]), digest(images[:1] or row.question)
