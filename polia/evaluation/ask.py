"""`polia ask`, and the same from Python."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image

from ..data.drawing import check_output, save_picture, with_boxes
from ..data.images import IMAGE_SUFFIXES, checked_size
from ..data.parsing import parse_row
from ..data.rows import Box, box_text, is_proper
from ..errors import PoliaError
from ..models import loading
from ..models.prompts import Prompt
from ..rollout.reading import Rollout
from ..scoring.answers import final_answer
from ..settings.parser import parse_settings
from ..terminal import printable
from .config import AskConfig
from .evaluator import SavedModelEvaluator, encoder_as_trained
from .options import AskInputs

_LAST_ANSWER = re.compile(r"<answer>(?:(?!<answer>).)*+\Z", re.S)


@dataclass(frozen=True)
class Reply:
    answer: str | None  # None if the model gave none, or several
    boxes: list[Box]  # in pixels of the image as displayed
    reasoning: str  # all that stands before the answer's tag
    output: str
    truncated: bool
    image: Image.Image = field(repr=False, compare=False)

    def draw(self) -> Image.Image:
        return with_boxes(self.image, self.boxes)


class Asker:
    """Loads a model once, and prompts it as it was trained. `options` are those of `polia ask`."""

    def __init__(self, model: str | Path, config: AskConfig | None = None, **options: Any) -> None:
        self._settings = replace(config, **options) if config else AskConfig(**options)
        self._settings.refuse_changed("here: a bad image is always an error", "skip_bad_rows")
        self._config, processor = loading.config_and_processor(model)
        self._encoder = encoder_as_trained(model, self._config, processor, self._settings)
        self._evaluator = SavedModelEvaluator(model, self._config, self._encoder, self._settings)

    def ask(self, image: Any, question: str) -> Reply:
        """`image` is a path, bytes or a Pillow image, or a list of them for one question."""
        return next(self.ask_each([image], question))

    def ask_each(self, images: Sequence[Any], question: str) -> Iterator[Reply]:
        """In batches. Every image is checked before the first is answered."""
        rows = [parse_row({"image": image, "question": question}, Path()) for image in images]
        for row in rows:
            if not row.images:
                raise PoliaError("a question needs an image")
            self._encoder.check_length(row, list(map(checked_size, row.images)), self._settings.max_prompt_length)
        return map(self._reply, self._evaluator.answer(rows))

    def _reply(self, rollout: Rollout) -> Reply:
        if rollout.boxes:  # raises if the frame was only a stand-in
            replace(self._encoder.settings, box_frame=self._settings.box_frame).completed_for(self._config)
        text, boxes = self._encoder.opening + rollout.text, [_within(x, rollout.prompt) for x in rollout.boxes]
        answer, reasoning = final_answer(text), _LAST_ANSWER.sub("", text).strip()
        reasoning = "" if reasoning == answer else reasoning
        parts = rollout.text, rollout.completion.truncated, rollout.prompt.images[0]
        return Reply(answer, list(filter(is_proper, boxes)), reasoning, *parts)

    def close(self) -> None:
        self._evaluator.close()


def _within(box: Box, prompt: Prompt) -> Box:
    left, top, right, bottom = (round(min(max(x, 0), prompt.image_size[i % 2]), 1) for i, x in enumerate(box))
    return left, top, right, bottom


def _images(place: Path) -> list[Path]:
    found = sorted(x for x in place.glob("*") if x.suffix.lower() in IMAGE_SUFFIXES and not x.name.startswith("."))
    if place.is_dir() and not found:
        raise PoliaError(f"{place} holds no image")
    return found or [place]


def main(arguments: Sequence[str]) -> None:
    inputs, config = parse_settings("polia ask", arguments, AskInputs, AskConfig)
    places = [Path(name).expanduser() for name in inputs.image]
    images, is_one = [image for place in places for image in _images(place)], not (places[1:] or places[0].is_dir())
    drawings = [Path(inputs.draw, "" if is_one else image.name) for image in images if inputs.draw]
    if len(set(drawings)) < len(drawings):
        raise PoliaError("two images have the same name, so their drawings would too")
    for drawing, image in zip(drawings, images, strict=False):
        check_output(drawing, [image])
    with closing(Asker(inputs.model, config)) as asker:
        for index, (image, reply) in enumerate(zip(images, asker.ask_each(images, inputs.question), strict=True)):
            if drawings:
                save_picture(reply.draw(), drawings[index])
            print(
                json.dumps(vars(reply) | {"image": str(image)}) if inputs.json else _described(image, reply), flush=True
            )


def _described(image: Path, reply: Reply) -> str:
    lines = {
        "answer": reply.answer or "(none)",
        "boxes": ", ".join(map(box_text, reply.boxes)),
        "reasoning": reply.reasoning,
    }
    lines["note"] = "cut at max_completion_length" * reply.truncated
    return "\n".join([printable(image, 4096), *(f"  {name}: {printable(x, 10**5)}" for name, x in lines.items() if x)])
