"""Many sequences of different lengths in one call to the FlashAttention kernel that torch ships."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention


class Lengths(NamedTuple):
    """Of sequences that lie end to end."""

    bounds: Tensor  # [n + 1], int32
    longest: int

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Lengths":
        return cls(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device), max(lengths))


def can_flash(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """For operands [B, heads, L, D]. It takes half precision and a recent GPU."""
    if not query.is_cuda or query.shape[-1] % 8:
        return False
    return can_use_flash_attention(SDPAParams(query, key, value, None, 0.0, False, True))


def tokens_first(states: Tensor) -> Tensor:
    """[1, heads, L, D] -> [L, heads, D]."""
    return states.squeeze(0).transpose(0, 1)


def flash(
    query: Tensor, key: Tensor, value: Tensor, queries: Lengths, keys: Lengths, scaling: float | None, *, causal: bool
) -> Tensor:
    """Operands [L, heads, D]. Where it is causal, a sequence's queries are those of its last keys."""
    # torch's `varlen_attn` wraps this operator, but in torch 2.11 it has no shared key heads.
    return torch.ops.aten._flash_attention_forward(
        query, key, value, queries.bounds, keys.bounds, queries.longest, keys.longest, 0.0, causal, False, scale=scaling
    )[0]
