"""Decoding on a GPU: every tensor keeps its shape and address from step to step, so a CUDA graph can replay it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from polia_kernels.decode_attention import attend_and_append

from ..replay.recurrence import Memory, continue_from
from ..replay.tree import Segment
from .decoders import next_states, prefill
from .graphs import run_and_record

# The cache starts with room for this many tokens per rollout, and doubles: most end long before the limit.
_FIRST_CAPACITY = 256
# Up to this many rows a step costs what reading the weights costs, so a smaller batch would not repay a new graph.
_FREE_ROWS = 64


class StaticDecoder:
    """Keeps each prompt's keys and values once, and each rollout's own in a slot of its own.

    A finished rollout's slot idles until the batch is rebuilt, which is when half are idle or the cache is full.
    """

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Segment], max_tokens: int) -> None:
        self._model, self._max_tokens, device = model, max_tokens, model.device
        self.states, self._positions, pairs, self._memories = prefill(model, prompts)
        # By attention layer, [prompts or slots, capacity, 2, kv heads, D].
        self._prompt_pairs = {layer: pad_sequence(pairs.pop(layer), batch_first=True) for layer in list(pairs)}
        self._own_pairs = {layer: pairs[:, :0] for layer, pairs in self._prompt_pairs.items()}
        self._prompt_lengths = torch.tensor([len(one.token_ids) for one in prompts], dtype=torch.int32, device=device)
        self._prompt_of_slot = self._slot_of_row = torch.arange(len(prompts), device=device)
        self._length = self._capacity = 0
        self._length_on_device = torch.zeros((), dtype=torch.int32, device=device)
        self._recorded_step: Callable[[], None] | None = None
        # These kinds of rotary embedding read the positions on the host.
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        self._can_record = device.type == "cuda" and rope.get("rope_type") not in ("dynamic", "longrope")

    def select(self, rows: Tensor) -> None:
        rows = rows.to(self._model.device)
        self.states, self._slot_of_row = self.states[rows], self._slot_of_row[rows]

    def advance(self, token_ids: Tensor) -> None:
        slots = len(self._prompt_of_slot)
        if self._length == self._capacity or slots > max(_FREE_ROWS, 2 * len(token_ids) - 1):
            self._rebuild()
        self._token_ids.index_copy_(0, self._slot_of_row, token_ids)
        if self._recorded_step is not None:
            self._recorded_step()
        elif self._can_record:
            self._recorded_step = run_and_record(self._step, self._model.device)
        else:
            self._step()
        self._length += 1
        self.states = self._slot_states.index_select(0, self._slot_of_row)

    def _rebuild(self) -> None:
        """One slot for each running rollout, with room for another token."""
        if self._length == self._capacity:
            self._capacity = min(max(2 * self._capacity, _FIRST_CAPACITY), self._max_tokens)
        kept = self._slot_of_row
        for layer, old in self._own_pairs.items():
            self._own_pairs[layer] = old.new_empty((len(kept), self._capacity, *old.shape[2:]))
            self._own_pairs[layer][:, : self._length] = old[kept, : self._length]
        for layer, (recent, state) in self._memories.items():
            self._memories[layer] = Memory(recent[kept], state[kept])
        self._prompt_of_slot, self._positions = self._prompt_of_slot[kept], self._positions[kept]
        self._slot_of_row = torch.arange(len(kept), device=kept.device)
        self._token_ids: Tensor = torch.zeros_like(kept)
        self._slot_states: Tensor = torch.empty_like(self.states)
        self._recorded_step = None

    def _step(self) -> None:
        self._slot_states.copy_(next_states(self._model, self._token_ids, self._positions, self._attend, self._recur))
        self._positions += 1
        self._length_on_device += 1

    def _recur(self, layer: nn.Module, mixed: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        memory = self._memories[layer]
        outputs, left = continue_from(memory, layer, mixed[:, None], decay[:, None], beta[:, None])
        memory.recent.copy_(left.recent)
        memory.state.copy_(left.state)
        return outputs[:, 0]

    def _attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
        return attend_and_append(
            query[:, :, 0],
            key[:, :, 0],
            value[:, :, 0],
            scaling,
            prompt_pairs=self._prompt_pairs[layer],
            prompt_lengths=self._prompt_lengths,
            prompt_of_row=self._prompt_of_slot,
            own_pairs=self._own_pairs[layer],
            own_length=self._length_on_device,
        )[:, None]
