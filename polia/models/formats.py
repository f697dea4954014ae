"""The form of reply that a prompt asks for. The format reward and the warm start follow it."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

_MOST_TAGS = 8
_TAG = re.compile(r"<([a-z_]{2,20})>")
_ALWAYS_A_TAG = ("think", "thinking", "rethink", "answer")
_NOT_A_REPLY = ("image", "video", "box", "ref")


class ReplyFormat(NamedTuple):
    tags: tuple[str, ...] = ("think", "rethink")  # the parts before the answer, in order
    answer: Literal["tag", "boxed", "plain"] = "tag"
    boxes: bool = True


@lru_cache(256)
def asked_format(instructions: str) -> ReplyFormat | None:
    """None for text that names neither a tag nor `\\boxed`."""
    named = [tag for tag in dict.fromkeys(_TAG.findall(instructions)) if tag not in _NOT_A_REPLY]
    # A word that is never closed, as in "Answer: <number>", stands for a value.
    tags = [x for x in named if x in _ALWAYS_A_TAG or f"</{x}>" in instructions or f"<{x}> tag" in instructions]
    if not tags and "\\boxed" not in instructions:
        return None
    return ReplyFormat(
        tuple(tag for tag in tags if tag != "answer")[:_MOST_TAGS],
        "tag" if "answer" in tags else "boxed" if "\\boxed" in instructions else "plain",
        bool(re.search(r"box(?!ed)|coordinates", instructions, re.I)),
    )
