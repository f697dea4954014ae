"""Which column holds each field of a row, in the layouts that other trainers and data sets use."""

import json
import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..errors import PoliaError

# Each field's columns; the first that a record has is read. A dot goes into an object.
LAYOUTS = {
    "question": ("question", "prompt", "messages", "conversations", "problem"),
    "answer": ("answer", "reward_model.ground_truth", "solution"),
    "images": ("image", "images"),
    "boxes": ("boxes", "bboxs", "extra_info.bbox_pixel"),
    "labels": ("box_labels",),
    "choices": ("choices", "options"),
    "system": ("system", "system_prompt"),
    "completion": ("completion",),
    "positive_crop": ("positive_crop", "teacher_images"),
    "negative_crop": ("negative_crop", "teacher_neg_images"),
}
IMAGE_FIELDS = ("images", "positive_crop", "negative_crop")
_HEADINGS = {"width", "height", *(column for columns in LAYOUTS.values() for column in columns)}
_NUMBERED_IMAGE = re.compile(r"image_(\d{1,2})")

Columns = Mapping[str, str]  # the user's own, by field


def named_columns(given: Columns | Sequence[str] | None) -> dict[str, str]:
    """From a mapping, or from words such as `question=query`."""
    words = [given] if isinstance(given, str) else given or ()
    columns: dict[str, str] = {}
    for name, column in words.items() if isinstance(words, Mapping) else (x.partition("=")[::2] for x in words):
        name = {"image": "images", "box_labels": "labels"}.get(name, name)
        if name not in LAYOUTS or not column or name in columns:
            raise PoliaError(f"columns takes FIELD=COLUMN, once for any of {', '.join(LAYOUTS)}; not {name}={column}")
        columns[name] = column
    return columns


def field_name(heading: str) -> str:
    """The column that a heading such as `Answer` or `Positive crop` stands for, or else the heading itself."""
    name = re.sub("[ -]", "_", heading.strip("\ufeff").strip().lower())
    return name if name in _HEADINGS else heading


def columns_of(field: str, columns: Columns) -> tuple[str, ...]:
    return (columns[field], field_name(columns[field])) if field in columns else LAYOUTS[field]


def find_fields(record: Mapping[str, Any], columns: Columns, unread: Collection[str]) -> dict[str, tuple[str, Any]]:
    """Each field that has a value, with its column."""
    found = {}
    for field in (field for field in LAYOUTS if field not in unread):
        # A column that the user has named is read as nothing else.
        own = (x for x in columns_of(field, columns) if field in columns or x not in columns.values())
        values = {x: value for x in own if x not in unread and not is_null(value := _value(record, x))}
        if field in ("images", "boxes") and len([column for column in values if "." not in column]) > 1:
            raise PoliaError("give '{}' or '{}', not both".format(*values))
        if field == "question" and isinstance(values.get("prompt"), list):  # verl's rows often repeat the bare question
            values.pop("question", None)
        if field == "answer" and "answer" in record and field not in columns:  # null says that there is none
            values.pop("solution", None)
        if values:
            found[field] = next(iter(values.items()))
    if "images" not in found and "image_1" in record:
        numbered = {int(x[1]): record[x[0]] for name in record if (x := _NUMBERED_IMAGE.fullmatch(str(name)))}
        found["images"] = "image_1", [numbered[number] for number in sorted(numbered) if not is_null(numbered[number])]
    return found


def read_columns(record: Mapping[str, Any], found: Mapping[str, tuple[str, Any]]) -> set[str]:
    """Those that the fields have taken whole."""
    read = {column for column, _ in found.values()}
    return read | {name for name in record if "image_1" in read and _NUMBERED_IMAGE.fullmatch(str(name))}


def _value(record: Mapping[str, Any], path: str) -> Any:
    if path in record or "." not in path:
        return record.get(path)
    column, _, key = path.partition(".")
    inner = record.get(column)
    if isinstance(inner, str) and key.partition(".")[0] in inner:  # a table holds an object as JSON
        try:
            inner = json.loads(inner)
        except (ValueError, RecursionError):
            raise PoliaError(f"'{column}' is not valid JSON: {inner!r:.60}") from None
    if isinstance(inner, list):
        return [_value(item, key) for item in inner if isinstance(item, Mapping)]
    return _value(inner, key) if isinstance(inner, Mapping) else None


def is_null(value: object) -> bool:
    """Tables fill an absent value with null or NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))
