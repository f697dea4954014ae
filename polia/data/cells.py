"""Reads the lists that a table holds as text: boxes, and the paths of several images."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from ..errors import PoliaError

# What printing adds around NumPy's values, as in `[array([1, 2, 3, 4], dtype=int32)]` and `np.float64(1.0)`.
_NUMPY_NUMBER = re.compile(r"np\.\w{1,9}\(([^()]*)\)")
_NUMPY_WORDS = re.compile(r"array(?=\()|dtype=\w+|['\"]")
_BETWEEN_BOXES = re.compile(r"[][();|]")

_QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_QUOTED_LIST = re.compile(rf"[\[(](?:\s*+{_QUOTED}\s*+,?)*+\s*[\])]")
# A file's name may hold a comma, so one divides paths only where it follows an image's extension.
_END_OF_PATH = re.compile(r"(\.(?:avif|bmp|gif|jpe?g|png|tiff?|webp)) *+(?:[,;|\n]\s*|$)", re.I)


def read_boxes(text: str) -> Any:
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


def read_paths(text: str) -> list[Any]:
    """From JSON, a list as Python or NumPy prints it, or `a.png; b.png`."""
    if not _QUOTED_LIST.fullmatch(text):
        return [path for path in _END_OF_PATH.sub("\\1\0", text).split("\0") if path]
    if "\\" not in text:
        return [quoted[1:-1] for quoted in re.findall(_QUOTED, text)]
    try:
        # One by one: NumPy prints no commas, and Python would join neighbouring strings.
        return [(json.loads if quoted[0] == '"' else ast.literal_eval)(quoted) for quoted in re.findall(_QUOTED, text)]
    except (ValueError, SyntaxError):
        raise PoliaError(f"the list of images {text:.60} has a stray backslash; write paths with /") from None
