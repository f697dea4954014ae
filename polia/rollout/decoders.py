"""Running a model token by token after a single prefill of each prompt."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from ..replay.attention import KEY_ALIGNMENT, Attend, additive_mask, forward_with
from ..replay.packed import PackedRow, text_positions
from ..replay.plain import plain_inputs
from ..replay.recurrence import Memory, Recur, continue_from
from ..replay.tree import Segment

_PROMPT, _NOBODY = -1, -2
# Prompts are prefilled this many tokens at a time, which bounds the activations.
_PREFILL_TOKENS = 16_384


class Decoder(Protocol):
    states: Tensor  # [N, H], each predicting its row's next token; after the prefill, one row per prompt

    def select(self, rows: Tensor) -> None:
        """Keeps these rows, given in rising order on the CPU. Only the first call may repeat one."""

    def advance(self, token_ids: Tensor) -> None:
        """Appends one token [N] to each row."""


class SharedPrefixDecoder:
    """Keeps one list of keys and values per prompt: the prompt's own, then those of all its rollouts.

    A mask shows each rollout the prompt and itself. So a prompt's keys are stored once, each step reads them
    once, and a finished rollout leaves without anything being moved.
    """

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Segment]) -> None:
        self._model = model
        self.states, self._positions, pairs, self._memories = prefill(model, prompts)
        # By attention layer, [2, prompts, kv heads, capacity, D]. Recurrent layers keep a memory per row.
        self._cache = {layer: pad_sequence(pairs.pop(layer)).permute(2, 1, 3, 0, 4) for layer in list(pairs)}
        lengths = [len(prompt.token_ids) for prompt in prompts]
        self._used = max(lengths)
        filled = torch.arange(self._used) < torch.tensor(lengths)[:, None]
        self._owners = torch.where(filled, _PROMPT, _NOBODY).to(model.device)  # [prompts, capacity]
        self._prompt_of_row = torch.arange(len(prompts))
        self._names: Tensor | None = None  # [N]: what marks each row's keys in `_owners`

    def select(self, rows: Tensor) -> None:
        prompts = self._prompt_of_row = self._prompt_of_row[rows]
        ranks = torch.arange(len(rows)) - torch.searchsorted(prompts, prompts)
        self._width = int(ranks.max()) + 1
        rows, self._prompts, self._ranks = torch.stack([rows, prompts, ranks]).to(self._model.device)
        self.states, self._positions = self.states[rows], self._positions[rows]
        for layer, (recent, state) in self._memories.items():
            self._memories[layer] = Memory(recent[rows], state[rows])
        self._names = self._ranks if self._names is None else self._names[rows]

    def advance(self, token_ids: Tensor) -> None:
        assert self._names is not None
        self._slots = self._used + self._ranks
        self._used += self._width
        self._length = -(-self._used // KEY_ALIGNMENT) * KEY_ALIGNMENT
        if self._length > self._owners.shape[1]:
            extra = self._length * 5 // 4 - self._owners.shape[1]
            self._owners = pad(self._owners, (0, extra), value=_NOBODY)
            for layer, pairs in self._cache.items():
                self._cache[layer] = pad(pairs, (0, 0, 0, extra)).contiguous()
        self._owners[self._prompts, self._slots] = self._names
        readers = self._owners.new_full((len(self._owners), self._width), _PROMPT)
        readers[self._prompts, self._ranks] = self._names
        owners = self._owners[:, None, : self._length]
        self._visible = (owners == _PROMPT) | (owners == readers[..., None])  # [prompts, width, length]
        self._mask: Tensor | None = None

        self.states = next_states(self._model, token_ids, self._positions, self._attend, self._recur)
        self._positions = self._positions + 1

    def _recur(self, layer: nn.Module, mixed: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        outputs, self._memories[layer] = continue_from(
            self._memories[layer], layer, mixed[:, None], decay[:, None], beta[:, None]
        )
        return outputs[:, 0]

    def _attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
        keys, values = self._cache[layer][..., : self._length, :]
        keys[self._prompts, :, self._slots] = key[:, :, 0]
        values[self._prompts, :, self._slots] = value[:, :, 0]
        # All queries that read one key head form one sequence: each rollout's, for each head that shares it.
        prompts, kv_heads, _, size = keys.shape
        sharing = query.shape[1] // kv_heads
        queries = query.new_zeros((prompts, kv_heads, self._width, sharing, size))
        queries[self._prompts, :, self._ranks] = query.reshape(-1, kv_heads, sharing, size)
        if self._mask is None:
            self._mask = additive_mask(self._visible, query.dtype).repeat_interleave(sharing, dim=1)[:, None]
        outputs = scaled_dot_product_attention(queries.flatten(2, 3), keys, values, self._mask, scale=scaling)
        return outputs.unflatten(2, (self._width, sharing))[self._prompts, :, self._ranks].flatten(1, 2)[:, None]


def next_states(model: PreTrainedModel, token_ids: Tensor, positions: Tensor, attend: Attend, recur: Recur) -> Tensor:
    """One step: token ids and positions [N] -> [N, H]."""
    inputs = {"input_ids": token_ids[:, None], "position_ids": text_positions(model, positions[:, None])}
    return forward_with(model, attend, recur, **inputs)[:, 0]


class Prefilled(NamedTuple):
    states: Tensor  # [prompts, H]: each prompt's last
    positions: Tensor  # [prompts]: each prompt's next
    pairs: dict[nn.Module, list[Tensor]]  # by attention layer, each prompt's keys and values [L, 2, kv heads, D]
    memories: dict[nn.Module, Memory]  # by recurrent layer


def prefill(model: PreTrainedModel, prompts: Sequence[Segment]) -> Prefilled:
    pairs: dict[nn.Module, list[Tensor]] = defaultdict(list)
    memories: dict[nn.Module, list[Memory]] = defaultdict(list)
    rows = [PackedRow(model, part) for part in _within_budget(prompts)]
    return Prefilled(
        torch.cat([_prefill_row(row, pairs, memories) for row in rows]),
        torch.tensor([one for row in rows for one in row.next_positions], device=model.device),
        pairs,
        {layer: Memory(*map(torch.cat, zip(*parts, strict=True))) for layer, parts in memories.items()},
    )


def _within_budget(prompts: Sequence[Segment]) -> list[list[Segment]]:
    parts: list[list[Segment]] = []
    room = 0
    for prompt in prompts:
        if len(prompt.token_ids) > room:
            parts.append([])
            room = _PREFILL_TOKENS
        parts[-1].append(prompt)
        room -= len(prompt.token_ids)
    return parts


def _prefill_row(
    row: PackedRow, pairs: dict[nn.Module, list[Tensor]], memories: dict[nn.Module, list[Memory]]
) -> Tensor:
    """Each prompt's last state. What the layers will need again is added to `pairs` and `memories`."""

    def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
        pairs[layer] += torch.cat([key, value]).movedim(2, 0).split([len(one.own) for one in row.placements])
        return row.attention(layer, query, key, value, scaling)

    def recur(layer: nn.Module, mixed: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        outputs, left = row.recurrence.run(layer, mixed, decay, beta)
        memories[layer].append(left)
        return outputs

    return row.run(attend, recur)[[placement.own[-1] for placement in row.placements]]


class CopyingDecoder:
    """For any model: prefills one prompt into transformers' own cache, and copies that for each rollout."""

    def __init__(self, model: PreTrainedModel, prompt: Segment) -> None:
        self._model = model
        # Newer releases of transformers have renamed this argument.
        has_new_name = "cache" in inspect.signature(model.base_model.forward).parameters
        self._cache_name = "cache" if has_new_name else "past_key_values"
        outputs = model.base_model(**plain_inputs(model, (prompt,), [prompt.token_ids[:0]]), use_cache=True)
        self._cache = getattr(outputs, self._cache_name)
        self.states = outputs.last_hidden_state[:, -1]

    def select(self, rows: Tensor) -> None:
        rows = rows.to(self._model.device)
        self._cache.reorder_cache(rows)
        self.states = self.states[rows]

    def advance(self, token_ids: Tensor) -> None:
        cache = {self._cache_name: self._cache}
        self.states = self._model.base_model(input_ids=token_ids[:, None], use_cache=True, **cache).last_hidden_state[
            :, 0
        ]
