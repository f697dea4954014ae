"""Turns the arguments of a loss into the record that the per-token kernels read."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .checks import check_tensor
from .head import kernel_backend
from .objective import DistillObjective, PolicyObjective, Spans
from .tokens import Scores, Surrogate, raise_first

# A custom op takes no records, so a surrogate crosses into one as its tensors and its numbers, in order.
FlatSurrogate = tuple[list[Tensor | None], list[float]]

_NO_CLIP = float("inf")
_DISTILL_LOG_RATIO_CLIP = 20.0
_NO_EXTRAS = (0,) * 6  # no KL term, no entropy bonus, and every switch off


def per_token(name: str, values: Tensor | None, mask: Tensor, *, or_per_rollout: bool = False) -> Tensor | None:
    """Checks `values`, and returns them as a constant fp32 [B, T]."""
    if values is None and not or_per_rollout:
        return None
    shape = mask.shape[0], mask.shape[1]
    per_rollout = or_per_rollout and isinstance(values, Tensor) and values.dim() == 1
    check_tensor(name, values, "number", shape[:1] if per_rollout else shape, mask.device)
    assert values is not None
    return (values[:, None].expand(shape) if per_rollout else values).detach().float().contiguous()


def policy_surrogate(
    mask: Tensor,
    advantages: Tensor,
    spans: Spans | None,
    old_logprobs: Tensor | None,
    ref_logprobs: Tensor | None,
    sampler_logprobs: Tensor | None,
    importance_weights: Tensor | None,
    objective: PolicyObjective,
) -> FlatSurrogate:
    """Checks all that can be checked without reading a tensor."""
    kl_to_old = objective.kl_target == "old"
    if kl_to_old and old_logprobs is None:
        raise ValueError('kl_target "old" needs old_logprobs: against the current policy its gradient is zero')
    if kl_to_old and ref_logprobs is not None:
        raise ValueError('ref_logprobs would have no effect with kl_target "old"')
    if not kl_to_old and objective.kl_coef != 0 and ref_logprobs is None:
        raise ValueError(f"kl_coef is {objective.kl_coef}, which needs ref_logprobs")

    tensors = [
        per_token("advantages", advantages, mask, or_per_rollout=True),
        per_token("old_logprobs", old_logprobs, mask),
        per_token("ref_logprobs", ref_logprobs, mask),
        None,
        *_importance(mask, sampler_logprobs, importance_weights),
    ]
    if spans is not None:
        row, start, stop, value = spans
        check_tensor("spans.row", row, "integer", ("S",), mask.device)
        check_tensor("spans.start", start, "integer", (row.shape[0],), mask.device)
        check_tensor("spans.stop", stop, "integer", (row.shape[0],), mask.device)
        check_tensor("spans.value", value, "number", (row.shape[0],), mask.device)
        tensors += [row.long(), start.long(), stop.long(), value.detach().float()]
    clips = objective.clip_low, objective.clip_high, objective.dual_clip, _NO_CLIP, _NO_CLIP, objective.importance_cap
    # With no old log-probs every ratio is 1, at either level.
    sequence_ratio = objective.ratio_level == "sequence" and old_logprobs is not None
    switches = kl_to_old, objective.kl_times_ratio, objective.clipping == "weight", sequence_ratio
    return tensors, [float(number) for number in (*clips, objective.kl_coef, objective.entropy_coef, *switches)]


def distill_surrogate(
    mask: Tensor,
    gate: Tensor,
    old_logprobs: Tensor | None,
    teacher_logprobs: Tensor | None,
    sampler_logprobs: Tensor | None,
    importance_weights: Tensor | None,
    objective: DistillObjective,
) -> FlatSurrogate:
    tensors = [
        per_token("gate", gate, mask, or_per_rollout=True),
        per_token("old_logprobs", old_logprobs, mask),
        None,
        per_token("teacher_logprobs", teacher_logprobs, mask),
        *_importance(mask, sampler_logprobs, importance_weights),
    ]
    clips = objective.clip_low, objective.clip_high, objective.dual_clip, _DISTILL_LOG_RATIO_CLIP, objective.gap_clip
    return tensors, [float(number) for number in (*clips, objective.importance_cap, *_NO_EXTRAS)]


def _importance(mask: Tensor, sampler_logprobs: Tensor | None, weights: Tensor | None) -> list[Tensor | None]:
    importance_weights = (
        None if weights is None else per_token("importance_weights", weights, mask, or_per_rollout=True)
    )
    return [per_token("sampler_logprobs", sampler_logprobs, mask), importance_weights]


def build_surrogate(tensors: Sequence[Tensor | None], numbers: Sequence[float]) -> Surrogate:
    advantages = tensors[0]
    assert advantages is not None
    spans = [tensor for tensor in tensors[6:] if tensor is not None and len(tensor) > 0]
    indexed = _index_spans(Spans(*spans), *advantages.shape) if spans else (None, None, None)
    return Surrogate._make([*tensors[:6], *indexed, *numbers])


def _index_spans(spans: Spans, rollouts: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
    row, start, stop, value = spans
    raise_first(
        {
            f"spans.row holds a row outside [0, {rollouts})": (row < 0) | (row >= rollouts),
            f"spans must have 0 <= start <= stop <= {length}": (start < 0) | (start > stop) | (stop > length),
        }
    )
    sorted_rollouts, order = row.sort(stable=True)
    offsets = torch.searchsorted(sorted_rollouts, torch.arange(rollouts + 1, device=row.device))
    return offsets, torch.stack([start, stop], dim=1)[order], value[order]


def apply_surrogate(surrogate: Surrogate, positions: Tensor, mask: Tensor, scores: Tensor) -> None:
    """Completes `scores` at the positions. A sequence-level ratio reads the log-probs of their whole rollouts."""
    rollout_log_ratios = None
    if surrogate.sequence_ratio and surrogate.old_logprobs is not None:
        log_ratios = torch.where(mask, Scores.of(scores).logprob - surrogate.old_logprobs, 0.0)
        rollout_log_ratios = log_ratios.sum(dim=1) / mask.sum(dim=1)
    kernel_backend(scores).score_surrogate(positions, scores, rollout_log_ratios, surrogate)


def may_have_gradient(surrogate: Surrogate, mask: Tensor) -> Tensor:
    """[B, T] bool: false where `grad_logprob` is known to be zero before any logit is computed."""
    if surrogate.kl_coef != 0 or surrogate.entropy_coef != 0:
        return mask
    has_gradient = surrogate.advantages != 0
    if surrogate.span_offsets is not None and surrogate.span_values is not None:
        counted = torch.nn.functional.pad((surrogate.span_values != 0).cumsum(0), (1, 0))
        has_gradient |= counted[surrogate.span_offsets].diff()[:, None] > 0
    return mask & has_gradient
