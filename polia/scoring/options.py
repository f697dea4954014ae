"""Reads the options of a multiple-choice question, and which of them a text picks."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache

from .quantities import units_differ_in_case
from .values import same_value
from .wording import HEDGES, plain, words

MAX_TEXT_LENGTH = 2_000

Options = Mapping[str, str]  # a capital letter, and its plain text

_LINE_LABEL = re.compile(r"^[ \t]*+(?:[-*] )?(\(?)([A-Za-z])([.):\uff1a])", re.MULTILINE)
_INLINE_LABEL = re.compile(r"(?<![^\s,;:?])(\(?)([A-Z])([.):\uff1a])")
_HEADING = re.compile(r"\b(?:options|choices)\b", re.IGNORECASE)

_LETTER = r"(?:(?:option|choice|letter)s?:? )?[(\[']?((?-i:[A-Za-z]))(?![\w'-]\w|\w)[)\]']?"
_ONE_LETTER = re.compile(_LETTER, re.IGNORECASE)
_LETTERS = re.compile(rf"[(\[{{]?{_LETTER}(?:(?:,? and |[,;&] ?| & | ){_LETTER})*+[)\]}}]?", re.IGNORECASE)
_LETTER_AND_TEXT = re.compile(rf"{_LETTER}((?: ?[.:,]| -)?\s*+)(.+)", re.IGNORECASE | re.DOTALL)
_ARTICLE = re.compile(r"\ba (?!(?:or|and|is)\b)(?=\w\w)")


def same_option(answer: str, reference: str, question: str) -> bool | None:
    """Whether two plain texts pick the same options. None if the reference picks none."""
    # Where the question shows no options, they may be in the image.
    options = read_options(question) or dict.fromkeys([*"ABCDEFGH", *re.findall("^[A-Z]$", reference)], "")
    if not (wanted := _picks(reference, options, is_reference=True)):
        return None
    if len(listed := min(wanted)) > 1 and answer.isalpha() and answer.isupper():
        answer = " ".join(answer)
    given = _picks(answer, options) or _with_text(answer, options, question)
    # Letters that a reference gives out of order are a ranking, not a set.
    if list(listed) == sorted(listed):
        given = {"".join(sorted(letters)) for letters in given}
    return bool(given) and given <= wanted


@lru_cache(1024)
def read_options(question: str) -> Options:
    if options := _longest_run(question, _LINE_LABEL.finditer(question)):
        return options
    # Within a line, "A." may close a sentence about a point: it needs a heading before it, or brackets.
    start = heading.end() if (heading := _HEADING.search(question)) else len(question)
    labels = (label for label in _INLINE_LABEL.finditer(question) if label[1] or label.start() >= start)
    return _longest_run(question, labels)


def _longest_run(question: str, labels: Iterable[re.Match[str]]) -> Options:
    """Of labels in one style that go A, B, and so on. The later run wins a tie."""
    runs: list[list[re.Match[str]]] = []
    growing: dict[tuple[str, bool, str], list[re.Match[str]]] = {}
    for label in labels:
        style, position = (label[1], label[2].isupper(), label[3]), ord(label[2].upper()) - ord("A")
        if position == 0:
            growing[style] = [label]
            runs.append(growing[style])
        elif position == len(growing.get(style, ())):
            growing[style].append(label)
    run = max(reversed(runs), key=len, default=[])
    if len(run) < 2:
        return {}
    letters = [label[2].upper() for label in run]
    stops = [label.start() for label in run[1:]] + [len(question)]
    texts = (question[label.end() : stop].partition("\n")[0] for label, stop in zip(run, stops, strict=True))
    return {letter: plain(text[:MAX_TEXT_LENGTH].rstrip(" ,;\r")) for letter, text in zip(letters, texts, strict=True)}


def _picks(text: str, options: Options, *, is_reference: bool = False) -> set[str]:
    """Each reading of the text, as its letters. There are several where options have the same text."""
    # A label comes before an option whose text is that letter, and a text such as "A and B" before a list.
    if (lone := _ONE_LETTER.fullmatch(text)) and lone[1] in options:
        return {lone[1]}
    if exact := {letter for letter, option in options.items() if option and option == text}:
        return exact
    if _LETTERS.fullmatch(text):
        letters = "".join(re.findall(r"\b[A-Z]\b", text.upper()))
        is_list = {*letters} <= options.keys() and len({*letters}) == len(letters)
        if is_list and (len(letters) == 1 or options[letters[0]] != letters[1:]):  # "(B) C" may be a label and its text
            return {letters}
    if by_text := _with_text(text, options):
        return by_text
    if not (labelled := _LETTER_AND_TEXT.fullmatch(text)) or (letter := labelled[1].upper()) not in options:
        return set()
    if letter in _with_text(plain(labelled[3]), options):
        return {letter}
    # Without a mark after it, the letter may be the article. A reference such as "E. coli" is no label either.
    is_label = text[labelled.end(1) : labelled.start(3)].strip(" ") and text[labelled.start(3) - 1].isspace()
    explained = is_label and not is_reference and _only_explains(letter, labelled[3], "\n" in labelled[2], options)
    return {letter} if explained else set()


def _with_text(text: str, options: Options, question: str = "") -> set[str]:
    written = {
        letter: option for letter, option in options.items() if option and not units_differ_in_case(text, option)
    }
    exact = {letter for letter, option in written.items() if option.casefold() == text.casefold()}
    return exact or {letter for letter, option in written.items() if same_value(text, option, question)}


def _only_explains(letter: str, rest: str, on_new_line: bool, options: Options) -> bool:
    """Whether what follows a letter keeps to that option, and names no other."""
    if units_differ_in_case(rest, options[letter]):
        return False
    # `words` drops "the", and after it a capital A is kept as a label.
    said, own = _joined(f"the {_ARTICLE.sub('', rest)}"), _joined(options[letter])
    if own.strip() and own not in said and not on_new_line and not said.startswith(" because "):
        return False
    others = [name for other, text in options.items() if other != letter for name in (other, text) if words(name)]
    # An option that is part of this one, as "dog" is of "big dog", is named only if it stands again.
    beyond = said.replace(own, " ") if own.strip() else said
    return not any(name in (beyond if name in own else said) for name in map(_joined, (*others, *HEDGES)))


def _joined(text: str) -> str:
    return f" {' '.join(map(str, words(text)))} "
