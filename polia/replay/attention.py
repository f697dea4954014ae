"""Attention over a packed sequence, at a cost that follows the tree rather than the sequence's length squared."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from polia_kernels.fast_paths import FastPath, noise, with_gradients
from polia_kernels.flash_attention import Lengths, can_flash, flash, tokens_first

from ..models.patches import Attend, Recur, check_routing, has_linear_attention
from .layout import Placement, by_size, gather_rows

# Fused attention kernels copy a mask whose rows are not a multiple of this long.
KEY_ALIGNMENT = 8


def forward_with(model: PreTrainedModel, attend: Attend, recur: Recur, **inputs: Tensor) -> Tensor:
    """The last hidden states [B, L, H], with `attend` and `recur` as the language model's two kinds of attention."""
    check_routing(model)
    # Any 4-D mask keeps transformers from building its own, of the sequence's length squared.
    unused_mask = torch.ones((1, 1, 1, 1), dtype=torch.bool, device=model.device)
    hooks = {"polia_attend": attend} | ({"polia_recur": recur} if has_linear_attention(model.config) else {})
    outputs = model.base_model(**inputs, **hooks, attention_mask=unused_mask, use_cache=False)
    return outputs.last_hidden_state


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.full_like(visible, -torch.inf, dtype=dtype).masked_fill_(visible, 0.0)


class TreeAttention:
    """FlashAttention where the device and the precision allow it, and masked SDPA elsewhere."""

    def __init__(self, placements: Sequence[Placement], device: torch.device) -> None:
        self._placements, self._device = placements, device

    @cached_property
    def _flash(self) -> Attend:
        return FlashTreeAttention(self._placements, self._device)

    @cached_property
    def _masked(self) -> Attend:
        return MaskedTreeAttention(self._placements, self._device)

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
        case = query.shape[1] // key.shape[1], key.shape[3], key.dtype
        is_fast = can_flash(query, key, value) and TREE_FLASH.is_on(key.device, *case)
        return (self._flash if is_fast else self._masked)(layer, query, key, value, scaling)


def _flash_agrees(device: torch.device, gqa_group: int, head_dim: int, dtype: torch.dtype) -> bool:
    prompt, view = range(150), range(150, 170)
    placements = [Placement(prompt, ()), Placement(view, (prompt,))]
    placements += [Placement(own, (prompt, view)) for own in (range(170, 171), range(171, 300))]
    query, key, value = operands = noise(device, dtype, *((1, n, 300, head_dim) for n in (2 * gqa_group, 2, 2)))
    layer = nn.Module()
    vars(layer).update(num_key_value_groups=gqa_group, is_causal=True)

    def compute() -> list[Tensor]:
        kind = FlashTreeAttention if TREE_FLASH.is_on(device) else MaskedTreeAttention
        with sdpa_kernel(SDPBackend.MATH):
            return with_gradients(kind(placements, device)(layer, query, key, value, None), operands)

    return TREE_FLASH.matches_twin(compute)


TREE_FLASH = FastPath("FlashAttention over the tree", _flash_agrees)


class FlashTreeAttention:
    """Each segment is one sequence, whose keys are its ancestors' and its own. There is no mask and no padding."""

    def __init__(self, placements: Sequence[Placement], device: torch.device) -> None:
        placements = [segment for segment in placements if segment.own]
        self._queries = Lengths.of([len(segment.own) for segment in placements], device)
        self._keys = Lengths.of([segment.context + len(segment.own) for segment in placements], device)
        parts = [part for segment in placements for part in (*segment.ancestors, segment.own)]
        self._key_index = torch.cat([torch.arange(part.start, part.stop) for part in parts]).to(device)

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
        if not torch.is_grad_enabled():
            return self._attend(query, key, value, scaling)
        # The gathered keys hold the prompt once for each completion, so they are not kept for backward.
        return checkpoint(self._attend, query, key, value, scaling, use_reentrant=False, preserve_rng_state=False)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
        keys, values = gather_rows(
            torch.stack([tokens_first(key), tokens_first(value)], dim=1), self._key_index
        ).unbind(1)
        return flash(tokens_first(query), keys, values, self._queries, self._keys, scaling, causal=True)[None]


class _Bucket(NamedTuple):
    segments: int
    queries: int  # padded length
    keys: int  # padded length
    contexts: Tensor | None  # [segments], or [1] where all are equal; None for roots


class MaskedTreeAttention:
    """Runs segments of similar size as one padded batch, each against its ancestors' keys and its own."""

    def __init__(self, placements: Sequence[Placement], device: torch.device) -> None:
        self._buckets: list[_Bucket] = []
        self._masks: dict[tuple[int, torch.dtype], Tensor] = {}
        query_index: list[Tensor] = []
        key_index: list[Tensor] = []
        output_index = torch.empty(sum(len(segment.own) for segment in placements), dtype=torch.int64)
        tokens = torch.arange(len(output_index))
        offset = 0
        for members in by_size([segment for segment in placements if segment.own]):
            queries = max(len(segment.own) for segment in members)
            keys, contexts = queries, None
            if members[0].ancestors:
                longest = max(segment.context + len(segment.own) for segment in members)
                keys = -(-longest // KEY_ALIGNMENT) * KEY_ALIGNMENT
                lengths = [segment.context for segment in members]
                contexts = torch.tensor(lengths[:1] if len(set(lengths)) == 1 else lengths, device=device)
            self._buckets.append(_Bucket(len(members), queries, keys, contexts))
            for segment in members:
                # Padding comes last, where no real query can see it, so it may point at any token.
                own = tokens[segment.own.start : segment.own.stop]
                query_index += [own, tokens[: queries - len(own)]]
                key_index += [tokens[part.start : part.stop] for part in segment.ancestors]
                key_index += [own, tokens.new_zeros(keys - segment.context - len(own))]
                output_index[segment.own.start : segment.own.stop] = tokens[: len(own)] + offset
                offset += queries
        self._query_index = torch.cat(query_index).to(device)
        self._key_index = torch.cat(key_index).to(device)
        self._output_index = output_index.to(device)

    def __call__(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scaling: float | None) -> Tensor:
        queries = self._split(query, self._query_index, [bucket.queries for bucket in self._buckets])
        keys, values = (self._split(x, self._key_index, [b.keys for b in self._buckets]) for x in (key, value))
        outputs = [
            sdpa_attention_forward(layer, *operands, self._mask(number, value.dtype), scaling=scaling)[0].flatten(0, 1)
            for number, operands in enumerate(zip(queries, keys, values, strict=True))
        ]
        return torch.cat(outputs).index_select(0, self._output_index)[None]

    def _split(self, states: Tensor, index: Tensor, lengths: list[int]) -> list[Tensor]:
        """[1, heads, L, D] -> one [segments, heads, length, D] for each bucket."""
        shapes = [(bucket.segments, length) for bucket, length in zip(self._buckets, lengths, strict=True)]
        parts = gather_rows(tokens_first(states), index).split([n * length for n, length in shapes])
        return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]

    def _mask(self, number: int, dtype: torch.dtype) -> Tensor | None:
        """[segments or 1, 1, queries, keys], built once for all layers. Roots are plainly causal and need none."""
        _, queries, keys, contexts = self._buckets[number]
        if contexts is None:
            return None
        if (number, dtype) not in self._masks:
            steps = torch.arange(keys, device=contexts.device)
            visible = steps <= contexts[:, None, None, None] + steps[:queries, None]
            self._masks[number, dtype] = additive_mask(visible, dtype)
        return self._masks[number, dtype]
