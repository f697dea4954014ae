"""Reads the answer out of free sentences. Only evaluation does: a reward needs its tag."""

import re

from .options import MAX_TEXT_LENGTH
from .wording import DOUBTS, HEDGES, plain, words

# A full stop after a capital, or after a word such as "St", may close an abbreviation.
_SENTENCE_END = re.compile(
    r"(?:(?<=[^A-Za-z])|(?<=[a-z]{2})|(?<=\b[a-z])|(?<=No)|(?<=^[A-Z]))[.!?]\**+\s++(?=[A-Z*])|\u3002\s*+|\uff0c(?=因为)"
)
_CONCLUDES = re.compile(r"^\W*+(?:(?:so|therefore|thus|hence|in conclusion)\b|因此|所以|故|综上)", re.IGNORECASE)
_STATES = re.compile(
    r"\b(?:is|are|was|were|be|equals|has|have)(?: equal to| therefore| thus)?\b:?|等于|[是为有]", re.IGNORECASE
)
_VALUE = re.compile(r"(?:about |approximately |option )?(?:[-$]{0,2}\.?[0-9]|\\|\([A-Z]\))", re.IGNORECASE)
_PICKS = re.compile(r"(?:\b[Oo]ption |\()([A-Z])[)*]*+ is (?:the )?(?:correct|right|best|answer)\b")
_BOLD = re.compile(r"(?<![\w)])\*\*([^*]++)\*\*", re.ASCII)
_COUNTED = re.compile(r"(?:^|, )the (?:total )?number of ((?:[a-z]+ ){0,3}?[a-z]+s) ", re.IGNORECASE)
_DOUBT = re.compile(
    rf"\b(?:{'|'.join(sorted(DOUBTS))}|not sure)\b|^\W*+(?:or|actually|wait|however|correction|no(?=,))\b|或|也可能"
    r"|\b(?:or|might|could)(?: \w++){0,2} [*(]*+(?-i:[0-9]|[A-H]\b)",
    re.IGNORECASE,
)
_WITHDRAWS = re.compile(r"(?:^|\W)(?:if|actually|wait|might|could|but)\b|n't|或|不|可能", re.IGNORECASE)


def first_sentence(paragraph: str) -> str:
    """An announced answer less the explanation that follows it, unless that takes it back."""
    first, rest = [*_SENTENCE_END.split(paragraph, maxsplit=1), ""][:2]
    is_explanation = len(rest.split()) > 2 or not rest.isascii()
    return first if is_explanation and not _DOUBT.search(rest) else paragraph


def concluded(text: str) -> str | None:
    """The value that the last sentence to state one gives."""
    if words(text[:MAX_TEXT_LENGTH])[:1] in (("yes",), ("no",)):
        return None  # the verdict is the answer, and the rest explains it
    sentences = [part for line in text.splitlines() for part in _SENTENCE_END.split(line)]
    stated = [(index, value) for index, sentence in enumerate(sentences) if (value := _stated(sentence))]
    # Supporting figures often follow a value that is marked as the conclusion.
    marked = [pair for pair in stated if _is_marked(sentences[pair[0]])]
    # Words count only in a marked conclusion, and only where it gives no number or option.
    values = [pair for pair in marked if _VALUE.match(pair[1])]
    if not (candidates := values or marked or [pair for pair in stated if _VALUE.match(pair[1])]):
        return None
    index, value = candidates[-1]
    return None if any(map(_DOUBT.search, sentences[index + 1 :])) else value


def _is_marked(sentence: str) -> bool:
    return bool(_CONCLUDES.match(sentence) or _BOLD.search(sentence))


def _stated(sentence: str) -> str | None:
    """What a sentence puts in bold, or else after its last "is"."""
    if len(sentence) > MAX_TEXT_LENGTH or not (_STATES.search(sentence) or _CONCLUDES.match(sentence)):
        return None
    if HEDGES & {*words(sentence)} or _WITHDRAWS.search(sentence):
        return None
    if len(picked := _PICKS.findall(sentence)) == 1 and not re.search(r"\band\b", sentence):
        return f"({picked[0]})"
    if bold := _BOLD.findall(sentence):
        return bold[0] if len(bold) == 1 else None
    value = plain(_STATES.split(_CONCLUDES.sub("", sentence, count=1))[-1].rpartition("=")[2].lstrip(",\uff0c"))
    # The noun is kept, so that a count of something else is not taken for the one that was asked.
    return f"{value} {counted[1]}" if value.isdigit() and (counted := _COUNTED.search(sentence)) else value
