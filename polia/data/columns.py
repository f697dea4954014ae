"""The columns that nothing built in reads. Most are only listed; one without which the row is another is refused."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from PIL import Image

from ..errors import PoliaError
from .layouts import LAYOUTS, field_name, is_null
from .rows import Row

_MAX_DEPTH = 3
_MAX_ITEMS = 8  # of a list; the rest are taken to be alike
_READ_ELSEWHERE = ("width", "height", "category")
_READ_INSIDE = {"reward_model": "ground_truth", "extra_info": "bbox_pixel"}
_PLACEHOLDER = re.compile(r"<\|?(image|video)[ _]?(\d*|pad)\|?>(?! (?:tag|element))|</img>", re.I)
_CHOICES = re.compile(r"(multi(ple)?_?|answer_?|mc_?)?(choices?|options?|choice_options|candidates)(_?[a-h\d]|_list)?")
_LETTER = re.compile("[A-H]")
_SYSTEM = re.compile(r"sys(tem)?_?(prompt|message|instruction)|system")
_NUMBERED_IMAGE = re.compile(
    r"(image|img|photo|picture)_?(\d+|[a-d]|left|right|before|after)(_path)?|(left|right|second|query)_image"
)
_MEDIA_FILE = re.compile(r"\.(avif|bmp|gif|jpe?g|png|tiff?|webp|mp4|mov|avi|mkv|webm)\b['\"\])]*\s*$", re.I)
_BOXES = re.compile(r".*box.*|(roi|rect|region|coord|coordinate)s?")
_PRINTED_BOXES = re.compile(r"[{ ]'\w{0,20}box\w{0,20}': \D{0,12}\d")  # in a dict as pandas writes it to a table
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_ANSWERS = re.compile(r"((gt|correct|final|true|reference)_?)?answers?|solution|ground_?truth|gt")
# Images and boxes are optional, so a misnamed column would otherwise train on less than the file holds.
_ALIKE = {
    "images": re.compile(r"(image|img|photo|picture)s?_?(path|file|name|filename|url)?s?|file_?name", re.I),
    "boxes": re.compile(r"(gt_?|true_?)?(b|bounding_?)?box(e?s)?(_2d)?", re.I),
}
_WORD = re.compile(r"\w+")


def unread_columns(row: Row) -> Iterator[str]:
    for name, value in row.extra.items():
        if name not in _READ_ELSEWHERE and not (name in _READ_INSIDE and _READ_INSIDE[name] in str(value)):
            yield str(name)


def refuse_misnamed(record: Mapping[str, Any], found: Collection[str], named: Collection[str]) -> None:
    for name in (str(name) for name in record if not is_null(record[name])):
        if "answer" not in named and field_name(name) == "answer":
            raise _misnamed(name, "answer")
        for field, alike in _ALIKE.items():
            if field not in found and alike.fullmatch(name.strip()) and not any(x in named for x in LAYOUTS[field]):
                raise _misnamed(name, LAYOUTS[field][0])


def _misnamed(column: str, field: str) -> PoliaError:
    return PoliaError(
        f"found '{column}' but no '{field}'; read it with --columns {field}={column}, "
        f"or set '{field}' to null to go without"
    )


def is_spelled_out(choices: Any, question: str, answers: Collection[str]) -> bool:
    """The answer must be among the question's words too, or it is a letter or an index that the model never sees."""
    words = set(_WORD.findall(_text(choices)))
    letters = [x for x in answers if len(x) == 1 and x.isalpha() and x.lower() not in words]
    if words and not all(re.search(rf"\b{x}[.):]", question, re.I) for x in letters):  # the article "a" is no option A
        return False
    return not words or words.union(_WORD.findall(" ".join(answers).lower())) <= set(_WORD.findall(question.lower()))


def refuse_lost_content(row: Row, named: Collection[str]) -> None:
    """`named` has the record's fields, null ones too, since null says that the row is meant to go without."""
    for name, value in row.extra.items():
        _refuse_part_of_prompt(row, str(name), value)
    for path, value in _walk(row.extra, "", 2):
        if "." in path and _CHOICES.fullmatch(_plain(path)):
            _refuse_part_of_prompt(row, path, value)
    for placeholder in _PLACEHOLDER.finditer(row.question):
        if not row.images:
            raise PoliaError(
                f"the question has {placeholder[0]}, but the row has no 'image'; add one, or take that out"
            )
        if (placeholder[2] or "").isdigit() and int(placeholder[2][:9]) > len(row.images):
            raise PoliaError(f"the question has {placeholder[0]}, but the row has fewer images; list all in 'images'")
    lacks_image = not row.images and not any(name in named for name in LAYOUTS["images"])
    lacks_boxes = not row.boxes and not any(name in named for name in LAYOUTS["boxes"])
    lacks_answer = row.answer is None and "answer" not in named
    if not (lacks_image or lacks_boxes or lacks_answer):
        return
    for path, value in _walk(row.extra, "", _MAX_DEPTH):
        name = _plain(path)
        if lacks_image and _is_media(value):
            field = "image"
        elif lacks_boxes and row.images and _is_box(name, value):
            field = "boxes"
        elif lacks_answer and _ANSWERS.fullmatch(name) and not (isinstance(value, str) and not value.strip()):
            field = "answer"
        else:
            continue
        raise _misnamed(path, field)


def _refuse_part_of_prompt(row: Row, column: str, value: Any) -> None:
    name = _plain(column)
    if _CHOICES.fullmatch(name) or _LETTER.fullmatch(column):
        if not is_spelled_out(value, row.question, row.answers):
            raise PoliaError(
                f"the model would not see '{column}'; list the options in 'choices', name such a list with "
                "--columns choices=NAME, or rename the column"
            )
    elif (_SYSTEM.fullmatch(name) and str(value).strip()) or _opens_with_system_turn(value):
        field = "system" if _SYSTEM.fullmatch(name) else "question"
        raise PoliaError(
            f"the model would not see the system prompt in '{column}'; "
            f"read it with --columns {field}={column}, or rename the column"
        )
    elif _NUMBERED_IMAGE.fullmatch(name) and _is_media(value):
        raise PoliaError(f"the model would not see '{column}'; list all of a row's images in 'images'")


def _plain(path: str) -> str:
    return path.rpartition(".")[2].strip().lower().replace(" ", "_").replace("-", "_")


def _text(value: Any) -> str:
    """Not `str`, which would spell a list's line breaks as letters."""
    parts = list(value.values()) if isinstance(value, Mapping) else value
    return " ".join(map(_text, parts)) if isinstance(parts, list | tuple) else str(value).lower()


def _opens_with_system_turn(value: object) -> bool:
    match value:
        case [{"role": "system"} | {"from": "system"}, *_]:
            return True
    return False


def _is_media(value: object) -> bool:
    match value:
        case [first, *_] | {"bytes": bytes(first)} | {"path": first}:
            return not isinstance(first, list) and _is_media(first)
    return isinstance(value, bytes | Image.Image) or bool(_MEDIA_FILE.search(str(value)[-20:]))


def _is_box(name: str, value: object) -> bool:
    if name in ("xmin", "x_min") or (isinstance(value, str) and _PRINTED_BOXES.search(value)):
        return True
    return bool(_BOXES.fullmatch(name) and len(_NUMBER.findall(str(value))) >= 4)


def _walk(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Each named value that is not null, under a path such as `objects.bbox`. A table holds an object as JSON."""
    if isinstance(value, str) and value.startswith(("{", "[{")):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    for item in value[:_MAX_ITEMS] if isinstance(value, list) else [value]:
        if depth and isinstance(item, Mapping):
            for name, inner in item.items():
                if inner is not None:
                    yield f"{path}{name}", inner
                    yield from _walk(inner, f"{path}{name}.", depth - 1)
