"""Decoding on a GPU: every tensor keeps its shape and address from step to step, so a CUDA graph can replay it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from polia_kernels.decode_attention import attend_and_append

from ..replay.recurrence import RecurrentState, continue_from
from ..segments import Segment
from .decoders import next_states, prefill
from .graphs import run_and_record

# The KV cache starts with room for this many tokens per rollout, and doubles: most end long before the limit.
_FIRST_CAPACITY = 256
# Up to this many sequences a step costs what reading the weights costs, so a smaller batch would not repay a new graph.
_FREE_SEQUENCES = 64


class StaticDecoder:
    """Keeps each prompt's KV cache once, and each rollout's own in a slot of its own.

    A finished rollout's slot idles until the batch is rebuilt, which is when half are idle or the cache is full.
    """

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Segment], max_tokens: int) -> None:
        self._model, self._max_tokens, device = model, max_tokens, model.device
        self.states, self._positions, kv_cache, self._recurrent_states = prefill(model, prompts)
        # By attention layer, [prompts or slots, capacity, 2, kv heads, D].
        self._prompt_kv_cache = {layer: pad_sequence(kv_cache.pop(layer), batch_first=True) for layer in list(kv_cache)}
        self._rollout_kv_cache = {layer: kv_cache[:, :0] for layer, kv_cache in self._prompt_kv_cache.items()}
        lengths = [len(prompt.token_ids) for prompt in prompts]
        self._prompt_lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        self._prompt_of_slot = self._slot_of_sequence = torch.arange(len(prompts), device=device)
        self._length = self._capacity = 0
        self._length_on_device = torch.zeros((), dtype=torch.int32, device=device)
        self._recorded_step: Callable[[], None] | None = None
        # These kinds of rotary embedding read the positions on the host.
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        self._can_record = device.type == "cuda" and rope.get("rope_type") not in ("dynamic", "longrope")

    def select(self, sequences: Tensor) -> None:
        sequences = sequences.to(self._model.device)
        self.states, self._slot_of_sequence = self.states[sequences], self._slot_of_sequence[sequences]

    def advance(self, token_ids: Tensor) -> None:
        slots = len(self._prompt_of_slot)
        if self._length == self._capacity or slots > max(_FREE_SEQUENCES, 2 * len(token_ids) - 1):
            self._rebuild()
        self._token_ids.index_copy_(0, self._slot_of_sequence, token_ids)
        if self._recorded_step is not None:
            self._recorded_step()
        elif self._can_record:
            self._recorded_step = run_and_record(self._step, self._model.device)
        else:
            self._step()
        self._length += 1
        self.states = self._slot_states.index_select(0, self._slot_of_sequence)

    def _rebuild(self) -> None:
        """One slot for each running rollout, with room for another token."""
        if self._length == self._capacity:
            self._capacity = min(max(2 * self._capacity, _FIRST_CAPACITY), self._max_tokens)
        kept = self._slot_of_sequence
        for layer, old in self._rollout_kv_cache.items():
            self._rollout_kv_cache[layer] = old.new_empty((len(kept), self._capacity, *old.shape[2:]))
            self._rollout_kv_cache[layer][:, : self._length] = old[kept, : self._length]
        for layer, (conv_inputs, state) in self._recurrent_states.items():
            self._recurrent_states[layer] = RecurrentState(conv_inputs[kept], state[kept])
        self._prompt_of_slot, self._positions = self._prompt_of_slot[kept], self._positions[kept]
        self._slot_of_sequence = torch.arange(len(kept), device=kept.device)
        self._token_ids: Tensor = torch.zeros_like(kept)
        self._slot_states: Tensor = torch.empty_like(self.states)
        self._recorded_step = None

    def _step(self) -> None:
        self._slot_states.copy_(next_states(self._model, self._token_ids, self._positions, self._attend, self._recur))
        self._positions += 1
        self._length_on_device += 1

    def _recur(self, layer: nn.Module, mixed: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        saved = self._recurrent_states[layer]
        outputs, left = continue_from(saved, layer, mixed[:, None], decay[:, None], beta[:, None])
        saved.conv_inputs.copy_(left.conv_inputs)
        saved.state.copy_(left.state)
        return outputs[:, 0]

    def _attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
        return attend_and_append(
            query[:, :, 0],
            key[:, :, 0],
            value[:, :, 0],
            scaling,
            prompt_kv_cache=self._prompt_kv_cache[layer],
            prompt_lengths=self._prompt_lengths,
            prompt_of_sequence=self._prompt_of_slot,
            rollout_kv_cache=self._rollout_kv_cache[layer],
            rollout_length=self._length_on_device,
        )[:, None]
