"""The step of an on-policy method: prompts -> rollouts -> scores -> replay -> loss."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, TrainerCallback

from polia_kernels import LossOutput, count_denominator, linear_logprobs

from ..models.prompts import Prompt
from ..replay import replay
from ..replay.tree import Segment, completion_tokens
from ..scoring.reading import Rollout
from .trainer import BaseTrainer


@dataclass
class MicroBatch:
    groups: list[list[Rollout]]
    trees: list[Segment]
    token_ids: Tensor  # [B, T]
    mask: Tensor  # [B, T]
    sampler_logprobs: Tensor  # [B, T]
    sampled_at: int  # the optimiser step
    # [B, T], of the weights that sampled; None while those are still the current weights
    old_logprobs: Tensor | None = None
    scores: Any = None  # whatever the method's loss needs


class RolloutTrainer(BaseTrainer):
    """A method supplies `score` and `fused_loss`."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._waiting: deque[list[MicroBatch]] = deque()  # steps whose rollouts are already sampled
        self.add_callback(_SaveBetweenBatches(self._waiting))

    def score(self, batches: list[MicroBatch]) -> None:
        """Sets `scores` on each micro-batch of one sampling."""
        raise NotImplementedError

    def fused_loss(self, hidden: Tensor, batch: MicroBatch, denominator: Tensor) -> LossOutput:
        raise NotImplementedError

    @property
    def uses_old_logprobs(self) -> bool:
        return True

    def head_arguments(self, model: PreTrainedModel, batch: MicroBatch) -> dict[str, Any]:
        """What every fused function needs in order to score the distribution that was sampled."""
        head = model.get_output_embeddings()
        return {
            "weight": head.weight,
            "bias": head.bias,
            "token_ids": batch.token_ids,
            "mask": batch.mask,
            "temperature": self.args.temperature,
            "excluded_ids": self.excluded_ids,
        }

    @torch.no_grad()
    def logprobs(self, model: PreTrainedModel, batch: MicroBatch) -> Tensor:
        with self.accelerator.autocast():
            return linear_logprobs(replay(model, batch.trees), **self.head_arguments(model, batch))

    def next_step(self, prompt_batches: Iterator[list[Prompt]], count: int) -> tuple[list[MicroBatch], Tensor]:
        if not self._waiting:
            with self.meter.timing("data"):
                prompts = list(islice(prompt_batches, count * self.args.updates_per_batch))
            batches = self._sample_and_score(prompts)
            if batches[count:] and self.uses_old_logprobs:
                with self.meter.timing("old_policy"):
                    for batch in batches[count:]:
                        batch.old_logprobs = self.logprobs(self.model, batch)
            self._waiting.extend(batches[start : start + count] for start in range(0, len(batches), count))
        step = self._waiting.popleft()
        if self.args.aggregation == "constant":
            return step, torch.tensor(sum(len(batch.mask) for batch in step) * self.args.max_completion_length)
        return step, torch.stack([count_denominator(batch.mask, self.args.aggregation) for batch in step]).sum()

    def _sample_and_score(self, prompt_batches: list[list[Prompt]]) -> list[MicroBatch]:
        args = self.args
        # From the step's number, so that a resumed run draws what an unbroken one would have.
        seed = int(np.random.SeedSequence([args.seed, self.state.global_step]).generate_state(1)[0])
        with self.meter.timing("rollout"):
            prompts = [prompt for batch in prompt_batches for prompt in batch]
            groups = iter(self.sample(prompts, group_size=args.group_size, temperature=args.temperature, seed=seed))
            batches = [self._micro_batch(list(islice(groups, len(batch)))) for batch in prompt_batches]
        with self.meter.timing("score"):
            self.meter.add_all(self.describe([one for batch in batches for group in batch.groups for one in group]))
        self.score(batches)
        return batches

    def is_masked(self, rollout: Rollout) -> bool:
        return self.args.mask_truncated and rollout.completion.truncated

    def _micro_batch(self, groups: list[list[Rollout]]) -> MicroBatch:
        def kept(rollout: Rollout, per_token: list[Any]) -> list[Any]:
            return [] if self.is_masked(rollout) else per_token

        trees = [
            group[0].prompt.segment.followed_by(kept(one, one.completion.token_ids) for one in group)
            for group in groups
        ]
        logprobs = [torch.tensor(kept(one, one.completion.logprobs)) for group in groups for one in group]
        tensors = (*completion_tokens(trees), pad_sequence(logprobs, batch_first=True))
        token_ids, mask, sampler_logprobs = (tensor.to(self.args.device) for tensor in tensors)
        return MicroBatch(groups, trees, token_ids, mask, sampler_logprobs, self.state.global_step)

    def micro_batch_loss(self, batch: MicroBatch, denominator: Tensor) -> Tensor:
        output = self.fused_loss(replay(self.model, batch.trees), batch, denominator)
        tokens = batch.mask.sum()
        if batch.sampled_at == self.state.global_step:
            gap = (output.logprobs - batch.sampler_logprobs).abs().sum() / tokens.clamp_min(1)
            self.meter.add("sampler_gap", gap, tokens)
        for name, value in output.metrics.items():
            self.meter.add(name, value, tokens)
        return output.loss


class _SaveBetweenBatches(TrainerCallback):
    """Puts a checkpoint off until no sampled rollouts are waiting, since a resume could not draw them again."""

    def __init__(self, waiting: deque[list[MicroBatch]]) -> None:
        self._waiting = waiting
        self._due = False

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._waiting.clear()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        due = self._due or control.should_save
        self._due = due and bool(self._waiting) and not control.should_training_stop
        control.should_save = due and not self._due
