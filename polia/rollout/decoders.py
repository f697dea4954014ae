"""Decoders that run the model's own layers, on any device."""

import inspect
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import PreTrainedModel

from ..replay.attention import KEY_ALIGNMENT, additive_mask, forward_with
from ..replay.packed import text_positions
from ..replay.plain import plain_inputs
from ..replay.recurrence import RecurrentState, continue_from
from ..replay.vision_cache import cached_vision
from ..segments import Segment
from .prefill import Prefilled

_PROMPT, _NOBODY = -1, -2


class Decoder(Protocol):
    first_states: Tensor  # [N, H], each predicting its sequence's next token, after the prefill

    def keep(self, sequences: Tensor, rejected: Tensor) -> None:
        """Keeps these sequences, in rising order, less their last `rejected` tokens. Both are [n], on the CPU."""

    def advance(self, token_ids: Tensor) -> Tensor:
        """Appends tokens [N, K] to the sequences, and returns the states [N, K, H] that follow each."""


class SharedPrefixDecoder:
    """Keeps one KV cache per prompt, for the prompt's own tokens and those of all its rollouts.

    A mask shows each rollout the prompt and itself. So a prompt's keys are stored once, each step reads them once, and
    a finished rollout or a rejected draft leaves its slots to others without anything being moved.
    """

    def __init__(self, model: PreTrainedModel, prefilled: Prefilled) -> None:
        self._model, self.first_states, self._recurrent_states = model, prefilled.states, prefilled.recurrent_states
        # By attention layer, [2, prompts, KV heads, capacity, D].
        self._kv_cache = {
            layer: prefilled.kv_cache.pop(layer).permute(2, 0, 3, 1, 4) for layer in [*prefilled.kv_cache]
        }
        self._prompt_of_sequence, self._first_positions = prefilled.prompt_of_sequence, prefilled.first_positions
        self._lengths, self._names = prefilled.lengths, torch.arange(len(prefilled.lengths))
        slots = torch.arange(next(iter(self._kv_cache.values())).shape[3])
        # Each [prompts, capacity], on the CPU: whose token a slot holds, and which of its tokens.
        self._owners = torch.where(slots < prefilled.prompt_lengths[:, None], _PROMPT, _NOBODY)
        self._ages = torch.zeros_like(self._owners)
        names, ages = (slots < self._lengths[:, None]).nonzero(as_tuple=True)
        filled = self._prompt_of_sequence[names], prefilled.offsets[names] + ages
        self._owners[filled], self._ages[filled] = names, ages

    def keep(self, sequences: Tensor, rejected: Tensor) -> None:
        self._names, self._lengths = self._names[sequences], self._lengths[sequences] - rejected
        self._prompt_of_sequence = self._prompt_of_sequence[sequences]
        self._first_positions = self._first_positions[sequences]
        lengths = self._lengths.new_zeros(len(self.first_states)).index_copy_(0, self._names, self._lengths)
        self._owners[(self._owners >= 0) & (self._ages >= lengths[self._owners.clamp_min(0)])] = _NOBODY
        for layer, (conv_inputs, state) in self._recurrent_states.items():
            self._recurrent_states[layer] = RecurrentState(conv_inputs[sequences], state[sequences])

    def advance(self, token_ids: Tensor) -> Tensor:
        prompts, count, device = self._prompt_of_sequence, token_ids.shape[1], token_ids.device
        ranks = torch.arange(len(prompts)) - torch.searchsorted(prompts, prompts)
        self._width, steps = (int(ranks.max()) + 1) * count, torch.arange(count)
        prompts, places = prompts[:, None], ranks[:, None] * count + steps  # among the prompt's new tokens
        ages, names = self._lengths[:, None] + steps, self._names[:, None]
        self._make_room()
        slots = (self._owners != _NOBODY).argsort(dim=1, stable=True)[prompts, places]
        self._owners[prompts, slots], self._ages[prompts, slots] = names, ages
        used = int((self._owners != _NOBODY).any(dim=0).nonzero()[-1]) + 1
        self._length = -(-used // KEY_ALIGNMENT) * KEY_ALIGNMENT
        readers = self._owners.new_full((2, len(self._owners), self._width, 1), _PROMPT)
        readers[0, prompts, places, 0], readers[1, prompts, places, 0] = names, ages
        owners, own_ages = self._owners[:, None, : self._length], self._ages[:, None, : self._length]
        # [prompts, width, length]
        self._visible = ((owners == _PROMPT) | ((owners == readers[0]) & (own_ages <= readers[1]))).to(device)
        self._mask: Tensor | None = None
        self._prompts, self._places, self._slots = (index.to(device) for index in (prompts, places, slots))
        self._lengths = self._lengths + count
        positions = text_positions(self._model, (self._first_positions[:, None] + ages).to(device))
        return forward_with(self._model, self._attend, self._recur, input_ids=token_ids, position_ids=positions)

    def _make_room(self) -> None:
        needed, capacity = int((self._owners != _NOBODY).sum(dim=1).max()) + self._width, self._owners.shape[1]
        if needed > capacity or capacity % KEY_ALIGNMENT:
            extra = -(-max(needed * 5 // 4, capacity) // KEY_ALIGNMENT) * KEY_ALIGNMENT - capacity
            self._owners, self._ages = pad(self._owners, (0, extra), value=_NOBODY), pad(self._ages, (0, extra))
            for layer, kv_cache in self._kv_cache.items():
                self._kv_cache[layer] = pad(kv_cache, (0, 0, 0, extra)).contiguous()

    def _recur(self, layer: nn.Module, mixed: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        outputs, self._recurrent_states[layer] = continue_from(
            self._recurrent_states[layer], layer, mixed[:, None], decay[:, None], beta[:, None]
        )
        return outputs[:, 0]

    def _attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
        keys, values = self._kv_cache[layer][..., : self._length, :]
        keys[self._prompts, :, self._slots] = key.transpose(1, 2)
        values[self._prompts, :, self._slots] = value.transpose(1, 2)
        # All queries that read one key head form one sequence: each new token's, for each head that shares it.
        prompts, kv_heads, _, head_dim = keys.shape
        gqa_group = query.shape[1] // kv_heads
        queries = query.new_zeros((prompts, kv_heads, self._width, gqa_group, head_dim))
        queries[self._prompts, :, self._places] = query.transpose(1, 2).unflatten(2, (kv_heads, gqa_group))
        if self._mask is None:
            self._mask = additive_mask(self._visible, query.dtype).repeat_interleave(gqa_group, dim=1)[:, None]
        outputs = scaled_dot_product_attention(queries.flatten(2, 3), keys, values, self._mask, scale=scaling)
        return outputs.unflatten(2, (self._width, gqa_group))[self._prompts, :, self._places].flatten(2, 3)


class CopyingDecoder:
    """For any model: prefills one prompt into transformers' own cache, and copies that for each rollout."""

    def __init__(self, model: PreTrainedModel, prompt: Segment, rollouts: int) -> None:
        self._model = model
        # Newer releases of transformers have renamed this argument.
        has_new_name = "cache" in inspect.signature(model.base_model.forward).parameters
        self._cache_name = "cache" if has_new_name else "past_key_values"
        with cached_vision(model, [prompt]):
            outputs = model.base_model(**plain_inputs(model, (prompt,), [prompt.token_ids[:0]]), use_cache=True)
        self._cache = getattr(outputs, self._cache_name)
        self._cache.reorder_cache(torch.zeros(rollouts, dtype=torch.int64, device=model.device))
        self.first_states = outputs.last_hidden_state[:, -1].expand(rollouts, -1)

    def keep(self, sequences: Tensor, rejected: Tensor) -> None:
        """It takes no drafts, so none are rejected."""
        self._cache.reorder_cache(sequences.to(self._model.device))

    def advance(self, token_ids: Tensor) -> Tensor:
        cache = {self._cache_name: self._cache}
        return self._model.base_model(input_ids=token_ids, use_cache=True, **cache).last_hidden_state
