"""What a loss optimises, and how its tokens are averaged."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

Aggregation = Literal["sequence_mean", "sequence_sum", "token_mean", "constant"]
KlTarget = Literal["reference", "old"]
RatioLevel = Literal["token", "sequence"]
Clipping = Literal["update", "weight"]

_CHOICES = {
    "aggregation": get_args(Aggregation),
    "kl_target": get_args(KlTarget),
    "ratio_level": get_args(RatioLevel),
    "clipping": get_args(Clipping),
}


class Spans(NamedTuple):
    """Adds `value` to the advantage of tokens [start, stop) of rollout `row`. All are [S]; overlaps add up."""

    row: Tensor
    start: Tensor
    stop: Tensor
    value: Tensor


@dataclass(frozen=True)
class PolicyObjective:
    """Per token, `-min(rho * A, clip(rho, 1 - clip_low, 1 + clip_high) * A) + kl_coef * (exp(k) - k - 1)`.

    `rho` is `exp(logp - old)`. `k` is `ref - logp` for the "reference" target, and `logp - old` for "old".
    """

    clip_low: float = 0.2
    clip_high: float = 0.2
    kl_coef: float = 0.0
    aggregation: Aggregation = "sequence_mean"
    kl_target: KlTarget = "reference"
    importance_cap: float = 2.0  # the most that `exp(old - sampler)` may weigh a token
    dual_clip: float = math.inf  # where A < 0, the loss is at most `-dual_clip * A`
    ratio_level: RatioLevel = "token"  # "sequence" is GSPO: rho takes the value of its rollout's geometric mean
    clipping: Clipping = "update"  # "weight" is CISPO: `-clip(rho) * A * logp`, with the clipped rho detached
    kl_times_ratio: bool = False  # the KL term is multiplied by the token's own rho
    entropy_coef: float = 0.0  # the loss falls by this times the entropy

    def __post_init__(self) -> None:
        _check_objective(self, "clip_low", "clip_high", "kl_coef", "entropy_coef")
        if self.clipping == "weight" and self.dual_clip != math.inf:
            raise ValueError('dual_clip would have no effect with clipping "weight", which clip_high already bounds')


@dataclass(frozen=True)
class DistillObjective:
    """The clipped surrogate with `A = -gate * clip(logp - teacher, -gap_clip, gap_clip)`, detached.

    `log(rho)` is kept within 20, and where `A < 0` the loss is at most `-dual_clip * A`.
    """

    clip_low: float = 0.2
    clip_high: float = 0.2
    dual_clip: float = 3.0
    gap_clip: float = 10.0
    aggregation: Aggregation = "sequence_mean"
    importance_cap: float = 2.0  # the most that `exp(old - sampler)` may weigh a token

    def __post_init__(self) -> None:
        _check_objective(self, "clip_low", "clip_high", "gap_clip")


def _check_objective(objective: PolicyObjective | DistillObjective, *not_negative: str) -> None:
    for name in not_negative:
        if not getattr(objective, name) >= 0:
            raise ValueError(f"{name} must be 0 or more, not {getattr(objective, name)}")
    if not objective.importance_cap > 0:
        raise ValueError(f"importance_cap must be above 0, not {objective.importance_cap}")
    if not objective.dual_clip > 1:
        raise ValueError(f"dual_clip must be above 1, not {objective.dual_clip}")
    for name, choices in _CHOICES.items():
        if getattr(objective, name, choices[0]) not in choices:
            raise ValueError(f"{name} must be one of {choices}, not {getattr(objective, name)!r}")


def count_denominator(mask: Tensor, aggregation: Aggregation) -> Tensor:
    """What `mask` [B, T] adds to the denominator. Sum it over a step's micro-batches and ranks."""
    if aggregation == "constant":
        raise ValueError('aggregation "constant" divides by a number of your choice: pass it as denominator')
    return mask.bool().sum() if aggregation == "token_mean" else mask.bool().any(dim=1).sum()


def token_weights(mask: Tensor, aggregation: Aggregation, denominator: Tensor | float | None) -> Tensor:
    """Each token's share of the loss: fp32 [B, T], 0 under a false mask."""
    if denominator is None:
        denominator = count_denominator(mask, aggregation)
    elif isinstance(denominator, Tensor):
        if denominator.numel() != 1:
            raise ValueError(f"denominator must be one number, not of shape {list(denominator.shape)}")
        denominator = denominator.detach().reshape(()).to(mask.device, torch.float32)
    elif not denominator > 0:
        raise ValueError(f"denominator must be above 0, not {denominator}")
    weights = mask.float() / denominator
    if aggregation == "sequence_mean":
        weights = weights / mask.sum(dim=1, keepdim=True)
    # Also clears the 0 / 0 of an empty rollout or an empty step.
    return torch.where(mask, weights, 0.0)
