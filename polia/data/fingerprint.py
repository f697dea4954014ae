"""Tells rows apart by their content, so that one is known again in a file that was moved, sorted or extended."""

import hashlib
import json
from pathlib import Path

from .images import image_digest
from .rows import Row


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:20]


def row_fingerprint(row: Row) -> tuple[str, str]:
    """Of what the model is asked, and of what that is about: the first image, or with none, the question."""
    images = [image_digest(image.read_bytes() if isinstance(image, Path) else image) for image in row.images]
    return digest([row.question, images]), digest(images[:1] or row.question)
