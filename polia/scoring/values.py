"""Compares two plain texts as numbers, formulas, truth values or words."""

import re

from .counting import adds_nothing, stem
from .formulas import same_formula
from .quantities import Quantity, read_number, read_quantity, same_number, units_differ_in_case
from .wording import DOUBTS, HEDGES, words

_NAMED = re.compile(r"^(?:m? ?(?:\\angle|∠) ?)?(?:[^\W\d_]{1,3}|\\[a-z]+)(?:_\{?\w+\}?)? ?= ?(?=[^=]+$)", re.I)
# "No, it is not" gives a verdict, and "no idea" does not.
_VERDICT = re.compile(
    r"(?:yes|no|true|false)(?: ?[-,.;:!\n\u2014]\W*+(?=[^\W\d])| (?=(?:it|there|they|the|he|she|this|that)\b))", re.I
)
_SENTENCE = re.compile(r"([\w '-]+?) (?:is|are|was|were) (?:(on|in|at|to|of) )?(.+?)(?: in colou?r)?", re.I)
_PRONOUNS = {"it", "they", "this", "that", "he", "she"}


def same_value(answer: str, reference: str, question: str = "", decimals: int | None = None) -> bool:
    if _same_phrase(answer, reference, question, decimals):
        return True
    # A model that was not trained to be brief says "The suit is orange". All but the value must echo the question.
    if not (sentence := _SENTENCE.fullmatch(answer)):
        return False
    subject, preposition, value = sentence.groups("")
    asked = {*words(question)} - HEDGES
    if not {*words(subject)} <= asked | _PRONOUNS:
        return False
    readings = [f"{preposition} {value}".strip(), *[value] * (preposition.casefold() in asked)]
    return any(_same_phrase(reading, reference, question, decimals) for reading in readings)


def _same_phrase(answer: str, reference: str, question: str, decimals: int | None) -> bool:
    if answer == reference:
        return True
    if words(reference) in (("yes",), ("no",)) and _VERDICT.match(answer):
        verdict, *rest = words(answer)
        taken_back = rest[:1] == ["or"] or (verdict == "yes" and rest[-1:] == ["not"])
        doubted = {"no" if verdict == "yes" else "yes", *DOUBTS} & {*rest}
        return (verdict,) == words(reference) and not taken_back and not doubted
    if units_differ_in_case(answer, reference):
        return False
    if ("=" in answer) != ("=" in reference):
        answer, reference = _NAMED.sub("", answer), _NAMED.sub("", reference)
    given, wanted = read_quantity(answer), read_quantity(reference)
    if (same := _same_amount(given.amount, wanted.amount, decimals)) is not None:
        return same and _units_agree(given, wanted, question)
    return words(answer) == words(reference) != ()


def _same_amount(answer: str, reference: str, decimals: int | None) -> bool | None:
    """None unless both are mathematics."""
    given, wanted = read_number(answer), read_number(reference)
    if given is not None and wanted is not None:
        return same_number(given, wanted, decimals)
    return same_formula(answer, reference, decimals)


def _units_agree(given: Quantity, wanted: Quantity, question: str) -> bool:
    given_noun, wanted_noun = ([*map(stem, quantity.noun.split())] for quantity in (given, wanted))
    if given.unit or given.noun:
        if wanted.unit or wanted.noun:
            return (given.unit, given_noun) == (wanted.unit, wanted_noun)
        return adds_nothing(given, question)
    # "2" answers "How many cups?" as "2 cups" does, but "10" is not "10 Downing Street".
    return not wanted.noun or {*wanted_noun} <= {*map(stem, re.findall(r"\w+", question.casefold()))}
