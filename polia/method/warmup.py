"""A short supervised start that teaches the answer format and boxes, for models that cannot ground yet."""

from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

from pydantic import PositiveInt
from torch import Tensor
from transformers import PreTrainedModel

from polia_kernels import LossOutput, PolicyObjective, linear_policy_loss

from ..data.images import Size
from ..data.rows import Box, Row
from ..errors import PoliaError
from ..models.prompts import Prompt
from ..settings import option
from ..training.config import TrainingConfig
from ..training.method import Method
from ..training.trainer import Trainer


@dataclass
class WarmupConfig(TrainingConfig):
    method = "warmup"
    aggregation = "token_mean"

    learning_rate: float = option(2e-5, "The initial learning rate.")
    per_device_train_batch_size: PositiveInt = option(4, "Most rows in a micro-batch.")


def demonstration(prompt: Prompt, tag: str = "think") -> str:
    """A completion that earns the whole reward: the row's boxes, in the model's frame, and its answer."""
    decimals = 3 if prompt.frame_size == (1, 1) else 0

    def written(box: Box) -> str:
        return f"[{', '.join(f'{max(value, 0):.{decimals}f}' for value in prompt.to_frame(box))}]"

    row = prompt.row
    evidence = ", ".join(f'{{"bbox_2d": {written(box)}}}' for box in row.boxes) or "No region stands out."
    answer = written(row.answer_box) if row.answer_box else row.answer
    return f"<{tag}>{evidence}</{tag}><rethink>That settles it.</rethink><answer>{answer}</answer>"


class Warmup(Method):
    on_policy = has_ratio = False

    def check_row(self, row: Row, sizes: list[Size]) -> None:
        if row.answer is None:
            raise PoliaError("missing field 'answer', which a warm start needs")

    def prepare(self, prompt: Prompt, rng: Random) -> Prompt:
        opening = self.encoder.opening
        tag = "thinking" if "<thinking>" in str(self.encoder.settings.instruction) and not opening else "think"
        return self.taught(prompt, demonstration(prompt, tag).removeprefix(opening))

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
    """Fits each row's `demonstration`. It takes `PoliaTrainer`'s arguments, less the rewards."""

    def __init__(self, model: str | Path | PreTrainedModel, args: WarmupConfig, *data: Any, **options: Any) -> None:
        super().__init__(model, Warmup(args), *data, **options)
