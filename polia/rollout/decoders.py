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

from ..models.patches import Attend, Recur
from ..replay.attention import KEY_ALIGNMENT, additive_mask, forward_with
from ..replay.packed import PackedSequence, text_positions
from ..replay.plain import plain_inputs
from ..replay.recurrence import RecurrentState, continue_from
from ..replay.vision_cache import cached_vision
from ..segments import Segment

_PROMPT, _NOBODY = -1, -2
# Prompts are prefilled this many tokens at a time, which bounds the activations.
_PREFILL_TOKENS = 16_384


class Decoder(Protocol):
    states: Tensor  # [N, H], each predicting its sequence's next token; after the prefill, one per prompt

    def select(self, sequences: Tensor) -> None:
        """Keeps these sequences, given in rising order on the CPU. Only the first call may repeat one."""

    def advance(self, token_ids: Tensor) -> None:
        """Appends one token [N] to each sequence."""


class SharedPrefixDecoder:
    """Keeps one KV cache per prompt: the prompt's own, then those of all its rollouts.

    A mask shows each rollout the prompt and itself. So a prompt's keys are stored once, each step reads them
    once, and a finished rollout leaves without anything being moved.
    """

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Segment]) -> None:
        self._model = model
        self.states, self._positions, kv_cache, self._recurrent_states = prefill(model, prompts)
        # By attention layer, [2, prompts, kv heads, capacity, D]. Recurrent layers keep a state per sequence.
        self._kv_cache = {layer: pad_sequence(kv_cache.pop(layer)).permute(2, 1, 3, 0, 4) for layer in list(kv_cache)}
        lengths = [len(prompt.token_ids) for prompt in prompts]
        self._used = max(lengths)
        filled = torch.arange(self._used) < torch.tensor(lengths)[:, None]
        self._owners = torch.where(filled, _PROMPT, _NOBODY).to(model.device)  # [prompts, capacity]
        self._prompt_of_sequence = torch.arange(len(prompts))
        self._names: Tensor | None = None  # [N]: what marks each sequence's keys in `_owners`

    def select(self, sequences: Tensor) -> None:
        prompts = self._prompt_of_sequence = self._prompt_of_sequence[sequences]
        ranks = torch.arange(len(sequences)) - torch.searchsorted(prompts, prompts)
        self._width = int(ranks.max()) + 1
        sequences, self._prompts, self._ranks = torch.stack([sequences, prompts, ranks]).to(self._model.device)
        self.states, self._positions = self.states[sequences], self._positions[sequences]
        for layer, (conv_inputs, state) in self._recurrent_states.items():
            self._recurrent_states[layer] = RecurrentState(conv_inputs[sequences], state[sequences])
        self._names = self._ranks if self._names is None else self._names[sequences]

    def advance(self, token_ids: Tensor) -> None:
        assert self._names is not None
        self._slots = self._used + self._ranks
        self._used += self._width
        self._length = -(-self._used // KEY_ALIGNMENT) * KEY_ALIGNMENT
        if self._length > self._owners.shape[1]:
            extra = self._length * 5 // 4 - self._owners.shape[1]
            self._owners = pad(self._owners, (0, extra), value=_NOBODY)
            for layer, kv_cache in self._kv_cache.items():
                self._kv_cache[layer] = pad(kv_cache, (0, 0, 0, extra)).contiguous()
        self._owners[self._prompts, self._slots] = self._names
        readers = self._owners.new_full((len(self._owners), self._width), _PROMPT)
        readers[self._prompts, self._ranks] = self._names
        owners = self._owners[:, None, : self._length]
        self._visible = (owners == _PROMPT) | (owners == readers[..., None])  # [prompts, width, length]
        self._mask: Tensor | None = None

        self.states = next_states(self._model, token_ids, self._positions, self._attend, self._recur)
        self._positions = self._positions + 1

    def _recur(self, layer: nn.Module, mixed: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        outputs, self._recurrent_states[layer] = continue_from(
            self._recurrent_states[layer], layer, mixed[:, None], decay[:, None], beta[:, None]
        )
        return outputs[:, 0]

    def _attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
        keys, values = self._kv_cache[layer][..., : self._length, :]
        keys[self._prompts, :, self._slots] = key[:, :, 0]
        values[self._prompts, :, self._slots] = value[:, :, 0]
        # All queries that read one key head form one sequence: each rollout's, for each head that shares it.
        prompts, kv_heads, _, head_dim = keys.shape
        gqa_group = query.shape[1] // kv_heads
        queries = query.new_zeros((prompts, kv_heads, self._width, gqa_group, head_dim))
        queries[self._prompts, :, self._ranks] = query.reshape(-1, kv_heads, gqa_group, head_dim)
        if self._mask is None:
            self._mask = additive_mask(self._visible, query.dtype).repeat_interleave(gqa_group, dim=1)[:, None]
        outputs = scaled_dot_product_attention(queries.flatten(2, 3), keys, values, self._mask, scale=scaling)
        return outputs.unflatten(2, (self._width, gqa_group))[self._prompts, :, self._ranks].flatten(1, 2)[:, None]


def next_states(model: PreTrainedModel, token_ids: Tensor, positions: Tensor, attend: Attend, recur: Recur) -> Tensor:
    """One step: token ids and positions [N] -> [N, H]."""
    inputs = {"input_ids": token_ids[:, None], "position_ids": text_positions(model, positions[:, None])}
    return forward_with(model, attend, recur, **inputs)[:, 0]


class Prefilled(NamedTuple):
    states: Tensor  # [prompts, H]: each prompt's last
    positions: Tensor  # [prompts]: each prompt's next
    kv_cache: dict[nn.Module, list[Tensor]]  # by attention layer, each prompt's keys and values [L, 2, kv heads, D]
    recurrent_states: dict[nn.Module, RecurrentState]  # by recurrent layer


def prefill(model: PreTrainedModel, prompts: Sequence[Segment]) -> Prefilled:
    kv_cache: dict[nn.Module, list[Tensor]] = defaultdict(list)
    recurrent_states: dict[nn.Module, list[RecurrentState]] = defaultdict(list)

    def run(packed: PackedSequence) -> Tensor:
        """Each prompt's last state. What the layers will need again is added to `kv_cache` and `recurrent_states`."""
        lengths = [len(placement.own) for placement in packed.placements]

        def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
            kv_cache[layer] += torch.cat([key, value]).movedim(2, 0).split(lengths)
            return packed.attention(layer, query, key, value, scaling)

        def recur(layer: nn.Module, mixed: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
            outputs, left = packed.recurrence.run(layer, mixed, decay, beta)
            recurrent_states[layer].append(left)
            return outputs

        return packed.run(attend, recur)[[placement.own[-1] for placement in packed.placements]]

    sequences = [PackedSequence(model, part) for part in _within_budget(prompts)]
    return Prefilled(
        torch.cat([run(packed) for packed in sequences]),
        torch.tensor([position for packed in sequences for position in packed.next_positions], device=model.device),
        kv_cache,
        {layer: RecurrentState(*map(torch.cat, zip(*parts, strict=True))) for layer, parts in recurrent_states.items()},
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


class CopyingDecoder:
    """For any model: prefills one prompt into transformers' own cache, and copies that for each rollout."""

    def __init__(self, model: PreTrainedModel, prompt: Segment) -> None:
        self._model = model
        # Newer releases of transformers have renamed this argument.
        has_new_name = "cache" in inspect.signature(model.base_model.forward).parameters
        self._cache_name = "cache" if has_new_name else "past_key_values"
        with cached_vision(model, [prompt]):
            outputs = model.base_model(**plain_inputs(model, (prompt,), [prompt.token_ids[:0]]), use_cache=True)
        self._cache = getattr(outputs, self._cache_name)
        self.states = outputs.last_hidden_state[:, -1]

    def select(self, sequences: Tensor) -> None:
        sequences = sequences.to(self._model.device)
        self._cache.reorder_cache(sequences)
        self.states = self.states[sequences]

    def advance(self, token_ids: Tensor) -> None:
        cache = {self._cache_name: self._cache}
        outputs = self._model.base_model(input_ids=token_ids[:, None], use_cache=True, **cache)
        self.states = outputs.last_hidden_state[:, 0]
