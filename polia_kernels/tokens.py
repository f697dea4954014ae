"""The records that the chunk driver hands to the per-token kernels, and that they fill in."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import check_tensor

# A logit gradient is stored as GRAD_SCALE * (one_hot - softmax), and scaled only after it has been rounded.
# GRAD_SCALE keeps probabilities down to 2e-10 from flushing to zero in fp16.
GRAD_SCALE = 256.0
# Below this size, exp(-v) - 1 + v is taken from its series.
SERIES_RANGE = 0.35
# Stands in for a logit of -inf, which would turn differences and products into NaN.
MIN_LOGIT = -1e30

ExcludedIds = Tensor | Sequence[int] | None


class Targets(NamedTuple):
    """The tokens to score, and the distribution that they were drawn from."""

    token_ids: Tensor  # [B, T] int64
    mask: Tensor  # [B, T] bool
    excluded_ids: Tensor | None  # [E] int64
    temperature: float
    softcap: float | None  # logits become softcap * tanh(logit / softcap), before the temperature


class Surrogate(NamedTuple):
    """The clipped objective. Spans are sorted by rollout; those of rollout b are span_offsets[b : b + 2]."""

    advantages: Tensor  # [B, T] fp32; with a teacher, the gate
    old_logprobs: Tensor | None  # [B, T] fp32
    ref_logprobs: Tensor | None  # [B, T] fp32
    teacher_logprobs: Tensor | None  # [B, T] fp32
    sampler_logprobs: Tensor | None  # [B, T] fp32
    importance_weights: Tensor | None  # [B, T] fp32
    span_offsets: Tensor | None  # [B + 1] int64
    span_bounds: Tensor | None  # [S, 2] int64
    span_values: Tensor | None  # [S] fp32
    clip_low: float
    clip_high: float
    dual_clip: float
    log_ratio_clip: float
    gap_clip: float
    importance_cap: float
    kl_coef: float
    entropy_coef: float
    # Switches, as 0 or 1.
    kl_to_old: float
    kl_times_ratio: float
    clip_weight: float
    sequence_ratio: float


class Scores(NamedTuple):
    """Names for the last dimension of the per-token kernels' fp32 output, [B, T, 6]. Masked tokens hold 0."""

    logprob: Tensor
    entropy: Tensor
    loss: Tensor
    grad_logprob: Tensor  # multiplies the stored logit gradient; for a surrogate it is d loss / d logprob
    kl: Tensor
    clipped: Tensor

    @classmethod
    def of(cls, scores: Tensor) -> "Scores":
        return cls(*scores.unbind(-1))


class TokenFactors(NamedTuple):
    """A logit gradient of `logprob_factor * d logprob + entropy_factor * d entropy`. All are fp32 [B, T]."""

    logprob: Tensor
    logprob_factor: Tensor
    entropy: Tensor | None = None
    entropy_factor: Tensor | None = None


def factor_out_scale(
    logprobs: Tensor, grad_logprobs: Tensor, entropies: Tensor, grad_entropies: Tensor
) -> tuple[Tensor, TokenFactors]:
    """Splits two gradients [B, T] into a common scale, which is applied late, and factors of at most GRAD_SCALE."""
    scales = torch.maximum(grad_logprobs.abs(), grad_entropies.abs())
    return scales, TokenFactors(
        logprobs, grad_logprobs / scales * GRAD_SCALE, entropies, grad_entropies / scales * GRAD_SCALE
    )


def zero_scores(token_ids: Tensor) -> Tensor:
    return token_ids.new_zeros((*token_ids.shape, len(Scores._fields)), dtype=torch.float32)


def make_targets(
    states: Tensor,
    token_ids: Tensor,
    mask: Tensor,
    excluded_ids: ExcludedIds,
    temperature: float,
    softcap: float | None = None,
) -> Targets:
    """Checks the arguments against `states`, which are hidden states or logits [B, T, *]."""
    shape, device = (states.shape[0], states.shape[1]), states.device
    check_tensor("token_ids", token_ids, "integer", shape, device)
    check_tensor("mask", mask, "mask", shape, device)
    if not 0 < temperature < float("inf"):
        raise ValueError(f"temperature must be above 0, not {temperature}")
    if softcap is not None and not 0 < softcap < float("inf"):
        raise ValueError(f"softcap must be above 0, or None, not {softcap}")
    excluded = None
    if excluded_ids is not None and len(excluded_ids) > 0:
        excluded = excluded_ids if isinstance(excluded_ids, Tensor) else torch.tensor(list(excluded_ids))
        check_tensor("excluded_ids", excluded, "integer", ("E",))
        excluded = excluded.to(device, torch.int64)
    cap = None if softcap is None else float(softcap)
    return Targets(token_ids.long().contiguous(), mask.bool().contiguous(), excluded, float(temperature), cap)


def check_ids(targets: Targets, vocab: int) -> None:
    """Reads the ids, so on a GPU it synchronises with the device once."""
    ids, excluded = targets.token_ids, targets.excluded_ids
    faults = {f"token_ids holds an unmasked id outside [0, {vocab})": ((ids < 0) | (ids >= vocab)) & targets.mask}
    if excluded is not None:
        faults[f"excluded_ids holds an id outside [0, {vocab})"] = (excluded < 0) | (excluded >= vocab)
        faults["token_ids holds an unmasked id that is in excluded_ids"] = (
            excluded_columns(excluded, vocab)[ids.clamp(0, vocab - 1)] & targets.mask
        )
    raise_first(faults)


def raise_first(faults: dict[str, Tensor]) -> None:
    found = torch.stack([fault.any() for fault in faults.values()]).tolist()
    if any(found):
        raise ValueError(list(faults)[found.index(True)])


def excluded_columns(excluded_ids: Tensor, vocab: int) -> Tensor:
    """[V] bool. Ids are clamped, so that `check_ids` can use it before they are known to be in range."""
    columns = excluded_ids.new_zeros(vocab, dtype=torch.bool)
    return columns.index_fill_(0, excluded_ids.clamp(0, vocab - 1), True)


def flat_positions(mask: Tensor) -> Tensor:
    """`b * T + t` of each true entry of `mask` [B, T]."""
    return mask.flatten().nonzero().squeeze(1)
