"""A short supervised start that teaches the answer format and boxes, for models that cannot ground yet."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from polia_kernels import PolicyObjective, linear_policy_loss

from ..data.images import Size
from ..data.rows import Row
from ..errors import PoliaError
from ..models.prompts import Prompt
from ..replay import replay
from ..replay.tree import Segment, completion_tokens
from ..training.config import TrainingConfig, option
from ..training.parallel import MicroBatchLoss
from ..training.trainer import BaseTrainer


@dataclass
class WarmupConfig(TrainingConfig):
    method = "warmup"

    learning_rate: float = option(2e-5, "The initial learning rate.")
    per_device_train_batch_size: int = option(4, "Most rows in a micro-batch.")


def demonstration(prompt: Prompt) -> str:
    """A completion that earns the whole reward: the row's boxes, in the model's frame, and its answer."""
    decimals = 3 if prompt.frame_size == (1, 1) else 0
    boxes = (", ".join(f"{max(value, 0):.{decimals}f}" for value in prompt.to_frame(box)) for box in prompt.row.boxes)
    evidence = ", ".join(f'{{"bbox_2d": [{box}]}}' for box in boxes) or "No region stands out."
    return f"<think>{evidence}</think><rethink>That settles it.</rethink><answer>{prompt.row.answer}</answer>"


class WarmupTrainer(BaseTrainer):
    """Fits each row's `demonstration`. It takes `PoliaTrainer`'s arguments, less the rewards."""

    def check_training_row(self, row: Row, sizes: list[Size]) -> None:
        if row.answer is None:
            raise PoliaError("missing field 'answer', which a warm start needs")
        super().check_training_row(row, sizes)

    def next_step(self, prompt_batches: Iterator[list[Prompt]], count: int) -> tuple[list[MicroBatchLoss], int]:
        losses: list[MicroBatchLoss] = []
        tokens = 0
        for prompts in self.take_prompts(prompt_batches, count):
            examples = [self.example(prompt) for prompt in prompts]
            targets = [self._target(text) for _, text in examples]
            micro_batches = self.split_micro_batches(
                self.model, [segment for segment, _ in examples], [[target] for target in targets]
            )
            losses += [partial(self._loss, micro_batch.trees) for micro_batch in micro_batches]
            tokens += sum(map(len, targets))
        return losses, tokens

    def example(self, prompt: Prompt) -> tuple[Segment, str]:
        """What the model reads, and what it is taught to write."""
        return prompt.segment, demonstration(prompt)

    def _target(self, text: str) -> list[int]:
        vocabulary = self.encoder.vocabulary
        return [*vocabulary.encode(vocabulary.as_text(text)), self.processing_class.tokenizer.eos_token_id]

    def _loss(self, trees: list[Segment], denominator: Tensor) -> Tensor:
        token_ids, mask = (tensor.to(self.args.device) for tensor in completion_tokens(trees))
        head = self.model.get_output_embeddings()
        # With an advantage of 1 the policy loss has the cross-entropy's gradient, in 3 GEMMs instead of 4.
        output = linear_policy_loss(
            replay(self.model, trees),
            head.weight,
            token_ids,
            mask,
            torch.ones(len(mask), device=mask.device),
            bias=head.bias,
            denominator=denominator,
            objective=PolicyObjective(aggregation="token_mean"),
        )
        cross_entropy = -output.logprobs.sum() / denominator
        return output.loss + (cross_entropy - output.loss.detach())
