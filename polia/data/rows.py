"""One training row, from a record in our own layout, GRIT's or verl's."""

import json
import math
import os
import re
import unicodedata
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..errors import PoliaError
from .images import ImageSource, Size

MAX_BOXES_PER_ROW = 1_000
MAX_IMAGES_PER_ROW = 32
MAX_QUESTION_CHARACTERS = 1_000_000
_MAX_PATH_CHARACTERS = 4096

Box = tuple[float, float, float, float]  # x_min, y_min, x_max, y_max

IMAGE_FIELDS = ("image", "images")
CROP_FIELDS = ("positive_crop", "negative_crop")
BOX_FIELDS = ("boxes", "bboxs")
_FIELDS = {"question", "answer", "width", "height", *IMAGE_FIELDS, *CROP_FIELDS, *BOX_FIELDS}
# Images and boxes are optional, so a misnamed column would otherwise train on less than the file holds.
_LIKE_IMAGE = re.compile(r"(image|img|photo|picture)s?_?(path|file|name|filename|url)?s?|file_?name", re.I)
_LIKE_BOXES = re.compile(r"(gt_?|true_?)?(b|bounding_?)?box(e?s)?(_2d)?", re.I)
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_BOX_TEXT = re.compile(r"(?:\W{0,4}b?box(?:_2d)?\W?:)?[-\d\s.,()\[\]}]+")
_ANSWER_TAG = re.compile("</?answer>", re.I)
_IMAGE_PLACEHOLDER = re.compile(r"<image>\n?")
_VERL_NAMES = {"teacher_images": "positive_crop", "teacher_neg_images": "negative_crop"}
# What printing adds around NumPy's values, as in `[array([1, 2, 3, 4], dtype=int32)]` and `np.float64(1.0)`.
_NUMPY_NUMBER = re.compile(r"np\.\w{1,9}\(([^()]*)\)")
_NUMPY_WORDS = re.compile(r"array(?=\()|dtype=\w+|['\"]")
_BETWEEN_BOXES = re.compile(r"[][();|]")


@dataclass(frozen=True)
class Row:
    question: str
    images: tuple[ImageSource, ...] = ()
    answer: str | None = None
    boxes: tuple[Box, ...] = ()  # in pixels of the first image, as displayed
    extra: Mapping[str, Any] = field(default_factory=dict)  # every other column, for reward functions
    positive_crop: ImageSource | None = None  # V-Zero's views, where the row brings its own
    negative_crop: ImageSource | None = None
    answer_box: Box | None = None  # where the answer is a box; `answer` is then its text


def parse_row(record: object, image_root: Path, unread: Collection[str] = ()) -> Row:
    """Checks all that can be checked without opening an image. The boxes must be pixel corners."""
    row = parse_as_written(record, image_root, unread)
    for box in all_boxes(row):
        if not is_proper(box):
            raise PoliaError(f"box {box_text(box)} is inverted or empty; boxes are [x_min, y_min, x_max, y_max]")
    return row


def parse_as_written(record: object, image_root: Path, unread: Collection[str] = ()) -> Row:
    """Each box is still the record's four numbers, in whatever convention they are."""
    if not isinstance(record, Mapping):
        raise PoliaError(f"a row must be an object with named fields, not {type(record).__name__}")
    if "answer" not in record and "answer" not in unread:
        for name in record:
            if field_name(str(name)) == "answer":
                raise PoliaError(f"found {name!r} but no 'answer'; rename it")
    fields = {name: record[name] for name in record if name not in unread and not _is_null(record[name])}
    fields = _from_verl_layout(fields)
    question = fields.pop("question", None)
    if question is None:
        found = ", ".join(map(str, fields)) or "none"
        raise PoliaError(f"missing field 'question' (found: {found}); give the user's text under that name")
    if not isinstance(question, str) or not question.strip():
        raise PoliaError(f"'question' must be text that is not empty, not {question!r:.60}")
    if len(question) > MAX_QUESTION_CHARACTERS:
        raise PoliaError(f"the question has {len(question):,} characters; the limit is {MAX_QUESTION_CHARACTERS:,}")
    images = _parse_images(_take(fields, record, IMAGE_FIELDS, _LIKE_IMAGE), image_root)
    boxes = _parse_boxes(_take(fields, record, BOX_FIELDS, _LIKE_BOXES))
    if boxes and not images:
        raise PoliaError("the row has boxes but no image")
    if "answer" in fields or "answer" in unread:
        name, reference = "answer", fields.pop("answer", None)
    else:
        name, reference = "reward_model.ground_truth", nested_value(fields, "reward_model", "ground_truth")
    answer, answer_box = _parse_reference(name, reference, boxes)
    boxes = boxes or ((answer_box,) if answer_box else ())
    if _LONE_SURROGATE.search(question + (answer or "")):
        raise PoliaError("the question or answer is not valid Unicode: it holds half of a surrogate pair")
    crops = [_parse_images(fields.pop(name, []), image_root) for name in CROP_FIELDS]
    if any(len(crop) > 1 for crop in crops):
        raise PoliaError("a row may bring one positive crop and one negative crop, not several")
    positive, negative = (crop[0] if crop else None for crop in crops)
    return Row(question, images, answer, boxes, fields, positive, negative, answer_box)


def all_boxes(row: Row) -> tuple[Box, ...]:
    return row.boxes if row.answer_box is None or row.answer_box in row.boxes else (*row.boxes, row.answer_box)


def _from_verl_layout(record: Mapping[str, Any]) -> dict[str, Any]:
    """Renames the columns of verl's layout to our own. A record without them is left as it is."""
    fields = {_VERL_NAMES.get(name, name): value for name, value in record.items()}
    if isinstance(fields.get("prompt"), list):
        match fields["prompt"]:
            case [{"role": "user", "content": str(content)}]:
                fields["question"] = _verl_question(content, fields.get("images", fields.get("image", [])))
                del fields["prompt"]
            case _ if "question" not in fields:
                raise PoliaError(
                    "'prompt' must be a single user message whose content is text; "
                    "give the user's text as 'question', and a system prompt as --instruction"
                )
    if (box := nested_value(fields, "extra_info", "bbox_pixel")) is not None:
        fields.setdefault("boxes", box)
    return fields


def nested_value(fields: Mapping[str, Any], column: str, key: str) -> Any:
    """A table holds an object as JSON."""
    details = fields.get(column)
    if isinstance(details, str) and key in details:
        try:
            details = json.loads(details)
        except (ValueError, RecursionError):
            raise PoliaError(f"'{column}' is not valid JSON: {details!r:.60}") from None
    return details.get(key) if isinstance(details, Mapping) else None


def _verl_question(content: str, images: object) -> str:
    question, placeholders = _IMAGE_PLACEHOLDER.subn("", content)
    if placeholders and isinstance(images, list) and placeholders != len(images):
        raise PoliaError(f"the prompt has {placeholders} <image> placeholders, but 'images' lists {len(images)}")
    return question


def field_name(heading: str) -> str:
    """The field that a heading such as `Answer` or `Positive crop` stands for, or else the heading itself."""
    name = re.sub("[ -]", "_", heading.strip("\ufeff").strip().lower())
    return name if name in _FIELDS else heading


def stated_size(row: Row, size: Size) -> tuple[float, float]:
    """The size that the row gives for its image, whose real size is `size`."""
    return _stated_side(row, "width", size[0]), _stated_side(row, "height", size[1])


def _stated_side(row: Row, name: str, actual: int) -> float:
    try:
        return _coordinate(row.extra.get(name, actual))
    except (TypeError, ValueError, OverflowError):
        return actual  # the column means something else, as in `"height": "tall"`


def _is_null(value: object) -> bool:
    """Tables fill an absent value with null or NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _take(fields: dict[str, Any], record: Mapping[str, Any], names: tuple[str, str], alike: re.Pattern[str]) -> Any:
    values = [fields.pop(name) for name in names if name in fields]
    values = [value.tolist() if isinstance(value, np.ndarray) and names == BOX_FIELDS else value for value in values]
    if len(values) > 1:
        raise PoliaError(f"give '{names[0]}' or '{names[1]}', not both")
    if not values and not any(name in record for name in names):
        for name in fields:
            if alike.fullmatch(str(name).strip()):
                raise PoliaError(
                    f"found '{name}' but no '{names[0]}'; rename it, or set '{names[0]}' to null to go without"
                )
    return values[0] if values else []


def _parse_reference(name: str, value: Any, boxes: tuple[Box, ...]) -> tuple[str | None, Box | None]:
    """The answer's text, and the box that it is, if any."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    match value:
        case [Real(), Real(), Real(), Real()] | [[Real(), Real(), Real(), Real()]]:
            (box,) = _parse_boxes(value)
            return box_text(box), box
    answer = _parse_answer(name, value)
    # Text such as "1, 2, 3, 4" may be any list, so only the row's own boxes tell that it is a box.
    if answer and boxes and _BOX_TEXT.fullmatch(answer):
        numbers = tuple(map(float, re.findall(r"-?\d*\.?\d+", answer.rpartition(":")[2])))
        if own := next((own for own in boxes if own == numbers), None):
            return box_text(own), own
    return answer, None


def _parse_answer(name: str, answer: object) -> str | None:
    if isinstance(answer, bool | np.bool_):
        return "yes" if answer else "no"
    if isinstance(answer, Real):
        # Tables turn a column of whole numbers into floats once one is missing.
        return str(answer) if isinstance(answer, Integral) else np.format_float_positional(float(answer), trim="-")
    if answer is None or isinstance(answer, str):
        return _unwrapped(name, answer or "").strip() or None
    raise PoliaError(f"'{name}' must be text, a number, a boolean or a box, not {answer!r:.60}")


def _unwrapped(name: str, answer: str) -> str:
    """Many data sets store a whole model reply, of which only the answer can be compared."""
    conclusion = re.split("</(?:re)?think(?:ing)?>", answer)[-1].strip() or answer
    parts = _ANSWER_TAG.split(conclusion)
    if len(parts) > 3:
        raise PoliaError(f"'{name}' holds several <answer> tags; keep one")
    return parts[1] if len(parts) == 3 else conclusion.removeprefix("<answer>")


def _parse_images(value: object, root: Path) -> tuple[ImageSource, ...]:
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


def _parse_boxes(value: object) -> tuple[Box, ...]:
    if isinstance(value, str):
        value = _read_boxes(value)
    if not isinstance(value, list | tuple):
        raise PoliaError(f"'boxes' must be a list of boxes, not {value!r:.60}")
    if value and isinstance(value[0], Real | str):
        value = [value]
    if len(value) > MAX_BOXES_PER_ROW:
        raise PoliaError(f"the row has {len(value):,} boxes; the limit is {MAX_BOXES_PER_ROW:,}")
    return tuple(_parse_box(entry) for entry in value)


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
    try:
        x_min, y_min, x_max, y_max = map(_coordinate, entry if isinstance(entry, list | tuple | np.ndarray) else ())
    except (TypeError, ValueError, OverflowError):
        raise PoliaError(f"a box must be four numbers, not {entry!r:.60}") from None
    return x_min, y_min, x_max, y_max


def _coordinate(value: Any) -> float:
    if isinstance(value, bool) or not math.isfinite(float(value)):
        raise ValueError
    return float(value)


def is_proper(box: Box) -> bool:
    return box[2] > box[0] and box[3] > box[1]


def box_text(box: Box) -> str:
    return f"[{', '.join(f'{number:g}' for number in box)}]"
