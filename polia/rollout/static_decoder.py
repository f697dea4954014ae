"""Decoding on a GPU: every tensor keeps its shape and address from step to step, so a CUDA graph can replay it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from polia_kernels.decode_attention import MAX_NEW_TOKENS, attend_and_append
from polia_kernels.fast_paths import FastPath

from ..models.patches import has_linear_attention
from ..replay.recurrence import RecurrentState, continue_from
from ..segments import Segment
from .decoders import Decoder, SharedPrefixDecoder
from .graphs import run_and_record
from .layers import FusedLayers
from .prefill import Prefilled, Start, prefill

# The KV cache starts with room for this many tokens per rollout, and doubles: most end long before the limit.
_FIRST_CAPACITY = 256
# Up to this many sequences a step costs what reading the weights costs, so a smaller batch would not repay a new graph.
_FREE_SEQUENCES = 64


class StaticDecoder:
    """Keeps each prompt's KV cache once, and each rollout's own in a slot of its own.

    A finished rollout's slot idles until the batch is rebuilt: when half are idle, the cache is full, or a step takes
    another number of tokens.
    """

    def __init__(self, model: PreTrainedModel, prefilled: Prefilled, max_tokens: int, *, record: bool) -> None:
        self._layers, self._max_tokens, self._device = FusedLayers(model), max_tokens + MAX_NEW_TOKENS, model.device
        self.first_states, self._recurrent_states = prefilled.states, prefilled.recurrent_states
        self._prompt_lengths = prefilled.prompt_lengths.to(self._device, torch.int32)
        self._prompt_of_slot = prefilled.prompt_of_sequence.to(self._device)
        self._first_positions = prefilled.first_positions.to(self._device)
        self._lengths, self._slots = prefilled.lengths, torch.arange(len(prefilled.lengths))  # [N], on the CPU
        # By attention layer, [prompts or slots, capacity, 2, KV heads, D].
        self._prompt_kv_cache = prefilled.kv_cache
        own = torch.arange(int(self._lengths.max())).minimum(self._lengths[:, None] - 1) + prefilled.offsets[:, None]
        places = self._prompt_of_slot[:, None], own.to(self._device)
        self._rollout_kv_cache = {layer: kv_cache[places] for layer, kv_cache in prefilled.kv_cache.items()}
        self._capacity = self._width = 0
        self._recorded_step: Callable[[], None] | None = None
        self._record, self._is_uploaded = record, False

    def keep(self, sequences: Tensor, rejected: Tensor) -> None:
        self._slots, self._lengths = self._slots[sequences], self._lengths[sequences] - rejected
        self._is_uploaded = False

    def advance(self, token_ids: Tensor) -> Tensor:
        count, width = token_ids.shape
        is_sparse = len(self._prompt_of_slot) > max(_FREE_SEQUENCES, 2 * count - 1)
        if is_sparse or width != self._width or int(self._lengths.max()) + width > self._capacity:
            self._rebuild(width)
        if not self._is_uploaded:
            self._upload()
        slots = self._table[2, :count].long()
        self._token_ids.index_copy_(0, slots, token_ids)
        if self._recorded_step is not None:
            self._recorded_step()
        elif self._record:
            self._recorded_step = run_and_record(self._step, self._device)
        else:
            self._step()
        self._lengths = self._lengths + width
        return self._states.index_select(0, slots)

    def _rebuild(self, width: int) -> None:
        """One slot for each running rollout, with room for `width` more tokens."""
        kept, longest = self._slots.to(self._device), int(self._lengths.max())
        while longest + width > self._capacity:
            self._capacity = max(min(max(2 * self._capacity, _FIRST_CAPACITY), self._max_tokens), self._capacity + 1)
        for layer, old in self._rollout_kv_cache.items():
            self._rollout_kv_cache[layer] = old.new_empty((len(kept), self._capacity, *old.shape[2:]))
            self._rollout_kv_cache[layer][:, :longest] = old[kept, :longest]
        for layer, (conv_inputs, state) in self._recurrent_states.items():
            self._recurrent_states[layer] = RecurrentState(conv_inputs[kept], state[kept])
        self._prompt_of_slot, self._first_positions = self._prompt_of_slot[kept], self._first_positions[kept]
        self._slots, self._width = torch.arange(len(kept)), width
        self._offsets = self._first_positions[:, None] + torch.arange(width, device=self._device)
        self._token_ids: Tensor = torch.zeros_like(self._offsets)
        self._states: Tensor = self.first_states.new_empty((len(kept), width, self.first_states.shape[1]))
        # For each slot its length and what a step adds to that, and for each sequence its slot.
        self._table: Tensor = kept.new_empty((3, len(kept)), dtype=torch.int32)
        self._recorded_step, self._is_uploaded = None, False

    def _upload(self) -> None:
        table = torch.zeros(self._table.shape, dtype=torch.int64)
        table[0, self._slots], table[1, self._slots] = self._lengths, self._width
        table[2, : len(self._slots)] = self._slots
        self._table.copy_(table.int())
        self._is_uploaded = True

    def _step(self) -> None:
        lengths, growth, _ = self._table
        self._states.copy_(self._layers(self._token_ids, self._offsets + lengths[:, None], self._attend, self._recur))
        lengths += growth

    def _recur(self, layer: nn.Module, mixed: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        saved = self._recurrent_states[layer]
        outputs, left = continue_from(saved, layer, mixed[:, None], decay[:, None], beta[:, None])
        saved.conv_inputs.copy_(left.conv_inputs)
        saved.state.copy_(left.state)
        return outputs[:, 0]

    def _attend(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return attend_and_append(
            *(query, key, value, cos, sin, layer.scaling),
            prompt_kv_cache=self._prompt_kv_cache[layer],
            prompt_lengths=self._prompt_lengths,
            prompt_of_sequence=self._prompt_of_slot,
            rollout_kv_cache=self._rollout_kv_cache[layer],
            rollout_lengths=self._table[0],
        )


def can_record(model: PreTrainedModel) -> bool:
    """These kinds of rotary embedding read the positions on the host, and so may a router its experts."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    is_dense = all(hasattr(block.mlp, "gate_proj") for block in model.get_decoder().layers)
    return is_dense and rope.get("rope_type") not in ("dynamic", "longrope")


def _states_by(make: Callable[[Prefilled], Decoder], model: PreTrainedModel, dtype: torch.dtype) -> list[Tensor]:
    """For the self-checks: four steps of the model itself, in which a rollout leaves and drafts are rejected."""
    token_ids = torch.randint(100, (4, 80), generator=torch.Generator().manual_seed(0))
    starts = [Start(Segment(token_ids[0]), [[], [5, 9]]), Start(Segment(token_ids[1, :7]), [[]])]
    # The kernel is another for 8 tokens than for one. Each width's second step is a graph's replay.
    width = 1 if has_linear_attention(model.config) else 8
    with torch.no_grad(), torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
        decoder, steps = make(prefill(model, starts, 100)), token_ids[1:, : 2 * width + 2].to(model.device)
        states = [decoder.advance(step) for step in steps[:, :-2].split(width, dim=1)]
        decoder.keep(torch.tensor([1, 2]), torch.tensor([width - 1, 0]))
        return states + [decoder.advance(step) for step in steps[1:, -2:].split(1, dim=1)]


def _attention_agrees(device: torch.device, model: PreTrainedModel, _: int, dtype: torch.dtype) -> bool:
    def make(prefilled: Prefilled) -> Decoder:
        if DECODE_ATTENTION.is_on(device):
            return StaticDecoder(model, prefilled, 16, record=False)
        return SharedPrefixDecoder(model, prefilled)

    # In half precision, rounding builds up over a whole model's layers.
    return DECODE_ATTENTION.matches_twin(lambda: _states_by(make, model, dtype), 0.02 if dtype.itemsize > 2 else 0.1)


def _graphs_agree(device: torch.device, model: PreTrainedModel, _: int, dtype: torch.dtype) -> bool:
    def make(prefilled: Prefilled) -> Decoder:
        return StaticDecoder(model, prefilled, 16, record=CUDA_GRAPHS.is_on(device))

    return CUDA_GRAPHS.matches_twin(lambda: _states_by(make, model, dtype))


# A case is a model, its number of weights, and the compute type.
DECODE_ATTENTION = FastPath("decode attention", _attention_agrees)
CUDA_GRAPHS = FastPath("CUDA-graph decoding", _graphs_agree)
