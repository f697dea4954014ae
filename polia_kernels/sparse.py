"""Picks the vocabulary columns that carry a chunk's gradient, for the sparse backward."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .head import kernel_backend

# Kept columns are gathered in slices of the vocabulary divided by this, which bounds the copies' memory.
COLUMN_SLICES = 8
# With more kept, gathering costs about what it saves.
_MAX_KEPT_FRACTION = 0.6
_COLUMN_TILE = 64


class Selection(NamedTuple):
    slices: Sequence[Tensor]  # the kept columns, ascending
    tail_shares: Tensor  # [V] fp32: each column's share of what was left out


def check_tolerance(tolerance: float | None, softcap: float | None = None) -> None:
    if tolerance is not None and not 0 < tolerance < 1:
        raise ValueError(f"gradient_tolerance must lie between 0 and 1, or be None, not {tolerance}")
    if tolerance is not None and softcap is not None:
        raise ValueError("gradient_tolerance needs logit gradients that sum to 0, and softcap's do not")


def select_columns(gradient: Tensor, grad_logprobs: Tensor, tolerance: float) -> Selection | None:
    """Leaves out the smallest columns of `grad_logprobs * gradient`, up to `tolerance` of its absolute sum.

    None means that the dense GEMMs are the better choice.
    """
    vocab = gradient.shape[1]
    abs_sums = kernel_backend(gradient).column_abs_sums(gradient, grad_logprobs)
    ascending, order = abs_sums.sort()
    cumulative = ascending.cumsum(0, dtype=torch.float64)
    # A sum of 0, infinity or NaN leaves nothing out.
    dropped = int(((cumulative <= tolerance * cumulative[-1]) & cumulative[-1].isfinite() & (cumulative[-1] > 0)).sum())
    kept = _round_up_to_tile(vocab - dropped)
    if kept > _MAX_KEPT_FRACTION * vocab:
        return None
    columns = order[vocab - kept :].sort().values
    tail = abs_sums.index_fill_(0, columns, 0.0)
    shares = tail / tail.sum().clamp_min(torch.finfo(torch.float32).tiny)
    return Selection(columns.split(_round_up_to_tile(vocab // COLUMN_SLICES)), shares)


def _round_up_to_tile(columns: int) -> int:
    """A GPU's GEMMs are several times slower where the leading dimension is not aligned."""
    return -(-columns // _COLUMN_TILE) * _COLUMN_TILE
