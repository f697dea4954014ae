"""Runs each prompt once, with what its rollouts have written so far, and keeps what decoding needs."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ..replay.packed import PackedSequence
from ..replay.recurrence import RecurrentState, TreeRecurrence
from ..segments import Segment


class Start(NamedTuple):
    prompt: Segment
    completions: Sequence[list[int]]  # each sequence's tokens so far

    @property
    def tokens(self) -> int:
        return len(self.prompt.token_ids) + sum(map(len, self.completions))


class Prefilled(NamedTuple):
    """For N sequences, prompt by prompt."""

    states: Tensor  # [N, H], each predicting its sequence's next token
    # By attention layer, [prompts, L, 2, KV heads, D]: a prompt's keys and values, and after them its sequences'.
    kv_cache: dict[nn.Module, Tensor]
    recurrent_states: dict[nn.Module, RecurrentState]  # by recurrent layer, for each sequence
    # These are on the CPU.
    prompt_lengths: Tensor  # [prompts]
    prompt_of_sequence: Tensor  # [N]
    first_positions: Tensor  # [N]: the position that follows the prompt
    offsets: Tensor  # [N]: where its own tokens begin in the KV cache
    lengths: Tensor  # [N]: of its own tokens


def prefill(model: PreTrainedModel, starts: Sequence[Start], budget: int) -> Prefilled:
    """Takes `budget` tokens at a time, which bounds the activations."""
    kv_cache: dict[nn.Module, list[Tensor]] = defaultdict(list)
    recurrent_states: dict[nn.Module, list[RecurrentState]] = defaultdict(list)
    sequences: list[tuple[int, int, int]] = []

    def run(part: list[Start]) -> Tensor:
        # A packed sequence leaves out a completion's last token, so each gets one to spare.
        packed = PackedSequence(model, [x.prompt.followed_by([*ids, 0] for ids in x.completions if ids) for x in part])
        placements, ends = iter(packed.placements), []
        for start, position in zip(part, packed.next_positions, strict=True):
            prompt = next(placements).own
            for token_ids in start.completions:
                ends.append(next(placements).own if token_ids else prompt)
                sequences.append((position, ends[-1].start - prompt.start, len(token_ids)))
        recurrence = TreeRecurrence(packed.placements, model.device, ends)

        def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
            kv_cache[layer] += torch.cat([key, value]).movedim(2, 0).split([start.tokens for start in part])
            return packed.attention(layer, query, key, value, scaling)

        def recur(layer: nn.Module, mixed: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
            outputs, left = recurrence.run(layer, mixed, decay, beta)
            recurrent_states[layer].append(left)
            return outputs

        return packed.run(attend, recur)[[end[-1] for end in ends]]

    return Prefilled(
        torch.cat([run(part) for part in _within_budget(starts, budget)]),
        {layer: pad_sequence(kv_cache.pop(layer), batch_first=True) for layer in list(kv_cache)},
        {x: RecurrentState(*map(torch.cat, zip(*recurrent_states.pop(x), strict=True))) for x in [*recurrent_states]},
        torch.tensor([len(start.prompt.token_ids) for start in starts]),
        torch.repeat_interleave(torch.tensor([len(start.completions) for start in starts])),
        *torch.tensor(sequences).T,
    )


def _within_budget(starts: Sequence[Start], budget: int) -> list[list[Start]]:
    parts: list[list[Start]] = []
    room = 0
    for start in starts:
        if start.tokens > room:
            parts.append([])
            room = budget
        parts[-1].append(start)
        room -= start.tokens
    return parts
