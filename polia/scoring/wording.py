"""Takes out of a short answer whatever is only a way of writing it."""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal

Word = str | Decimal

DIGITS = r"(?:[0-9]{1,3}(?:,[0-9]{3})++(?![0-9])|[0-9]++|(?<!\w)(?=\.[0-9]))(?:\.[0-9]++)?"
SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12, "lakh": 10**5, "crore": 10**7}
DOUBTS = frozenset({"maybe", "perhaps", "possibly", "either", "unless", "unsure", "alternatively"})
HEDGES = DOUBTS | {"or", "not", "nor", "neither", "except"}

_BELOW_TWENTY = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {word: value for value, word in enumerate(_BELOW_TWENTY.split())}
_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_ONE_TO_NINE = "|".join(_BELOW_TWENTY.split()[1:10])
_TO_99 = rf"(?:(?:{_TENS.replace(' ', '|')})(?:[ -](?:{_ONE_TO_NINE}))?|{_BELOW_TWENTY.replace(' ', '|')})\b"
_TO_999 = rf"{_TO_99}(?:[ -]hundred\b(?:(?: and)?[ -]{_TO_99})?)?"
_NUMBER_IN_WORDS = re.compile(rf"\b{_TO_999}(?:[ -](?:{'|'.join(SCALES)})\b(?:(?: and)?[ -]{_TO_999})?){{0,3}}")

_SYNONYMS = {"true": "yes", "false": "no", "&": "and"}
# "a" goes only where it opens a phrase: in "A", "A, B" and "a or b" it is an option letter.
_LEADING_ARTICLE = re.compile(r"^an? +(?!(?:or|and)\b)(?=\w\w)")
_NUMBER = re.compile(f"({DIGITS})")
_HYPHEN = re.compile(r"(?<=[^\W\d_])-(?=[^\W\d_]{2})")
# Any other sign may be the point of the answer, as a suit, a sharp or a currency is.
_PUNCTUATION = ".,;:!?'\"[]_\\\u00a1\u00bf\u2010\u2014\u2022\u3001\u00ae\u00a9"
# These two are signs in a ratio and in a factorial.
_RATIO, _FACTORIAL = re.compile("(?<=[0-9]) ?: ?(?=[0-9])"), re.compile(r"(?:(?<=\b[a-z])|(?<=[0-9)]))!")
_BRACED_EXPONENT = re.compile(r"\^\{(-?[0-9]++)\}")
_WRAPPERS = " \t\n*()'\""

# In order. The first two come before NFKC, which would make 102 of 10² and 11/2 of 1½.
_RAISED = re.compile("[\u2070\u00b9\u00b2\u00b3\u2074-\u207b]+")
_GLUED_FRACTION = re.compile("(?<=[0-9])(?=[\u00bc-\u00be\u2150-\u215e])")
_SIGNS = str.maketrans(
    {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{FRACTION SLASH}": "/", "\u3002": ".", "\N{MUSIC SHARP SIGN}": "#"}
    | dict.fromkeys("\u2018\u2019\N{PRIME}", "'")
    | dict.fromkeys("\u201c\u201d\u00ab\u00bb\u300a\u300b\u300c\u300d", '"')
    | dict.fromkeys("\ufe0e\ufe0f", "")  # they choose how a symbol is drawn
)


def _primes(marks: re.Match[str]) -> str:
    return "\N{PRIME}" * (len(marks[0]) + marks[0].count('"'))


_MARKUP: list[tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]] = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<!\\)\$\$?((?:[^$\\]|\\.)++)\$\$?(?![0-9])", r"\1"),
        (r"(?<!\\)\\[()\[\]!]|\\(?:left|right|displaystyle)\b|`", ""),
        (r"(?<!\\)\\[,;: ]", " "),
        (r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox) ?\{([^{}]*+)\}", r" \1"),
        (r"(?s)^\s*+\\boxed ?\{((?:(?!\\boxed).)*)\}[\s.]*+$", r"\1"),
        (r"\^ ?(?:\\circ\b|\{ ?\\circ ?\})|\\degree\b", "°"),
        (r"\\([%$#&])", r"\1"),
        (r"\bper cent\b", "percent"),
        (r"\{,\}", ","),
        (r"\\[dt]frac", r"\\frac"),
        (r"(?<![\w)])\*\*|\*\*(?![\w(-])", ""),
        (r"[^\S\n]++", " "),
        (r"^([^*]*\w)\*\.?$", "\\1\N{ASTERISK OPERATOR}"),  # with no partner it is a star, as in A*
        (r"\^?\\prime\b|\^\{\\prime\}", "'"),
        # Quotation marks come in pairs. What is left after a number or a variable is a prime.
        (r"""(?<![\w)}'"°])(['"])(?=\S)((?:(?!\1).|(?<=\w)'(?=\w))++)\1""", r"\2"),
        (r"""(?i)(?<=[\w)}])(?<![a-z]{4})['"]++(?![a-z]{3}|(?:[stdm]|ll|re|ve)\b)""", _primes),
        (r"^([A-Z])!$", r"\1"),  # after a number or a variable, it is a factorial
    )
]


def plain(text: str) -> str:
    """Without Markdown, LaTeX's decoration, quotes and closing punctuation. Case and signs stay."""
    text = _GLUED_FRACTION.sub(" ", _RAISED.sub(r"^{\g<0>}", text.replace("\u00ba", "°")))
    text = unicodedata.normalize("NFKC", text).translate(_SIGNS)
    for pattern, replacement in _MARKUP:
        text = pattern.sub(replacement, text)
    return text.lstrip(' \n*"').rstrip(' \n*".,;:')


def in_digits(text: str) -> str:
    """In lower case, with each number that is written in words turned into digits."""
    return _NUMBER_IN_WORDS.sub(_digits, text.casefold())


def _digits(match: re.Match[str]) -> str:
    total = group = 0
    for word in re.split("[ -]", match[0]):
        if word in SCALES:
            total, group = total + group * SCALES[word], 0
        else:
            group = group * 100 if word == "hundred" else group + _VALUES.get(word, 0)
    return str(total + group)


def words(text: str) -> tuple[Word, ...]:
    """The words, numbers and signs of a plain text, without case, punctuation and articles."""
    text = _BRACED_EXPONENT.sub(r"^\1 ", text)
    text = _LEADING_ARTICLE.sub("", _HYPHEN.sub(" ", in_digits(text)).lstrip(_WRAPPERS).rstrip(_WRAPPERS + "."))
    text = _FACTORIAL.sub(" factorial ", _RATIO.sub("\N{RATIO}", text))
    found: list[Word] = []
    for index, part in enumerate(_NUMBER.split(text)):
        if index % 2:
            found.append(Decimal(part.replace(",", "")))
        else:
            found += [_SYNONYMS.get(word, word) for word in "".join(map(_spaced, part)).split() if word != "the"]
    return tuple(found)


def _spaced(character: str) -> str:
    """Letters and their marks stay in their word, punctuation divides words, and any other sign stands alone."""
    category = unicodedata.category(character)
    if category[0] in "LMN":
        return character
    return " " if category in ("Cc", "Cf") or character in _PUNCTUATION else f" {character} "
