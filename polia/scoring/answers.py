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
# A number with its sign and decimals, a word, or a sign that changes what a number means.
_TOKEN = re.compile(
    r"(?P<number>(?:(?<!\w)-)?(?:[0-9]{1,3}(?:,[0-9]{3})++(?![0-9])|[0-9]++|(?<!\w)(?=\.[0-9]))(?:\.[0-9]++)?)"
    r"|[^\W0-9_]++|[+/^<>=]"
)


def extract_answer(completion: str) -> str | None:
    """What the completion's `<answer>` tag holds. With no such tag, or with several, there is no answer."""
    _, *answers = completion.split("<answer>", 2)
    return answers[0].partition("</answer>")[0].strip() if len(answers) == 1 else None


def is_correct(completion: str, reference: str) -> bool:
    """Ignores case, punctuation, articles, and how a number or a truth value is written."""
    answer = extract_answer(completion)
    return answer is not None and _normalize(answer) == _normalize(reference)


def _normalize(text: str) -> list[str | Decimal]:
    text = unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-").strip()
    tokens = [
        Decimal(match[0].replace(",", "")) if match["number"] else _SYNONYMS.get(match[0], match[0])
        for match in _TOKEN.finditer(_LEADING_ARTICLE.sub("", text))
    ]
    return [token for token in tokens if token != "the"] or [text]
