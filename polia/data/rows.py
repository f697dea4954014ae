"""One example of a data set."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .chats import Turn
from .images import ImageSource

Box = tuple[float, float, float, float]  # x_min, y_min, x_max, y_max


@dataclass(frozen=True)
class Row:
    question: str  # of a chat, the text of its last turn
    images: tuple[ImageSource, ...] = ()
    answer: str | None = None
    boxes: tuple[Box, ...] = ()  # in pixels of the first image, as displayed
    extra: Mapping[str, Any] = field(default_factory=dict)  # every other column
    positive_crop: ImageSource | None = None  # V-Zero's views, where the row brings its own
    negative_crop: ImageSource | None = None
    answer_box: Box | None = None  # where the answer is a box; `answer` is then its text
    other_answers: tuple[str, ...] = ()  # that are right too
    labels: tuple[str, ...] = ()  # one for each box, or none
    turns: tuple[Turn, ...] = ()  # the whole prompt, where it is more than the images and then the question
    completion: str | None = None  # for a warm start to fit
    # In a detection set, the region around all labelled objects, in fractions of the image's sides.
    scene: Box | None = field(default=None, compare=False)
    nothing_to_box: bool = field(default=False, compare=False)  # its boxes are an empty list, not left out
    is_chat: bool = field(default=False, compare=False)  # whether its source wrote it as messages
    record: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)  # as its source has it

    @property
    def chat(self) -> tuple[Turn, ...]:
        return self.turns or (Turn("user", (*[None] * len(self.images), self.question)),)

    @property
    def answers(self) -> tuple[str, ...]:
        return () if self.answer is None else (self.answer, *self.other_answers)


def all_boxes(row: Row) -> tuple[Box, ...]:
    return row.boxes if row.answer_box is None or row.answer_box in row.boxes else (*row.boxes, row.answer_box)


def is_proper(box: Box) -> bool:
    return box[2] > box[0] and box[3] > box[1]


def box_text(box: Box) -> str:
    return f"[{', '.join(f'{number:g}' for number in box)}]"
