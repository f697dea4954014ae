"""Reads the images and the boxes of a record, in the forms that people store them in."""

import json
import math
import os
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from PIL import Image

from ..errors import PoliaError
from .images import ImageSource, Size
from .rows import Box, Row

MAX_BOXES_PER_ROW = 1_000
MAX_IMAGES_PER_ROW = 32
_MAX_PATH_CHARACTERS = 4096
_FILE_ADDRESS = re.compile("file://(?:localhost(?=/))?")
_BOX_KEYS = ("bbox_2d", "bbox", "box")
# What printing adds around NumPy's values, as in `[array([1, 2, 3, 4], dtype=int32)]` and `np.float64(1.0)`.
_NUMPY_NUMBER = re.compile(r"np\.\w{1,9}\(([^()]*)\)")
_NUMPY_WORDS = re.compile(r"array(?=\()|dtype=\w+|['\"]")
_BETWEEN_BOXES = re.compile(r"[][();|]")


def parse_images(value: object, root: Path) -> tuple[ImageSource, ...]:
    entries = value if isinstance(value, list | tuple) else [value]
    if len(entries) > MAX_IMAGES_PER_ROW:
        raise PoliaError(f"the row has {len(entries)} images; the limit is {MAX_IMAGES_PER_ROW}")
    return tuple(_parse_image(entry, root) for entry in entries)


def _parse_image(entry: object, root: Path) -> ImageSource:
    source = (entry.get("bytes") or entry.get("path") or entry.get("image")) if isinstance(entry, Mapping) else entry
    if isinstance(source, bytes | Image.Image):
        return source
    if isinstance(source, str) and len(source) > _MAX_PATH_CHARACTERS:
        raise PoliaError(f"image {source:.40}... is too long for a path; give encoded images as files, or in Parquet")
    if isinstance(source, str) and (scheme := _FILE_ADDRESS.match(source)):
        written = source[scheme.end() :]  # most tools only put the scheme before a path, and escape nothing
        return path if (path := _locate(written, root)).exists() else _locate(unquote(written), root)
    if isinstance(source, str) and "://" in source:
        raise PoliaError(f"image {source:.200} is an address; download it and give its path")
    if isinstance(source, str | Path) and str(source).strip():
        return _locate(str(source).replace("\\", "/"), root)
    raise PoliaError(f"an image must be a path, bytes or a Pillow image, not {entry!r:.60}")


def _locate(written: str, root: Path) -> Path:
    """The path as written, unless only a spelling that looks the same exists. macOS stores é as e and an accent."""
    spellings = dict.fromkeys([written, *(unicodedata.normalize(form, written.strip()) for form in ("NFC", "NFD"))])
    # pathlib's expanduser raises for a name such as ~1.png.
    paths = [root / os.path.expanduser(spelling) for spelling in spellings]  # noqa: PTH111
    return next(filter(os.path.exists, paths), paths[0]) if paths[1:] else paths[0]


def parse_boxes(value: object) -> tuple[tuple[Box, ...], tuple[Any, ...]]:
    """The boxes as they are written, and the labels of those that are objects with one."""
    value = _read_boxes(value) if isinstance(value, str) else value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(value, list | tuple):
        raise PoliaError(f"'boxes' must be a list of boxes, not {value!r:.60}")
    if value and isinstance(value[0], Real | str):
        value = [value]
    if len(value) > MAX_BOXES_PER_ROW:
        raise PoliaError(f"the row has {len(value):,} boxes; the limit is {MAX_BOXES_PER_ROW:,}")
    labels = (entry.get("label") for entry in value if isinstance(entry, Mapping))
    return tuple(map(_parse_box, value)), tuple(label for label in labels if label is not None)


def _read_boxes(text: str) -> Any:
    """From JSON, a list as Python or NumPy prints it, or `1,2,3,4; 5,6,7,8`. The caller checks the numbers."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if text.count("[") != text.count("]") or text.count("(") != text.count(")"):
        raise PoliaError(f"'boxes' has a bracket that is not matched: {text!r:.60}")
    bare = _NUMPY_WORDS.sub("", _NUMPY_NUMBER.sub(r"\1", text))
    boxes = [numbers for part in _BETWEEN_BOXES.split(bare) if (numbers := part.replace(",", " ").split())]
    if any(len(box) != 4 for box in boxes):
        raise PoliaError(f"'boxes' must be a list of boxes of four numbers, such as [[1, 2, 30, 40]], not {text!r:.60}")
    return boxes


def _parse_box(entry: object) -> Box:
    if isinstance(entry, Mapping):
        entry = next((entry[key] for key in _BOX_KEYS if entry.get(key) is not None), entry)
    try:
        x_min, y_min, x_max, y_max = map(_coordinate, entry if isinstance(entry, list | tuple | np.ndarray) else ())
    except (TypeError, ValueError, OverflowError):
        raise PoliaError(f"a box must be four numbers, not {entry!r:.60}") from None
    return x_min, y_min, x_max, y_max


def _coordinate(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(float(value)):
        raise ValueError
    return float(value)


def stated_size(row: Row, size: Size) -> tuple[float, float]:
    """The size that the row gives for its image, whose real size is `size`."""
    return _stated_side(row, "width", size[0]), _stated_side(row, "height", size[1])


def _stated_side(row: Row, name: str, actual: int) -> float:
    try:
        return _coordinate(row.extra.get(name, actual))
    except (TypeError, ValueError, OverflowError):
        return actual  # the column means something else, as in `"height": "tall"`
