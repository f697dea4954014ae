"""Reads a prompt that is a chat, or that says where its images go, into turns of text and image slots."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import PoliaError

MAX_TURNS = 1_000
_ROLES = {"human": "user", "gpt": "assistant"} | {role: role for role in ("system", "user", "assistant")}
_PLACEHOLDER = re.compile(r"<image(?:[ _]?(\d{1,2}))?>(?! (?:tag|element))\n?")
_IMAGE_KEYS = ("image", "url", "path", "image_url")


class Turn(NamedTuple):
    role: str
    parts: tuple[str | None, ...]  # None stands for the row's next image

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if part)


def read_turns(column: str, messages: Sequence[Any]) -> tuple[list[Turn], list[Any]]:
    """From OpenAI's or ShareGPT's messages. Also returns the images that their parts hold themselves."""
    if len(messages) > MAX_TURNS:
        raise PoliaError(f"'{column}' has {len(messages):,} messages; the limit is {MAX_TURNS:,}")
    turns, images = [], list[Any]()
    for message in messages:
        match message:
            case {"tool_calls": [_, *_]}:
                raise PoliaError(f"'{column}' has tool calls, which only the TRL adapter takes")
            case {"role": str(role), "content": content} | {"from": str(role), "value": content} if role in _ROLES:
                parts = content if isinstance(content, list) else [content]
                turns.append(Turn(_ROLES[role], tuple(_read_part(column, part, images) for part in parts)))
            case _:
                raise PoliaError(
                    f"each message in '{column}' needs 'content', and a 'role' of system, user or assistant; "
                    f"found {message!r:.80}"
                )
    return turns, images


def _read_part(column: str, part: object, images: list[Any]) -> str | None:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case Mapping() if part.get("type") in ("image", "image_url"):
            own = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
            images += [] if own is None else [own.get("url", own) if isinstance(own, Mapping) else own]
            return None
    raise PoliaError(f"a message in '{column}' may hold text and images, not {part!r:.60}")


def place_images(turns: list[Turn], count: int, *, strict: bool) -> list[Turn]:
    """Gives each of `count` images a slot: the prompt's own, or else at the start of the first user turn.

    Placeholders that do not name each image once and in order are an error if `strict`, and otherwise stay text.
    """
    if slots := sum(part is None for turn in turns for part in turn.parts):
        if slots != count:
            raise PoliaError(f"the prompt has {slots} image parts, but the row has {count} images")
        return turns
    asked = [part for turn in turns if turn.role == "user" for part in turn.parts]
    numbers = [number for part in asked for number in _PLACEHOLDER.findall(part or "")]
    if numbers and numbers in ([""] * count, [str(number + 1) for number in range(count)]):
        return [turn._replace(parts=_split(turn.parts)) if turn.role == "user" else turn for turn in turns]
    if strict and "" in numbers:
        raise PoliaError(
            f"the prompt has {len(numbers)} <image> placeholders, but 'images' lists {count}; "
            "--columns images=NAME reads them from another column"
        )
    first = next(turn for turn in turns if turn.role == "user")
    return [turn._replace(parts=(None,) * count + turn.parts) if turn is first else turn for turn in turns]


def _split(parts: tuple[str | None, ...]) -> tuple[str | None, ...]:
    pieces: list[str | None] = []
    for part in parts:
        first, *others = _PLACEHOLDER.split(part or "")[::2]
        pieces += [first, *(piece for text in others for piece in (None, text))]
    return tuple(piece for piece in pieces if piece != "")


def with_ending(turns: Sequence[Turn], text: str) -> list[Turn]:
    """With a line of text at the end of the last turn."""
    *earlier, (role, parts) = turns
    joined = (*parts[:-1], f"{parts[-1]}\n{text}") if parts[-1] else (*parts, text)
    return [*earlier, Turn(role, joined if text else parts)]
