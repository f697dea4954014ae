"""Tells the tags that structure a completion from those that it only mentions."""

import re

_LONG_SPELLING = re.compile("<(/?)thinking>")
_NAME = "(?:think|rethink|answer)"
_EMPTY_PAIR = rf"<{_NAME}>(?: and | ?(?:\.\.\.|…)? ?)</{_NAME}>"
_QUOTED = re.compile(
    # Within a sentence, as in the instruction; a run of them is as long as the format at most.
    rf"(?:(?<=[^>\s] )|(?<=[`'\"(]))(?:{_EMPTY_PAIR} ?){{1,3}}+(?!\s*+\Z)"
    rf"|(?<=`)</?{_NAME}>(?=`)|(?<=\w )<{_NAME}>(?= tags?\b(?!\s*+</))"
)
_REASONING_TAG = re.compile("<(/?)(?:re)?think>")
_REASONING_END = re.compile("</(?:re)?think>")
_CLOSED_ANSWER = re.compile(r"<answer>(?!\s*+</)(?:(?!</?(?:think|rethink|answer)>).)*+</answer>", re.DOTALL)


def unquoted(completion: str) -> str:
    """Without the tags that it only mentions, and with `<thinking>` spelled `<think>`."""
    return _QUOTED.sub("", _LONG_SPELLING.sub(r"<\1think>", completion))


def after_reasoning(completion: str) -> str:
    """Nothing if it stops inside its reasoning."""
    text = _REASONING_END.split(unquoted(completion))[-1]
    return "" if _REASONING_TAG.search(text) else text


def tagged_answers(completion: str) -> list[str]:
    """What each `<answer>` holds. Those in the reasoning are drafts, which count only where there is no other."""
    text = unquoted(completion)
    answers = _outside_reasoning(text).split("<answer>")[1:] or _CLOSED_ANSWER.findall(text)
    return [answer.removeprefix("<answer>").partition("</answer>")[0].strip() for answer in answers]


def _outside_reasoning(text: str) -> str:
    first, *rest = _REASONING_TAG.split(text)
    parts, is_open = [first], True  # a chat template may have opened it
    for closes, part in zip(rest[::2], rest[1::2], strict=True):
        if closes and is_open:
            parts.pop()
        parts.append(part)
        is_open = not closes
    return "".join(parts)


def extract_answer(completion: str) -> str | None:
    """What the completion's `<answer>` tag holds. With no such tag, or with several, there is no answer."""
    answers = tagged_answers(completion)
    return answers[0] if len(answers) == 1 else None
