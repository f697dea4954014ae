"""Rule-based comparison of a short answer with its reference."""

import re
import unicodedata
from decimal import Decimal

_NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty"
)
_SYNONYMS: dict[str, str | Decimal] = {
    "true": "yes",
    "false": "no",
    **{word: Decimal(value) for value, word in enumerate(_NUMBER_WORDS.split())},
}
# "a" goes only where it opens a phrase: in "A", "A, B" and "a or b" it is an option letter.
_LEADING_ARTICLE = re.compile(r"^an? +(?!(?:or|and)\b)(?=\w\w)")
_NUMBER = re.compile(r"((?:[0-9]{1,3}(?:,[0-9]{3})++(?![0-9])|[0-9]++|(?<!\w)(?=\.[0-9]))(?:\.[0-9]++)?)")
_HYPHEN = re.compile(r"(?<=[^\W\d_])-(?=[^\W\d_]{2})")
_RAISED = re.compile("[\u2070\u00b9\u00b2\u00b3\u2074-\u207b]+")
# Unicode files these under punctuation, but each changes what a formula means.
_OPERATORS = "-/*^()"
_WRAPPERS = " \t\n*()'\""


def extract_answer(completion: str) -> str | None:
    """What the completion's `<answer>` tag holds. With no such tag, or with several, there is no answer."""
    _, *answers = completion.split("<answer>", 2)
    return answers[0].partition("</answer>")[0].strip() if len(answers) == 1 else None


def is_correct(completion: str, reference: str, *, needs_tag: bool = True) -> bool:
    """Ignores case, punctuation, articles, and how a number or a truth value is written.

    Without `needs_tag`, a completion with no `<answer>` is taken whole as the answer.
    """
    answer = extract_answer(completion) if needs_tag or "<answer>" in completion else completion
    return answer is not None and _normalize(answer) == _normalize(reference)


def _normalize(original: str) -> list[str | Decimal]:
    text = unicodedata.normalize("NFKC", _RAISED.sub(r"^\g<0>", original)).casefold().replace("\N{MINUS SIGN}", "-")
    text = _LEADING_ARTICLE.sub("", _HYPHEN.sub(" ", text).lstrip(_WRAPPERS).rstrip(_WRAPPERS + "."))
    tokens: list[str | Decimal] = []
    for index, part in enumerate(_NUMBER.split(text)):
        if index % 2:
            tokens.append(Decimal(part.replace(",", "")))
        else:
            tokens += [_SYNONYMS.get(word, word) for word in "".join(map(_spaced, part)).split() if word != "the"]
    return tokens or [original]


def _spaced(character: str) -> str:
    """Letters and their marks stay in their word, a mathematical sign stands alone, and the rest divides words."""
    category = unicodedata.category(character)
    if category[0] in "LMN":
        return character
    return f" {character} " if category == "Sm" or character in _OPERATORS else " "
