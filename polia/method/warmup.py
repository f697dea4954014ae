"""A short supervised start that teaches the answer format and boxes, for models that cannot ground yet."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from polia_kernels import LossOutput, PolicyObjective, linear_policy_loss

from ..data.images import Size
from ..data.rows import Box, Row
from ..errors import PoliaError
from ..models.prompts import Prompt
from ..training.config import TrainingConfig
from ..training.method import Method
from ..training.trainer import Trainer
from .options import WarmupOptions


@dataclass
class WarmupConfig(WarmupOptions, TrainingConfig):
    method = "warmup"
    aggregation = "token_mean"


def demonstration(prompt: Prompt, grid: int | None = None) -> str:
    """A completion in the prompt's format that earns the whole reward: the row's boxes and its answer."""
    row, (tags, style, shows_boxes) = prompt.row, prompt.reply_format
    decimals = 3 if prompt.frame_size == (1, 1) else 0

    def written(box: Box) -> str:
        edges = prompt.to_frame(_on_grid(box, prompt.image_size, grid) if grid else box)
        return f"[{', '.join(f'{max(value, 0):.{decimals}f}' for value in edges)}]"

    labels = [f', "label": {json.dumps(label, ensure_ascii=False)}' for label in row.labels] or [""] * len(row.boxes)
    evidence = ", ".join(f'{{"bbox_2d": {written(box)}{x}}}' for box, x in zip(row.boxes, labels, strict=True))
    # With no answer, the boxes are all there is to learn.
    texts = [(evidence if shows_boxes or row.answer is None else "") or "No region stands out."]
    texts += ["That settles it."] * len(tags)
    reasoning = "".join(f"<{tag}>{text}</{tag}>" for tag, text in zip(tags, texts, strict=False))
    answer = written(row.answer_box) if row.answer_box else row.answer or str(len(row.boxes))
    ending = {"tag": f"<answer>{answer}</answer>", "boxed": f"\\boxed{{{answer}}}", "plain": answer}[style]
    return (reasoning or texts[0] * (shows_boxes or row.answer is None)) + ending


def _on_grid(box: Box, size: Size, grid: int) -> Box:
    """At least one step wide and high."""
    left, top = (min(round(box[axis] * grid / size[axis]), grid - 1) for axis in (0, 1))
    right, bottom = (max(round(box[axis + 2] * grid / size[axis]), low + 1) for axis, low in enumerate((left, top)))
    return left * size[0] / grid, top * size[1] / grid, right * size[0] / grid, bottom * size[1] / grid


class Warmup(Method):
    on_policy = has_ratio = False

    def check_row(self, row: Row, sizes: list[Size]) -> None:
        if row.answer is None and row.completion is None and not (row.boxes or row.nothing_to_box):
            raise PoliaError("missing field 'answer', 'boxes' or 'completion', one of which a warm start needs")

    def prepare(self, prompt: Prompt, rng: Random) -> Prompt:
        text, opening = prompt.row.completion or demonstration(prompt, self.args.box_grid), self.encoder.opening
        return self.taught(prompt, text.replace("thinking>", "think>").removeprefix(opening) if opening else text)

    def taught(self, prompt: Prompt, text: str) -> Prompt:
        vocabulary, end = self.encoder.vocabulary, self.encoder.processor.tokenizer.eos_token_id
        return replace(prompt, prepared=[*vocabulary.encode(vocabulary.as_text(text)), end])

    def loss(self, hidden: Tensor, arguments: dict[str, Any]) -> LossOutput:
        # With an advantage of 1 the policy loss has the cross-entropy's gradient, in 3 GEMMs instead of 4.
        ones, objective = hidden.new_ones(len(hidden)).float(), PolicyObjective(aggregation="token_mean")
        output = linear_policy_loss(hidden, advantages=ones, **arguments, objective=objective)
        cross_entropy = -output.logprobs.sum() / arguments["denominator"]
        return output._replace(loss=output.loss + (cross_entropy - output.loss.detach()), metrics={})


class WarmupTrainer(Trainer):
    """Fits each row's `completion`, or its `demonstration`. It takes `PoliaTrainer`'s arguments, less the rewards."""

    def __init__(self, model: str | Path | PreTrainedModel, args: WarmupConfig, *data: Any, **options: Any) -> None:
        super().__init__(model, Warmup(args), *data, **options)
