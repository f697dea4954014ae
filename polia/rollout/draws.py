"""Turns states into tokens. A draw depends only on its rollout's key and its position, so drafts do not change it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from polia_kernels.head import Head, compute_dtype
from polia_kernels.nucleus import nucleus_floor

from .interface import Partial, Sampling
from .linears import prepack_linear

# The vocabulary is searched block by block, since a running sum over all of it costs more than the lm_head.
_BLOCK = 256


def uniforms(rollouts: Sequence[Partial], count: int) -> Tensor:
    """fp64 [N, count] in [0, 1), for each rollout's next tokens. It is SplitMix64, seeded with the rollout's key."""
    keys, lengths = np.array([(x.key, len(x.token_ids)) for x in rollouts], dtype=np.uint64).T[..., None]
    mixed = keys + (lengths + np.arange(1, count + 1, dtype=np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy((mixed >> np.uint64(16)) / 2.0**48)


def _invert(masses: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """Which of `masses` [N, n] each of `shares` [N, 1] falls in, and how far into it."""
    bounds = pad(masses.cumsum(dim=1, dtype=torch.float64), (1, 0))
    targets = shares * bounds[:, -1:]
    index = (torch.searchsorted(bounds, targets, right=True) - 1).clamp_(0, masses.shape[1] - 1)  # for NaN
    low, high = bounds.gather(1, index), bounds.gather(1, index + 1)
    return index, ((targets - low) / (high - low)).clamp_max_(1 - 2.0**-48)


class Draws:
    def __init__(self, lm_head: nn.Linear, sampling: Sampling) -> None:
        dtype = compute_dtype(lm_head.weight)
        prepacked = prepack_linear(lm_head) if dtype == torch.float32 else None
        self._project = prepacked or Head(lm_head.weight, lm_head.bias, dtype).logits  # as the loss will see them
        self._temperature, self._block = sampling.temperature, math.gcd(lm_head.out_features, _BLOCK)
        self._top_p = sampling.top_p
        self._excluded = torch.tensor(sampling.excluded_ids, dtype=torch.int64, device=lm_head.weight.device)

    def __call__(self, states: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """States [N, K, H] and uniforms [N, K] -> tokens and their log-probs, both [N, K]."""
        logits = self._project(states.flatten(0, 1)).index_fill_(1, self._excluded, -torch.inf)
        probabilities = (logits if self._temperature in (0, 1) else logits.div_(self._temperature)).softmax(dim=1)
        if self._temperature == 0:
            tokens = logits.argmax(dim=1, keepdim=True)
        else:
            if self._top_p < 1:
                probabilities *= probabilities >= nucleus_floor(probabilities, self._top_p)
                probabilities /= probabilities.sum(dim=1, keepdim=True)
            blocks = probabilities.unflatten(1, (-1, self._block))
            block, rest = _invert(blocks.sum(dim=2), shares.reshape(-1, 1))
            tokens = block * self._block + _invert(blocks.take_along_dim(block[..., None], dim=1)[:, 0], rest)[0]
        return tokens.view(shares.shape), probabilities.gather(1, tokens).log_().view(shares.shape)
