"""Makes a row from a record in any of the layouts."""

import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any

from ..errors import PoliaError
from .cells import parse_boxes, parse_images
from .chats import Turn, place_images, read_turns, with_ending
from .columns import is_spelled_out, refuse_lost_content, refuse_misnamed
from .layouts import LAYOUTS, Columns, find_fields, is_null, read_columns
from .references import conclusion_of, lettered, parse_reference
from .rows import Box, Row, all_boxes, box_text, is_proper

MAX_QUESTION_CHARACTERS = 1_000_000
_NO_COLUMNS: Columns = MappingProxyType({})
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_REPLY_TAG = re.compile(r"</\w+>|\\boxed")

_Found = dict[str, tuple[str, Any]]  # by field, its column and value


def parse_row(record: object, image_root: Path, unread: Collection[str] = ()) -> Row:
    """Checks all that can be checked without opening an image. The boxes must be pixel corners."""
    row = parse_as_written(record, image_root, unread)
    for box in all_boxes(row):
        if not is_proper(box):
            raise PoliaError(f"box {box_text(box)} is inverted or empty; boxes are [x_min, y_min, x_max, y_max]")
    return row


def parse_as_written(
    record: object, image_root: Path, unread: Collection[str] = (), columns: Columns = _NO_COLUMNS
) -> Row:
    """Each box is still the record's four numbers, in whatever convention they are."""
    if not isinstance(record, Mapping):
        raise PoliaError(f"a row must be an object with named fields, not {type(record).__name__}")
    record = {name: record[name] for name in record if name not in unread} if unread else record
    found = find_fields(record, columns, unread)
    named = {*record, *unread, *columns}
    refuse_misnamed(record, found, named)
    turns, images, reply, is_chat = _prompt(record, found, image_root)
    boxes, labels = _boxes(found)
    if boxes and not images:
        raise PoliaError("the row has boxes but no image")
    answers, answer_box, completion = ((), None, None) if "answer" in unread else _references(found, reply, boxes)
    if "choices" in found and is_spelled_out(found["choices"][1], turns[-1].text, answers):
        del found["choices"]
    elif "choices" in found:
        lines, answers = lettered(*found["choices"], answers)
        turns = with_ending(turns, lines)
    if _LONE_SURROGATE.search("".join([*(turn.text for turn in turns), *answers, *labels, completion or ""])):
        raise PoliaError("the question or answer is not valid Unicode: it holds half of a surrogate pair")
    crops = [parse_images(found.get(name, ("", []))[1], image_root) for name in ("positive_crop", "negative_crop")]
    if any(len(crop) > 1 for crop in crops):
        raise PoliaError("a row may bring one positive crop and one negative crop, not several")
    gone = {*read_columns(record, found), *["question"] * is_chat}
    row = Row(
        turns[-1].text,
        images,
        next(iter(answers), None),
        boxes or ((answer_box,) if answer_box else ()),
        {name: value for name, value in record.items() if name not in gone and not is_null(value)},
        crops[0][0] if crops[0] else None,
        crops[1][0] if crops[1] else None,
        answer_box,
        other_answers=answers[1:],
        labels=labels,
        completion=completion,
        nothing_to_box="boxes" in found and bool(images) and not (boxes or answer_box),
        is_chat=is_chat,
        record=record,
    )
    row = row if row.chat == tuple(turns) else replace(row, turns=tuple(turns))
    refuse_lost_content(row, named)
    return row


def _prompt(record: Mapping[str, Any], found: _Found, root: Path) -> tuple[list[Turn], tuple[Any, ...], str, bool]:
    """The turns up to the last question, the images, the reply that followed if any, and whether it was a chat."""
    if "question" not in found:
        names = ", ".join(str(name) for name in record if not is_null(record[name])) or "none"
        raise PoliaError(f"missing field 'question' (found: {names}); --columns question=NAME reads another column")
    (column, value), own_images = found["question"], list[Any]()
    if column in LAYOUTS["question"][1:] and isinstance(value, str) and value.startswith("[{"):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)  # as a table holds a chat
    if is_chat := isinstance(value, list) and column != "question":
        turns, own_images = read_turns(column, value)
    elif isinstance(value, str):
        turns = [Turn("user", (value,))]
    else:
        raise PoliaError(f"'{column}' must be text that is not empty, not {value!r:.60}")
    reply = turns.pop().text if turns and turns[-1].role == "assistant" else ""
    if not turns or turns[-1].role != "user" or not (turns[-1].text.strip() or None in turns[-1].parts):
        raise PoliaError(f"'{column}' must {'end with a question' if is_chat else 'be text that is not empty'}")
    if (length := sum(len(turn.text) for turn in turns)) > MAX_QUESTION_CHARACTERS:
        raise PoliaError(f"the question has {length:,} characters; the limit is {MAX_QUESTION_CHARACTERS:,}")
    if system := str(found.get("system", ("", ""))[1]).strip():
        if turns[0].role == "system" and turns[0].text.strip() != system:
            raise PoliaError(f"'{column}' and '{found['system'][0]}' hold different system prompts; keep one")
        turns = turns if turns[0].role == "system" else [Turn("system", (system,)), *turns]
    else:
        found.pop("system", None)
    images, inside = parse_images(found.get("images", ("", []))[1], root), parse_images(own_images, root)
    if images and inside and images != inside:
        raise PoliaError(f"'{column}' holds images of its own, and '{found['images'][0]}' others; keep one of them")
    return place_images(turns, len(images or inside), strict=column != "question"), images or inside, reply, is_chat


def _boxes(found: _Found) -> tuple[tuple[Box, ...], tuple[str, ...]]:
    boxes, labels = parse_boxes(found.get("boxes", ("", []))[1])
    given = found.get("labels", ("", labels))[1]
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            given = json.loads(given)
    labels = tuple(map(str, given if isinstance(given, list | tuple) else [given]))
    if labels and len(labels) != len(boxes):
        raise PoliaError(f"the row has {len(boxes)} boxes, but {len(labels)} labels")
    return boxes, labels


def _references(found: _Found, reply: str, boxes: tuple[Box, ...]) -> tuple[tuple[str, ...], Box | None, str | None]:
    """The right answers, the box that the answer is, and the completion for a warm start."""
    column, completion = found.get("completion", ("", None))
    if isinstance(completion, list):
        completion = "".join(turn.text for turn in read_turns(column, completion)[0])
    completion = None if completion is None else str(completion)
    name, value = found.get("answer", ("the last message", completion or reply))
    is_worked = name in ("solution", "the last message")
    answers, answer_box = parse_reference(name, conclusion_of(value) if is_worked else value, boxes)
    # A reply that is no more than the answer would teach no format.
    is_whole = reply and (_REPLY_TAG.search(reply) or conclusion_of(reply) is None)
    return answers, answer_box, completion or (reply if is_whole else None)
