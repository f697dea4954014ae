"""Reads a completion's text and boxes from its sampled ids."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..data.rows import Box
from ..models.prompts import Prompt
from ..models.vocabulary import Vocabulary
from ..scoring.boxes import find_boxes
from .interface import Completion


@dataclass(frozen=True)
class Rollout:
    prompt: Prompt
    completion: Completion
    text: str  # without the end token
    boxes: list[Box]  # in pixels of the original image
    spans: list[tuple[int, int]]  # for each box, the tokens [start, stop) that overlap its numbers


def read_rollout(prompt: Prompt, completion: Completion, vocabulary: Vocabulary) -> Rollout:
    token_ids = completion.token_ids if completion.truncated else completion.token_ids[:-1]
    pieces = [vocabulary.piece(token) for token in token_ids]
    ends = list(accumulate(map(len, pieces)))
    found = find_boxes("".join(pieces), prompt.frame_size)
    return Rollout(
        prompt,
        completion,
        vocabulary.decode(token_ids),
        [prompt.to_pixels(match.box) for match in found],
        [(bisect_right(ends, match.start), bisect_left(ends, match.stop) + 1) for match in found],
    )


def read_written(prompt: Prompt, token_ids: Sequence[int], written: Sequence[bool], vocabulary: Vocabulary) -> Rollout:
    """For another trainer's completion. Padding and a tool's text are not the model's grounding, so are blanked."""
    blank = vocabulary.encode("?")[0]
    visible = [token if own else blank for token, own in zip(token_ids, written, strict=True)]
    return read_rollout(prompt, Completion(visible, [], truncated=True), vocabulary)
