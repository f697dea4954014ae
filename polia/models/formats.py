"""The form of reply that a prompt asks for. The format reward and the warm start follow it."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

_MOST_TAGS = 8
_TAG = re.compile(r"<([a-z_]{2,20})>")
_NOT_A_REPLY = ("image", "video", "box", "ref")


class ReplyFormat(NamedTuple):
    tags: tuple[str, ...] = ("think", "rethink")  # the parts before the answer, in order
    answer: Literal["tag", "boxed", "plain"] = "tag"
    boxes: bool = True


@lru_cache(256)
def asked_format(instructions: str) -> ReplyFormat | None:
    """None for text that names neither a tag nor `\\boxed`."""
    tags = [tag for tag in dict.fromkeys(_TAG.findall(instructions)) if tag not in _NOT_A_REPLY]
    if not tags and "\\boxed" not in instructions:
        return None
    return ReplyFormat(
        tuple(tag for tag in tags if tag != "answer")[:_MOST_TAGS],
        "tag" if "answer" in tags else "boxed" if "\\boxed" in instructions else "plain",
        bool(re.search(r"box(?!ed)|coordinates", instructions, re.I)),
    )
