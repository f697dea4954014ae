"""Decides whether the unit or noun after a number can be dropped: only where it leaves the number's meaning alone."""

import re
from itertools import takewhile

from .quantities import UNITS, Quantity, is_symbol

_COUNTED = re.compile(
    r"(?:how many|what number of|(?:what is|what's|find|give|count) the (?:total )?number of|\bcount(?= the| all))"
    r" (?:all )?(?:of )?(?:the |these |those |more )?([^?\n]{0,200})"
)
_WORD = re.compile(r"[^\W\d_]+|[^\w\s]")
_AFTER_A_NOUN = (
    "am is are was were do does did can could will would should have has had in on at of to for from by with that "
    "there than each left total altogether overall visible shown present remaining , ."
)
_PHRASE_ENDS = frozenset(_AFTER_A_NOUN.split())
_PLURALS = {"people": "person", "men": "man", "women": "woman", "children": "child", "mice": "mouse", "teeth": "tooth"}
_PLURALS |= {"geese": "goose", "leaves": "leaf", "knives": "knife", "shelves": "shelf", "vertices": "vertex"}
_PLURALS |= {name: name for name in ("fish", "sheep", "deer", "cattle", "aircraft")}


def stem(word: str) -> str:
    """The same for a noun and its plural."""
    return _PLURALS.get(word, word).rstrip("eisy")


_ANYTHING = frozenset(map(stem, ("object", "item", "thing", "them")))
# A general noun, then those that it covers or that mean the same. Either may answer a question about the other.
_KINDS = (
    "people man woman child kid boy girl adult player student guy lady pedestrian passenger worker rider skier surfer",
    "animal dog cat bird horse cow sheep elephant zebra giraffe bear duck goat pig fish deer puppy kitten",
    "vehicle car bus truck van motorcycle bike bicycle train boat plane airplane taxi",
    "fruit apple orange banana pear lemon strawberry",
    "shape circle square triangle rectangle cube sphere cylinder",
    *("child kid boy girl", "piece slice", "television tv", "airplane plane aircraft jet", "bicycle bike"),
)
_COVERS = {(stem(kind.split()[0]), stem(noun)) for kind in _KINDS for noun in kind.split()[1:]}


def _is_plural(word: str) -> bool:
    return word in _PLURALS or (word.endswith("s") and not word.endswith(("ss", "us")))


def _noun_phrase(text: str) -> list[str]:
    """The words that open a text, up to its noun: "red cups" of "red cups stand on the table"."""
    phrase = list(takewhile(lambda word: word not in _PHRASE_ENDS, _WORD.findall(text.replace("-", " "))))
    ends = (
        i + 1 for i, word in enumerate(phrase) if _is_plural(word) and not any(map(_is_plural, phrase[i + 1 :][:1]))
    )
    return phrase[: next(ends, None)]


def adds_nothing(given: Quantity, question: str) -> bool:
    """Whether a quantity answers the question as its bare number does."""
    question = question.casefold()
    asked = [*map(stem, _noun_phrase("".join(_COUNTED.findall(question)[-1:])))]
    if given.unit:
        named = {UNITS[word] for word in _WORD.findall(question.replace("percentage", "%")) if word in UNITS}
        return not asked or "unit" in named or given.unit.startswith(tuple(named))
    if not (phrase := _noun_phrase(given.noun)):
        return True
    said = [*map(stem, phrase)]
    if not asked or asked[-1] in _ANYTHING:
        # A word that scales a number stays singular after it, as in "5 lakh", and a noun does not.
        is_noun = _is_plural(phrase[-1]) or given.amount == "1" or is_symbol(phrase[0])
        return is_noun or {*said} <= {*map(stem, _WORD.findall(question))}
    # "2 red cups" answers "How many cups?", but not "How many blue cups?".
    if {(said[-1], asked[-1]), (asked[-1], said[-1])} & _COVERS:
        said[-1] = asked[-1]
    return {*said} <= {*asked, *_ANYTHING} or said[-len(asked) :] == asked
