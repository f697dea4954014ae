"""V-Zero's evidence gate and its two distillation losses."""

import torch
from torch import Tensor

from .advantages import group_normalize
from .checks import check_tensor
from .fused import LossOutput, fused_loss
from .head import check_lm_head
from .objective import Aggregation, DistillObjective, token_weights
from .sharding import unsharded
from .surrogate import distill_surrogate
from .tokens import ExcludedIds, make_targets

_DEFAULT_OBJECTIVE = DistillObjective()
_GATE_EPS = 1e-6


def evidence_scores(
    positive_logprobs: Tensor, negative_logprobs: Tensor, mask: Tensor, *, gamma: float = 1.0, per_token: bool = False
) -> Tensor:
    """How much more the teacher likes each rollout under the right crop: fp32 [B], or [B, T] per token.

    A token's gap counts `gamma` times where it is negative. A rollout takes the mean, and an empty one scores 0.
    """
    check_tensor("positive_logprobs", positive_logprobs, "number", ("B", "T"))
    shape, device = tuple(positive_logprobs.shape), positive_logprobs.device
    check_tensor("negative_logprobs", negative_logprobs, "number", shape, device)
    check_tensor("mask", mask, "mask", shape, device)
    gaps = torch.where(mask.bool(), positive_logprobs.detach().double() - negative_logprobs.detach().double(), 0.0)
    scores = torch.where(gaps < 0, gamma * gaps, gaps)
    return (scores if per_token else scores.sum(dim=1) / mask.bool().sum(dim=1).clamp_min(1)).float()


def evidence_gate(
    positive_logprobs: Tensor,
    negative_logprobs: Tensor,
    mask: Tensor,
    group_ids: Tensor,
    *,
    alpha: float = 1.0,
    gamma: float = 1.0,
    per_token: bool = False,
) -> Tensor:
    """`clip(1 + alpha * z, 0, 2)`, with `z` the evidence score normalised within its group: fp32 [B], detached.

    With `per_token` it is [B, T], each token normalised over all unmasked tokens of its group.
    """
    scores = evidence_scores(positive_logprobs, negative_logprobs, mask, gamma=gamma, per_token=per_token)
    check_tensor("group_ids", group_ids, "integer", (scores.shape[0],), scores.device)
    if per_token:
        scores, group_ids = scores.masked_fill(~mask.bool(), torch.nan), group_ids[:, None].expand_as(scores)
    z = group_normalize(scores.flatten(), group_ids.flatten(), correction=0, eps=_GATE_EPS)
    return (1 + alpha * z).clamp(0, 2).view_as(scores)


def linear_distill_loss(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    mask: Tensor,
    teacher_logprobs: Tensor,
    gate: Tensor,
    *,
    old_logprobs: Tensor | None = None,
    sampler_logprobs: Tensor | None = None,
    importance_weights: Tensor | None = None,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    excluded_ids: ExcludedIds = None,
    denominator: Tensor | float | None = None,
    objective: DistillObjective = _DEFAULT_OBJECTIVE,
    workspace_bytes: int | None = None,
    gradient_tolerance: float | None = None,
) -> LossOutput:
    """The gated reverse KL, estimated from the sampled tokens, in 3 GEMMs.

    `teacher_logprobs` is [B, T], and `gate` is [B] or [B, T]. Other arguments are those of `linear_policy_loss`.
    The "kl" metric is the mean of `logp - teacher`.
    """
    weight, bias = unsharded(weight), unsharded(bias)
    dtype = check_lm_head(hidden, weight, bias, workspace_bytes)
    targets = make_targets(hidden, token_ids, mask, excluded_ids, temperature, softcap)
    check_tensor("teacher_logprobs", teacher_logprobs, "number", ("B", "T"))
    surrogate = distill_surrogate(
        targets.mask, gate, old_logprobs, teacher_logprobs, sampler_logprobs, importance_weights, objective
    )
    weights = token_weights(targets.mask, objective.aggregation, denominator)
    return fused_loss((hidden, weight, bias), dtype, targets, surrogate, weights, workspace_bytes, gradient_tolerance)


def linear_reverse_kl(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    token_ids: Tensor,
    mask: Tensor,
    gate: Tensor,
    *,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    temperature: float = 1.0,
    excluded_ids: ExcludedIds = None,
    denominator: Tensor | float | None = None,
    aggregation: Aggregation = "sequence_mean",
    workspace_bytes: int | None = None,
    gradient_tolerance: float | None = None,
) -> LossOutput:
    """`gate * KL(student || teacher)` over the whole vocabulary, in 4 GEMMs.

    `teacher_hidden` is [B, T, H'] and `teacher_weight` is [V', H']; they get no gradient. Where V and V' differ,
    the ids that only one lm_head has are left out of both distributions, as `excluded_ids` are. `temperature` is
    the student's; the teacher's is 1. `token_ids` serve only for the returned log-probs.
    """
    weight, bias = unsharded(weight), unsharded(bias)
    dtype = check_lm_head(hidden, weight, bias, workspace_bytes)
    teacher_weight, teacher_bias = unsharded(teacher_weight), unsharded(teacher_bias)
    teacher_dtype = check_lm_head(teacher_hidden, teacher_weight, teacher_bias, None, prefix="teacher_")
    check_tensor("teacher_hidden", teacher_hidden, "float", (hidden.shape[0], hidden.shape[1], "H"), hidden.device)
    targets = make_targets(hidden, token_ids, mask, excluded_ids, temperature)
    vocab = weight.shape[0]
    if teacher_weight.shape[0] < vocab:
        missing_ids = torch.arange(teacher_weight.shape[0], vocab, device=hidden.device)
        given = targets.excluded_ids
        targets = targets._replace(excluded_ids=missing_ids if given is None else torch.cat([given, missing_ids]))
    teacher = teacher_hidden, teacher_weight[:vocab], None if teacher_bias is None else teacher_bias[:vocab]
    surrogate = distill_surrogate(targets.mask, gate, None, None, None, None, DistillObjective(aggregation=aggregation))
    weights = token_weights(targets.mask, aggregation, denominator)
    leaves = hidden, weight, bias
    return fused_loss(
        leaves, dtype, targets, surrogate, weights, workspace_bytes, gradient_tolerance, teacher, teacher_dtype
    )
