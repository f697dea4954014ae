"""The step of an on-policy method: prompts -> rollouts -> scores -> replay -> loss."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count as count_up
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, TrainerCallback

from polia_kernels import LossOutput, count_denominator, linear_logprobs

from ..models.prompts import Prompt
from ..models.sharding import lockstep
from ..replay import replay
from ..scoring.reading import Rollout
from .micro_batches import Completions, MicroBatch, dummy_batch
from .mismatch import SyncGuard
from .parallel import MicroBatchLoss
from .snapshots import Snapshots
from .trainer import BaseTrainer


@dataclass
class Batch:
    """Whole groups. It is cut into micro-batches only to go through a model."""

    groups: list[list[Rollout]]
    completions: Completions  # those of masked rollouts are empty
    token_ids: Tensor  # [B, T]
    mask: Tensor  # [B, T]
    sampler_logprobs: Tensor  # [B, T]
    sampled_at: int  # the optimiser step
    # Keyword arguments of the method's loss that go by rollout: tensors [B] or [B, T, ...], or spans.
    scores: dict[str, Any] = field(default_factory=dict)
    # [B]: false for a rollout that is known to give no gradient, which then skips the network.
    has_gradient: list[bool] | None = None


class RolloutTrainer(BaseTrainer):
    """A method supplies `score` and `fused_loss`."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._waiting: deque[list[Batch]] = deque()  # steps whose rollouts are already sampled
        self.add_callback(_SaveBetweenBatches(self._waiting))
        self.snapshots = Snapshots(self.args)
        self.add_callback(self.snapshots)
        self._guard = SyncGuard(self.args.max_sampler_gap) if self.uses_vllm else None
        if self._guard:
            self.add_callback(self._guard)

    def _wrap_model(self, *args: Any, **options: Any) -> Any:
        if self.uses_vllm:
            # The engine's start moves the process to another CUDA stream, which DDP must see from the first.
            with self.meter.timing("rollout"), self.sampler.awake():
                pass
        return super()._wrap_model(*args, **options)

    def score(self, batches: list[Batch]) -> None:
        """Fills in `scores` for this rank's batches of one sampling, of which there may be none.

        It offers each batch's groups to `snapshots`.
        """
        raise NotImplementedError

    def fused_loss(self, hidden: Tensor, arguments: dict[str, Any]) -> LossOutput:
        raise NotImplementedError

    @property
    def has_ratio(self) -> bool:
        """Whether the loss takes the log-probs of the old policy and of the sampler."""
        return True

    @contextmanager
    def without_gradients(self, model: PreTrainedModel, views: int = 1) -> Iterator[Callable[..., Any]]:
        """Yields a function that runs one micro-batch's work on `model`. Every rank must enter."""
        with self.accelerator.autocast(), lockstep(model, lambda: replay(model, dummy_batch(views))) as run:
            yield run

    def add_logprobs(self, name: str, model: PreTrainedModel, batches: list[Batch]) -> None:
        def logprobs(batch: Batch, micro_batch: MicroBatch) -> Tensor:
            return linear_logprobs(replay(model, micro_batch.trees), **self._head_arguments(model, batch, micro_batch))

        with self.without_gradients(model) as run:
            for batch in batches:
                batch.scores[name] = torch.zeros_like(batch.sampler_logprobs)
                for micro_batch in self._micro_batches(batch):
                    micro_batch.store(run(partial(logprobs, batch, micro_batch)), batch.scores[name])

    def _head_arguments(self, model: PreTrainedModel, batch: Batch, micro_batch: MicroBatch) -> dict[str, Any]:
        """What every fused function needs in order to score the distribution that was sampled."""
        head = model.get_output_embeddings()
        return {
            "weight": head.weight,
            "bias": head.bias,
            "token_ids": micro_batch.select(batch.token_ids),
            "mask": micro_batch.select(batch.mask),
            "temperature": self.args.temperature,
            "excluded_ids": self.excluded_ids,
        }

    def _micro_batches(self, batch: Batch) -> list[MicroBatch]:
        has_gradient, rows = batch.has_gradient, count_up()
        live = [
            [ids if has_gradient is None or has_gradient[next(rows)] else () for ids in group]
            for group in batch.completions
        ]
        return self.split_micro_batches(self.model, [group[0].prompt.segment for group in batch.groups], live)

    def next_step(self, prompt_batches: Iterator[list[Prompt]], count: int) -> tuple[list[MicroBatchLoss], int]:
        if not self._waiting:
            self._waiting.extend(self._sample_and_score(prompt_batches, count))
        step, args = self._waiting.popleft(), self.args
        losses: list[MicroBatchLoss] = [
            partial(self._loss, batch, micro_batch) for batch in step for micro_batch in self._micro_batches(batch)
        ]
        if args.aggregation == "constant":
            return losses, sum(len(batch.mask) for batch in step) * args.max_completion_length
        return losses, int(sum(count_denominator(batch.mask, args.aggregation) for batch in step))

    def _sample_and_score(self, source: Iterator[list[Prompt]], count: int) -> list[list[Batch]]:
        """The batches of the next `updates_per_batch` steps."""
        args = self.args
        prompt_batches = self.take_prompts(source, count * args.updates_per_batch)
        # From the step's number, so that a resumed run draws what an unbroken one would have.
        seed = int(np.random.SeedSequence([args.seed, self.state.global_step, args.process_index]).generate_state(1)[0])
        with self.meter.timing("rollout"), self.sampler.awake() as backend:
            prompts = [prompt for batch in prompt_batches for prompt in batch]
            drawn = self.sample(backend, prompts, group_size=args.group_size, temperature=args.temperature, seed=seed)
        with self.meter.timing("score"):
            self.meter.add_all(self.rollout_metrics([rollout for group in drawn for rollout in group]))
            groups = iter(drawn)
            steps = [
                [self._batch(list(islice(groups, len(own)))) for own in prompt_batches[start : start + count] if own]
                for start in range(0, len(prompt_batches), count)
            ]
        self.score([batch for step in steps for batch in step])
        _keep_one_gradient(steps[0])
        if steps[1:] and self.has_ratio:
            with self.meter.timing("old_policy"):
                self.add_logprobs("old_logprobs", self.model, [batch for step in steps[1:] for batch in step])
        return steps

    def is_masked(self, rollout: Rollout) -> bool:
        return self.args.mask_truncated and rollout.completion.truncated

    def _batch(self, groups: list[list[Rollout]]) -> Batch:
        def kept(rollout: Rollout, per_token: list[Any]) -> list[Any]:
            return [] if self.is_masked(rollout) else per_token

        def padded(rows: list[list[Any]], dtype: torch.dtype) -> Tensor:
            return pad_sequence([torch.tensor(row, dtype=dtype) for row in rows], batch_first=True).to(self.args.device)

        completions = [[kept(rollout, rollout.completion.token_ids) for rollout in group] for group in groups]
        rows = [token_ids for group in completions for token_ids in group]
        logprobs = padded(
            [kept(rollout, rollout.completion.logprobs) for group in groups for rollout in group], torch.float32
        )
        token_ids, mask = padded(rows, torch.int64), padded([[True] * len(row) for row in rows], torch.bool)
        return Batch(groups, completions, token_ids, mask, logprobs, self.state.global_step)

    def _loss(self, batch: Batch, micro_batch: MicroBatch, denominator: Tensor) -> Tensor:
        arguments = self._head_arguments(self.model, batch, micro_batch)
        arguments |= {name: micro_batch.select(values) for name, values in batch.scores.items()}
        sampler_logprobs = micro_batch.select(batch.sampler_logprobs)
        if self.uses_vllm and self.args.correct_mismatch and self.has_ratio:
            arguments["sampler_logprobs"] = sampler_logprobs
        arguments |= {"denominator": denominator, "gradient_tolerance": self.args.gradient_tolerance}
        output = self.fused_loss(replay(self.model, micro_batch.trees), arguments)
        tokens = arguments["mask"].sum()
        if batch.sampled_at == self.state.global_step:
            gap = (output.logprobs - sampler_logprobs).abs().sum()
            self.meter.add("sampler_gap", gap / tokens, tokens)
            if self._guard:
                self._guard.add(gap, tokens)
        for name, value in output.metrics.items():
            self.meter.add(name, value, tokens)
        return output.loss


def _keep_one_gradient(batches: list[Batch]) -> None:
    """A broken sampler earns equal rewards. If all its rollouts were skipped, its log-probs would go unchecked."""
    if all(batch.has_gradient is not None and not any(batch.has_gradient) for batch in batches):
        for batch in batches[:1]:
            lengths = batch.mask.sum(dim=1)
            batch.has_gradient = (torch.arange(len(lengths)) == int(lengths.argmax())).tolist()


class _SaveBetweenBatches(TrainerCallback):
    """Puts a checkpoint off until no sampled rollouts are waiting, since a resume could not draw them again."""

    def __init__(self, waiting: deque[list[Batch]]) -> None:
        self._waiting = waiting
        self._due: set[str] = set()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._waiting.clear()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # An evaluation that may pick the best checkpoint waits with it.
        flags = ["should_save", *["should_evaluate"] * bool(args.metric_for_best_model)]
        due = self._due | {flag for flag in flags if getattr(control, flag)}
        self._due = due if self._waiting and not control.should_training_stop else set()
        for flag in flags:
            setattr(control, flag, flag in due - self._due)
