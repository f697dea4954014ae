"""Finds a completion's answer, and compares it with the reference by rule. docs/answers.md gives the rules."""

import re
from functools import lru_cache

from .conclusions import concluded, first_sentence
from .options import MAX_TEXT_LENGTH, same_option
from .tags import after_reasoning, extract_answer, tagged_answers
from .values import same_value
from .wording import plain, words

_BOX = re.compile(r"\\boxed ?\{")
_BRACE = re.compile(r"\\.|[{}]")
_ANNOUNCEMENT = re.compile(
    r"\b(?:the )?(?:(?:final|correct|best|right) )?(?:answer|(?<=correct )(?:option|choice))"
    r"(?: letter| to (?:the|this|your) question)?"
    r"(?:\*{0,2}:| is\b(?:,? (?:therefore|thus|definitely|clearly),?)?:?|(?<=final answer)\*{0,2}(?=\n))"
    r"(?:\*\*(?=\s))?\s*+|(?:答案|正确选项)(?:应该?)?(?:[是为选][:\uff1a]?|[:\uff1a])\s*+|(?:故|所以|因此)选(?!项)择?[:\uff1a]?\s*+",
    re.IGNORECASE,
)
_BLANK_LINE = re.compile(r"\n[ \t\r]*+\n")
_BARE_ANSWER = re.compile(r"\(?[A-Z](?:\)|[.):] .{1,60})?|-?[0-9][0-9.,/]*+|(?i:yes|no|true|false)")


def final_answer(completion: str) -> str | None:
    """The answer of any model: in our tag, else marked as final or concluded after the reasoning, else all of that.

    None if there are several, or if the completion stops inside its reasoning.
    """
    if tagged_answers(completion):
        return extract_answer(completion) or None
    text = after_reasoning(completion)
    return (_boxed(text) if _BOX.search(text) else _announced(text)) or None


def _boxed(text: str) -> str | None:
    """What every box holds, if they all hold the same."""
    *earlier, last = (_up_to_closing_brace(rest) or "" for rest in _BOX.split(text)[1:])
    return last if all(_agree(boxed, last) for boxed in set(earlier)) else None


def _agree(first: str, second: str) -> bool:
    return same_answer(first, second) or same_answer(second, first)


def _up_to_closing_brace(text: str) -> str | None:
    depth = 1
    for brace in _BRACE.finditer(text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[: brace.start()].strip()
    return None


def _announced(text: str) -> str | None:
    """The paragraph after the last "Answer:", unless it comes straight after another that differs."""
    parts = _ANNOUNCEMENT.split(text)
    if len(parts) == 1:
        return _closing_line(text.strip())
    parts[-1] = first_sentence(_BLANK_LINE.split(parts[-1].strip())[0])
    if len(parts) > 2 and len(parts[-2].split()) <= 3:
        earlier, last = (words(plain(part[:MAX_TEXT_LENGTH])) for part in parts[-2:])
        if earlier[: len(last)] not in ((), last) and not _agree(*parts[-2:]):
            return None
    return parts[-1].strip()


def _closing_line(text: str) -> str:
    """A letter, number or verdict that stands alone after an explanation; else a conclusion, or the whole text."""
    *before, last = _BLANK_LINE.split(text)
    explained = before and len(before[-1].split()) > 3 and not _is_bare(before[-1])
    return last.strip() if explained and _is_bare(last) else concluded(text) or text


def _is_bare(text: str) -> bool:
    return bool(_BARE_ANSWER.fullmatch(plain(text[:MAX_TEXT_LENGTH])))


def same_answer(answer: str, reference: str, question: str = "", *, decimals: int | None = None) -> bool:
    """Whether `answer` gives the reference and no other candidate.

    Args:
        question: where the options of a multiple-choice question are read from.
        decimals: both numbers are rounded to this many places first.
    """
    if max(len(answer), len(reference)) > MAX_TEXT_LENGTH:
        return answer.strip() == reference.strip()
    return _same_short_answer(answer.strip(), reference.strip(), question, decimals)


@lru_cache(4096)
def _same_short_answer(answer: str, reference: str, question: str, decimals: int | None) -> bool:
    if answer == reference:
        return bool(answer)
    answer, reference = plain(answer), plain(reference)
    if announcement := _ANNOUNCEMENT.match(answer):
        answer = plain(answer[announcement.end() :])
    if not answer or answer == reference:
        return bool(answer)
    picked = same_option(answer, reference, question)
    return same_value(answer, reference, question, decimals) if picked is None else picked
