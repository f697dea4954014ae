"""Splits groups of completions into micro-batches that fit a token budget."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from polia_kernels import Spans

from ..segments import Segment, leaf_paths

Completions = Sequence[Sequence[Sequence[int]]]  # by prompt, then by rollout, the token ids


class MicroBatch(NamedTuple):
    """What goes through a model at once."""

    trees: list[Segment]
    rollouts: list[int]  # its completions, counted over all prompts, in rising order
    length: int  # of the longest

    def select(self, values: Any) -> Any:
        """This micro-batch's part of a tensor [B] or [B, T, ...], or of spans."""
        if not isinstance(values, Spans):
            return values[self.rollouts, : self.length] if values.dim() > 1 else values[self.rollouts]
        rollouts = torch.tensor(self.rollouts, device=values.row.device)
        own = Spans(*(part[torch.isin(values.row, rollouts)] for part in values))
        return own._replace(row=torch.searchsorted(rollouts, own.row))

    def store(self, values: Tensor, into: Tensor) -> None:
        """The reverse of `select`, for a tensor [B, T, ...]."""
        into[self.rollouts, : self.length] = values.to(into.dtype)


def split_micro_batches(
    prompts: Sequence[Segment], completions: Completions, budget: int, *, one_prompt: bool = False
) -> list[MicroBatch]:
    """Empty completions are left out. A prompt may branch, and then each completion follows each of its ends.

    A group is split only if it exceeds the budget by itself, since each of its micro-batches runs the prompt again.
    A micro-batch holds at least one completion, whatever the budget.
    """
    micro_batches: list[MicroBatch] = []
    room = first_rollout = 0
    for prompt, group in zip(prompts, completions, strict=True):
        for members, cost in _split_group(prompt, group, budget):
            if cost > room or one_prompt:
                micro_batches.append(MicroBatch([], [], 0))
                room = budget
            room -= cost
            trees, rollouts, length = micro_batches[-1]
            micro_batches[-1] = MicroBatch(
                [*trees, prompt.followed_by(group[member] for member in members)],
                [*rollouts, *(first_rollout + member for member in members)],
                max(length, *(len(group[member]) for member in members)),
            )
        first_rollout += len(group)
    return micro_batches


def _split_group(prompt: Segment, group: Sequence[Sequence[int]], budget: int) -> list[tuple[list[int], int]]:
    """Each part's completions, and its tokens."""
    paths = list(leaf_paths([prompt]))
    shared = sum(len(segment.token_ids) for segment in {segment for path in paths for segment in path})
    parts: list[tuple[list[int], int]] = []
    for member, token_ids in enumerate(group):
        if cost := len(paths) * len(token_ids):
            members, used = parts.pop() if parts and parts[-1][1] + cost <= budget else ([], shared)
            parts.append(([*members, member], used + cost))
    return parts


def dummy_batch(prompts: int = 1) -> list[Segment]:
    """The least work that runs every layer, for a rank that has none of its own."""
    return [Segment(torch.zeros(2, dtype=torch.int64)).followed_by([[0, 0]]) for _ in range(prompts)]
