"""Groups of rollouts as tensors, and the passes over them that need no gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from polia_kernels import linear_logprobs
from polia_kernels.nucleus import nucleus_logprobs

from ..models.families import can_pack
from ..models.sharding import run_in_lockstep
from ..replay import replay
from ..rollout.reading import Rollout
from ..segments import Segment
from .config import TrainingConfig
from .micro_batches import MicroBatch, dummy_batch, split_micro_batches


@dataclass
class Batch:
    """Whole groups. It is split into micro-batches only to go through a model."""

    args: TrainingConfig
    groups: list[list[Rollout]]
    # The fused functions' arguments that make the head's distribution the one that was sampled.
    distribution: dict[str, Any] = field(default_factory=dict)
    # Arguments of the method's loss that go by rollout: tensors [B] or [B, T, ...], or spans.
    scores: dict[str, Any] = field(default_factory=dict)
    # [B]: false for a rollout that is known to give no gradient, which then skips the network.
    has_gradient: list[bool] | None = None
    has_signal: list[bool] | None = None  # by group: whether any of its advantages is not 0
    metrics: dict[str, list[float]] = field(default_factory=dict)  # the log gets their means
    notes: Any = None  # what the method's `shown_groups` needs

    def __post_init__(self) -> None:
        self.rollouts = [rollout for group in self.groups for rollout in group]
        self.counted = len(self.rollouts)
        self.completions = [[self._kept(x, x.completion.token_ids) for x in group] for group in self.groups]
        sequences = [token_ids for group in self.completions for token_ids in group]
        # Each [B, T].
        self.token_ids = self._padded(sequences, torch.int64)
        self.mask = self._padded([[True] * len(sequence) for sequence in sequences], torch.bool)
        self.sampler_logprobs = self._padded([self._kept(x, x.completion.logprobs) for x in self.rollouts])
        self.has_carried = any(rollout.completion.carried for rollout in self.rollouts)
        carried = torch.tensor([[rollout.completion.carried] for rollout in self.rollouts], device=self.mask.device)
        self.is_fresh = self.mask & (torch.arange(self.mask.shape[1], device=self.mask.device) >= carried)

    def drop_silent_groups(self) -> None:
        """They then count for nothing, neither in the loss nor in its denominator."""
        signals = self.has_signal or [True] * len(self.groups)
        self.completions = [x if kept else [[]] * len(x) for x, kept in zip(self.completions, signals, strict=True)]
        kept = torch.tensor([signal for group, signal in zip(self.groups, signals, strict=True) for _ in group])
        self.counted = int(kept.sum())
        self.mask, self.is_fresh = (x & kept[:, None].to(x.device) for x in (self.mask, self.is_fresh))

    def is_masked(self, rollout: Rollout) -> bool:
        return rollout.completion.truncated and self.args.mask_truncated

    def _kept(self, rollout: Rollout, per_token: list[Any]) -> list[Any]:
        return [] if self.is_masked(rollout) else per_token

    def _padded(self, sequences: list[list[Any]], dtype: torch.dtype = torch.float32) -> Tensor:
        return pad_sequence([torch.tensor(x, dtype=dtype) for x in sequences], batch_first=True).to(self.args.device)

    def split(self, model: PreTrainedModel, prompts: Sequence[Segment] = (), views: int = 1) -> list[MicroBatch]:
        """Other `prompts` may stand for the groups' own, each with `views` branches."""
        wanted, index = self.has_gradient, count()
        live = [[ids if wanted is None or wanted[next(index)] else () for ids in group] for group in self.completions]
        prompts = prompts or [group[0].prompt.segment for group in self.groups]
        # Plain replay runs the layers once per prompt, and sharded ranks must run them equally often.
        one_prompt = bool(self.args.shard) and not can_pack(model.config)
        return split_micro_batches(prompts, live, views * self.args.token_budget, one_prompt=one_prompt)

    def head_arguments(self, model: PreTrainedModel, micro_batch: MicroBatch) -> dict[str, Any]:
        lm_head = model.get_output_embeddings()
        tokens = {"token_ids": micro_batch.select(self.token_ids), "mask": micro_batch.select(self.mask)}
        return {"weight": lm_head.weight, "bias": lm_head.bias, **tokens, **self.distribution} | self.args.workspace


def run_frozen(args: TrainingConfig, model: PreTrainedModel, jobs: list[Callable[[], None]], views: int = 1) -> None:
    """Each job runs one micro-batch through `model`, with no gradient. Every rank must call this."""
    with args.autocast():
        run_in_lockstep(model, jobs, lambda: replay(model, dummy_batch(views)))


def add_logprobs(name: str, args: TrainingConfig, model: PreTrainedModel, batches: list[Batch]) -> None:
    def job(batch: Batch, micro_batch: MicroBatch) -> None:
        hidden, head = replay(model, micro_batch.trees), batch.head_arguments(model, micro_batch)
        logprobs = nucleus_logprobs(hidden, **head)[0] if "top_p" in head else linear_logprobs(hidden, **head)
        micro_batch.store(logprobs, batch.scores[name])

    for batch in batches:
        batch.scores[name] = torch.zeros_like(batch.sampler_logprobs)
    run_frozen(args, model, [partial(job, batch, part) for batch in batches for part in batch.split(model)])
