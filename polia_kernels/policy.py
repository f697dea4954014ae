"""The clipped policy loss with per-span advantages, from hidden states or from logits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .checks import check_tensor
from .head import Head, HeadGradients, check_head, empty_gradients, finish_gradients, row_step
from .objective import PolicyObjective, Spans, token_weights
from .surrogate import build_surrogate, flatten_surrogate, may_have_gradient
from .tokens import ExcludedIds, Scores, Targets, check_ids, flat_positions, make_targets, zero_scores

_DEFAULT_OBJECTIVE = PolicyObjective()


class LossOutput(NamedTuple):
    loss: Tensor  # fp32 scalar
    logprobs: Tensor  # [B, T] fp32, detached, 0 under a false mask
    metrics: dict[str, Tensor]  # "entropy", "kl" and "clip_share": means over this call's unmasked tokens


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
    bias: Tensor | None = None,
    temperature: float = 1.0,
    excluded_ids: ExcludedIds = None,
    denominator: Tensor | float | None = None,
    objective: PolicyObjective = _DEFAULT_OBJECTIVE,
    workspace_bytes: int | None = None,
) -> LossOutput:
    """The output head and the policy loss in one: three matrix passes, two with a frozen head.

    A token's slope depends only on its own log-prob, so the gradients are computed along with the loss, and
    backward only scales them. Other arguments are those of `linear_logprobs`.

    Args:
        advantages: [B] or [B, T].
        spans: extra advantage on stretches of tokens, such as the tokens of a bounding box.
        old_logprobs: [B, T], of the policy that sampled the tokens. By default, the current log-probs.
        ref_logprobs: [B, T], of the reference model.
        denominator: the whole optimiser step's count, when this call is one of its micro-batches.
    """
    dtype = check_head(hidden, weight, bias, workspace_bytes)
    targets = make_targets(hidden, token_ids, mask, excluded_ids, temperature)
    surrogate = flatten_surrogate(targets.mask, advantages, spans, old_logprobs, ref_logprobs, objective)
    weights = token_weights(targets.mask, objective.aggregation, denominator)
    leaves = (hidden, weight, bias)
    wanted = [leaf is not None and leaf.requires_grad and torch.is_grad_enabled() for leaf in leaves]
    with torch.no_grad():
        scores, *gradients = _score_hidden(
            hidden, weight, wanted, bias, *targets, *surrogate, weights, dtype, workspace_bytes
        )
    output, slopes = _summarize(scores, targets, weights)
    return output._replace(loss=_KnownGradients.apply(*leaves, output.loss, slopes, *gradients))


def policy_loss(
    logits: Tensor,
    token_ids: Tensor,
    mask: Tensor,
    advantages: Tensor,
    *,
    spans: Spans | None = None,
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    temperature: float = 1.0,
    excluded_ids: ExcludedIds = None,
    denominator: Tensor | float | None = None,
    objective: PolicyObjective = _DEFAULT_OBJECTIVE,
) -> LossOutput:
    """`linear_policy_loss` for trainers that already hold `logits` [B, T, V], which are left unchanged."""
    check_tensor("logits", logits, "float", ("B", "T", "V"))
    targets = make_targets(logits, token_ids, mask, excluded_ids, temperature)
    surrogate = flatten_surrogate(targets.mask, advantages, spans, old_logprobs, ref_logprobs, objective)
    weights = token_weights(targets.mask, objective.aggregation, denominator)
    output, slopes = _summarize(_score_logits(logits.detach(), *targets, *surrogate), targets, weights)
    loss = _KnownSlopes.apply(
        logits, output.loss, slopes, output.logprobs, targets.token_ids, targets.excluded_ids, targets.temperature
    )
    return output._replace(loss=loss)


def _summarize(packed: Tensor, targets: Targets, weights: Tensor) -> tuple[LossOutput, Tensor]:
    """The output, still without a graph, and slopes [B, T]: logit gradient = slope * (one_hot - softmax)."""
    scores = Scores.of(packed)
    means = Scores.of(packed.sum(dim=(0, 1)) / targets.mask.sum().clamp_min(1))
    metrics = {"entropy": means.entropy, "kl": means.kl, "clip_share": means.clipped}
    logprobs = scores.logprob.clone(memory_format=torch.contiguous_format)
    # Advantages of both signs cancel, which an fp32 sum would pay for in digits.
    loss = (scores.loss.double() * weights).sum().float()
    return LossOutput(loss, logprobs, metrics), scores.slope * weights / targets.temperature


@torch.library.custom_op("polia::linear_policy_loss", mutates_args=())
def _score_hidden(
    hidden: Tensor,
    weight: Tensor,
    wanted: list[bool],
    bias: Tensor | None,
    token_ids: Tensor,
    mask: Tensor,
    excluded_ids: Tensor | None,
    temperature: float,
    surrogate_tensors: Sequence[Tensor | None],
    surrogate_numbers: Sequence[float],
    weights: Tensor,
    dtype: torch.dtype,
    workspace_bytes: int | None,
) -> list[Tensor]:
    targets = Targets(token_ids, mask, excluded_ids, temperature)
    check_ids(targets, len(weight))
    surrogate = build_surrogate(surrogate_tensors, surrogate_numbers)
    head = Head(weight, bias, dtype)
    gradients = HeadGradients(head, hidden, wanted)
    scores = zero_scores(token_ids)
    slopes = Scores.of(scores).slope

    def run(tokens: Tensor, with_gradient: bool) -> None:
        chunks = head.chunks(hidden, tokens, workspace_bytes, with_gradient=with_gradient)
        for positions, states, logits, gradient in chunks:
            row_step(logits).score_rows(logits, positions, targets, surrogate, scores, gradient)
            if gradient is not None:
                gradients.add(
                    positions, states, gradient, slopes.take(positions) * weights.take(positions) / temperature
                )

    moving = may_have_gradient(surrogate, mask) if any(wanted) else torch.zeros_like(mask)
    # Both lists first: making one waits for the device.
    with_gradient, without = flat_positions(moving), flat_positions(mask & ~moving)
    run(with_gradient, True)
    run(without, False)
    return [scores, *gradients.result()]


@torch.library.custom_op("polia::policy_loss", mutates_args=())
def _score_logits(
    logits: Tensor,
    token_ids: Tensor,
    mask: Tensor,
    excluded_ids: Tensor | None,
    temperature: float,
    surrogate_tensors: Sequence[Tensor | None],
    surrogate_numbers: Sequence[float],
) -> Tensor:
    targets = Targets(token_ids, mask, excluded_ids, temperature)
    check_ids(targets, logits.shape[2])
    surrogate = build_surrogate(surrogate_tensors, surrogate_numbers)
    scores = zero_scores(token_ids)
    row_step(logits).score_rows(logits, flat_positions(mask), targets, surrogate, scores, None)
    return scores


@torch.library.custom_op("polia::policy_loss_backward", mutates_args=())
def _logit_gradient(
    logits: Tensor, slopes: Tensor, logprobs: Tensor, token_ids: Tensor, excluded_ids: Tensor | None, temperature: float
) -> Tensor:
    targets = Targets(token_ids, slopes != 0, excluded_ids, temperature)
    moving, still = flat_positions(targets.mask), flat_positions(~targets.mask)
    gradient = logits.new_empty(logits.shape)
    gradient.flatten(0, 1).index_fill_(0, still, 0.0)
    row_step(logits).gradient_rows(logits, moving, targets, logprobs, slopes.contiguous(), gradient)
    return gradient


_score_hidden.register_fake(
    lambda hidden, weight, wanted, bias, token_ids, *_: [
        zero_scores(token_ids),
        *empty_gradients(hidden, weight, wanted),
    ]
)
_score_logits.register_fake(lambda logits, token_ids, *_: zero_scores(token_ids))
_logit_gradient.register_fake(lambda logits, *_: logits.new_empty(logits.shape))


class _KnownGradients(torch.autograd.Function):
    """Ties a loss to hidden, weight and bias, whose gradients have already been computed."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, loss: Tensor, slopes: Tensor, *gradients: Tensor
    ) -> Tensor:
        ctx.save_for_backward(slopes, *gradients)
        ctx.dtypes = [
            leaf.dtype if leaf is not None and leaf.requires_grad else None for leaf in (hidden, weight, bias)
        ]
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        slopes, *gradients = ctx.saved_tensors
        # Scaling in place saves a copy of each gradient, unless the graph is kept for another backward.
        in_place = not torch.compiler.is_compiling() and not torch._C._autograd._get_current_graph_task_keep_graph()
        return (*finish_gradients(gradients, slopes, upstream, ctx.dtypes, in_place=in_place), *[None] * 5)


class _KnownSlopes(torch.autograd.Function):
    """Ties a loss to its logits. Their gradient waits for backward, so that it is written once, fully scaled."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        loss: Tensor,
        slopes: Tensor,
        logprobs: Tensor,
        token_ids: Tensor,
        excluded_ids: Tensor | None,
        temperature: float,
    ) -> Tensor:
        ctx.save_for_backward(logits, slopes, logprobs, token_ids, excluded_ids)
        ctx.temperature = temperature
        return loss.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, slopes, *rest = ctx.saved_tensors
        return (_logit_gradient(logits, slopes * upstream, *rest, ctx.temperature), *[None] * 6)
