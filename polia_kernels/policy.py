"""The clipped policy loss with per-span advantages, from hidden states or from logits."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .checks import check_tensor, refuse_second_order
from .fused import LossOutput, fused_loss, summarize
from .head import check_lm_head, kernel_backend
from .objective import PolicyObjective, Spans, token_weights
from .sharding import unsharded
from .surrogate import apply_surrogate, build_surrogate, policy_surrogate
from .tokens import ExcludedIds, Scores, Targets, TokenFactors, check_ids, flat_positions, make_targets, zero_scores

_DEFAULT_OBJECTIVE = PolicyObjective()


def linear_policy_loss(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    mask: Tensor,
    advantages: Tensor,
    *,
    spans: Spans | None = None,
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    sampler_logprobs: Tensor | None = None,
    importance_weights: Tensor | None = None,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    excluded_ids: ExcludedIds = None,
    denominator: Tensor | float | None = None,
    objective: PolicyObjective = _DEFAULT_OBJECTIVE,
    workspace_bytes: int | None = None,
    gradient_tolerance: float | None = None,
) -> LossOutput:
    """The lm_head fused with the policy loss: 3 GEMMs instead of 4, and 2 with a frozen lm_head.

    A token's d loss / d logprob depends only on its own log-prob, so the gradients are computed along with the loss,
    and backward only scales them. Other arguments are those of `linear_logprobs`.

    Args:
        advantages: [B] or [B, T].
        spans: extra advantage on ranges of tokens, such as the tokens of a bounding box.
        old_logprobs: [B, T], of the policy that sampled the tokens. By default, the current log-probs.
        ref_logprobs: [B, T], of the reference model.
        sampler_logprobs: [B, T], as an inference engine reported them. Each token's surrogate is then weighted by
            `min(exp(old - sampler), objective.importance_cap)`, detached; by 1 where the engine gave NaN.
        importance_weights: [B] or [B, T], weights of your own on the surrogate. Neither kind touches the KL term.
        denominator: the whole optimiser step's count, when this call is one of its micro-batches.
        gradient_tolerance: makes the gradients approximate and cheaper. The vocabulary's smallest columns, which
            together hold at most this share of the logit gradient's absolute sum, skip the gradient GEMMs.
    """
    weight, bias = unsharded(weight), unsharded(bias)
    dtype = check_lm_head(hidden, weight, bias, workspace_bytes)
    targets = make_targets(hidden, token_ids, mask, excluded_ids, temperature, softcap)
    surrogate = policy_surrogate(
        targets.mask, advantages, spans, old_logprobs, ref_logprobs, sampler_logprobs, importance_weights, objective
    )
    weights = token_weights(targets.mask, objective.aggregation, denominator)
    return fused_loss((hidden, weight, bias), dtype, targets, surrogate, weights, workspace_bytes, gradient_tolerance)


def policy_loss(
    logits: Tensor,
    token_ids: Tensor,
    mask: Tensor,
    advantages: Tensor,
    *,
    spans: Spans | None = None,
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    sampler_logprobs: Tensor | None = None,
    importance_weights: Tensor | None = None,
    temperature: float = 1.0,
    excluded_ids: ExcludedIds = None,
    denominator: Tensor | float | None = None,
    objective: PolicyObjective = _DEFAULT_OBJECTIVE,
) -> LossOutput:
    """`linear_policy_loss` for trainers that already hold `logits` [B, T, V], which are left unchanged."""
    check_tensor("logits", logits, "float", ("B", "T", "V"))
    targets = make_targets(logits, token_ids, mask, excluded_ids, temperature)
    surrogate = policy_surrogate(
        targets.mask, advantages, spans, old_logprobs, ref_logprobs, sampler_logprobs, importance_weights, objective
    )
    weights = token_weights(targets.mask, objective.aggregation, denominator)
    scores = _score_logits(logits.detach(), *targets, *surrogate)
    output, grad_logprobs = summarize(scores, targets, weights)
    factors = TokenFactors(output.logprobs, grad_logprobs)
    if objective.entropy_coef != 0:
        grad_entropies = weights * (-objective.entropy_coef / targets.temperature)
        factors = TokenFactors(output.logprobs, grad_logprobs, Scores.of(scores).entropy, grad_entropies)
    loss = _PrecomputedGradLogprobs.apply(
        logits, output.loss, targets.temperature, *factors, targets.token_ids, targets.excluded_ids
    )
    return output._replace(loss=loss)


@torch.library.custom_op("polia::policy_loss", mutates_args=())
def _score_logits(
    logits: Tensor,
    token_ids: Tensor,
    mask: Tensor,
    excluded_ids: Tensor | None,
    temperature: float,
    softcap: float | None,
    surrogate_tensors: Sequence[Tensor | None],
    surrogate_numbers: Sequence[float],
) -> Tensor:
    targets = Targets(token_ids, mask, excluded_ids, temperature, softcap)
    check_ids(targets, logits.shape[2])
    surrogate = build_surrogate(surrogate_tensors, surrogate_numbers)
    scores, positions = zero_scores(token_ids), flat_positions(mask)
    kernel_backend(logits).score_tokens(logits, positions, targets, scores, None)
    apply_surrogate(surrogate, positions, mask, scores)
    return scores


@torch.library.custom_op("polia::policy_loss_backward", mutates_args=())
def _logit_gradient(
    logits: Tensor,
    logprobs: Tensor,
    grad_logprobs: Tensor,
    entropies: Tensor | None,
    grad_entropies: Tensor | None,
    token_ids: Tensor,
    excluded_ids: Tensor | None,
    temperature: float,
) -> Tensor:
    has_gradient = grad_logprobs != 0 if grad_entropies is None else (grad_logprobs != 0) | (grad_entropies != 0)
    with_gradient, without_gradient = flat_positions(has_gradient), flat_positions(~has_gradient)
    gradient = logits.new_empty(logits.shape)
    gradient.flatten(0, 1).index_fill_(0, without_gradient, 0.0)
    targets = Targets(token_ids, has_gradient, excluded_ids, temperature, None)
    factors = TokenFactors(logprobs, grad_logprobs, entropies, grad_entropies)
    kernel_backend(logits).write_logit_gradient(logits, with_gradient, targets, factors, gradient)
    return gradient


_score_logits.register_fake(lambda logits, token_ids, *_: zero_scores(token_ids))
_logit_gradient.register_fake(lambda logits, *_: logits.new_empty(logits.shape))


class _PrecomputedGradLogprobs(torch.autograd.Function):
    """Ties a loss to its logits. Their gradient waits for backward, so that it is written once, fully scaled."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, loss: Tensor, temperature: float, *factors_and_ids: Tensor | None) -> Tensor:
        ctx.save_for_backward(logits, *factors_and_ids)
        ctx.temperature = temperature
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        logits, logprobs, grad_logprobs, entropies, grad_entropies, *ids = ctx.saved_tensors
        factors = (
            logprobs,
            grad_logprobs * grad_output,
            entropies,
            None if grad_entropies is None else grad_entropies * grad_output,
        )
        return (_logit_gradient(logits, *factors, *ids, ctx.temperature), *[None] * 8)
