"""Reads what a row's answer should be: text, a box, one of several texts, or one of its choices."""

import ast
import re
from numbers import Integral, Real
from string import ascii_uppercase
from typing import Any

import numpy as np

from ..errors import PoliaError
from .cells import parse_boxes
from .rows import Box, box_text

_BOX_TEXT = re.compile(r"(?:\W{0,4}b?box(?:_2d)?\W?:)?[-\d\s.,()\[\]}]+")
_ANSWER_TAG = re.compile("</?answer>", re.I)
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}")
_ANNOUNCED = re.compile(r"\banswer(?: is\b:?|:)|^#### ", re.I | re.M)
_SENTENCE_END = re.compile(r"\w{2}[.!](?:\s+[A-Z]|\s*$)|\d\.$")
_OWN_LETTER = re.compile(r"\(?([A-Z])[.):]\s+")
_MOST_WORDS = 20
_MOST_ANSWERS = 100


def parse_reference(name: str, value: Any, boxes: tuple[Box, ...]) -> tuple[tuple[str, ...], Box | None]:
    """The right answers, and the box that the answer is, if any."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    match value:
        case [Real(), Real(), Real(), Real()] | [[Real(), Real(), Real(), Real()]]:
            (box,), _ = parse_boxes(value)
            return (box_text(box),), box
        case [*texts] if all(isinstance(text, str) for text in texts):
            if len(texts) > _MOST_ANSWERS:
                raise PoliaError(f"'{name}' lists {len(texts):,} right answers; the limit is {_MOST_ANSWERS}")
            return tuple(dict.fromkeys(filter(None, (_parse_answer(name, text) for text in texts)))), None
    answer = _parse_answer(name, value)
    # Text such as "1, 2, 3, 4" may be any list, so only the row's own boxes tell that it is a box.
    if answer and boxes and _BOX_TEXT.fullmatch(answer):
        numbers = tuple(map(float, re.findall(r"-?\d*\.?\d+", answer.rpartition(":")[2])))
        if own := next((own for own in boxes if own == numbers), None):
            return (box_text(own),), own
    return (answer,) if answer else (), None


def conclusion_of(solution: Any) -> Any:
    """A worked solution gives an answer only where it marks one: no model's answer would equal all of it."""
    if not isinstance(solution, str) or _ANSWER_TAG.search(solution):
        return solution
    text = _after_reasoning(solution)
    if boxed := _BOXED.findall(text):
        return boxed[-1]
    *before, last = _ANNOUNCED.split(text)
    words = len((last := last.strip().removesuffix(".") if before else last).split())
    return None if words > _MOST_WORDS or (words > 3 and _SENTENCE_END.search(last)) else last


def _parse_answer(name: str, answer: object) -> str | None:
    if isinstance(answer, bool | np.bool_):
        return "yes" if answer else "no"
    if isinstance(answer, Real):
        # Tables turn a column of whole numbers into floats once one is missing.
        return str(answer) if isinstance(answer, Integral) else np.format_float_positional(float(answer), trim="-")
    if answer is None or isinstance(answer, str):
        return _unwrapped(name, answer or "").strip() or None
    raise PoliaError(f"'{name}' must be text, a number, a boolean, a box or a list of texts, not {answer!r:.60}")


def _unwrapped(name: str, answer: str) -> str:
    """Many data sets store a whole model reply, of which only the answer can be compared."""
    conclusion = _after_reasoning(answer)
    parts = _ANSWER_TAG.split(conclusion)
    if len(parts) > 3:
        raise PoliaError(f"'{name}' holds several <answer> tags; keep one")
    return parts[1] if len(parts) == 3 else conclusion.removeprefix("<answer>")


def _after_reasoning(text: str) -> str:
    return re.split("</(?:re)?think(?:ing)?>", text)[-1].strip() or text


def lettered(name: str, value: Any, answers: tuple[str, ...]) -> tuple[str, tuple[str, ...]]:
    """The choices as lines for the question, and the answers as their letters."""
    try:
        value = ast.literal_eval(value) if isinstance(value, str) else value  # as a table holds a list
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        value = None
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if not (isinstance(value, list | tuple) and all(isinstance(choice, str | Real) for choice in value)):
        raise PoliaError(f"'{name}' must be a list of texts")
    if not 2 <= len(value) <= len(ascii_uppercase):
        raise PoliaError(f"'{name}' must have 2 to {len(ascii_uppercase)} choices, not {len(value)}")
    choices = dict(zip(ascii_uppercase, (" ".join(str(choice).split()) for choice in value), strict=False))
    if all((own := _OWN_LETTER.match(text)) and own[1] == letter for letter, text in choices.items()):
        choices = {letter: _OWN_LETTER.sub("", text, count=1) for letter, text in choices.items()}
    lines = "\n".join(f"{letter}. {text}" for letter, text in choices.items())
    return lines, tuple(_letter(name, answer, choices) for answer in answers)


def _letter(name: str, answer: str, choices: dict[str, str]) -> str:
    readings = {
        letter
        for index, (letter, text) in enumerate(choices.items())
        if answer.lower() in (text.lower(), str(index)) or answer.upper().strip("().") == letter
    }
    if len(readings) != 1:
        cause = f"could mean {' or '.join(sorted(readings))}, so give its letter" if readings else "is none of them"
        raise PoliaError(f"with '{name}', give a letter, a choice's text or its index from 0; {answer!r:.40} {cause}")
    return readings.pop()
