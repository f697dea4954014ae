"""The chunk driver of every `linear_` loss: it scores a chunk of tokens and runs its gradient GEMMs at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .checks import refuse_second_order
from .gradients import LmHeadGradients, empty_gradients, finish_gradients
from .head import Head
from .scorer import Scorer
from .sparse import COLUMN_SLICES, check_tolerance
from .steps import DivergenceSteps, SampledSteps
from .surrogate import FlatSurrogate, build_surrogate, may_have_gradient
from .tokens import Scores, Targets, check_ids, flat_positions, zero_scores

LmHeadInputs = tuple[Tensor, Tensor, Tensor | None]  # hidden [B, T, H], weight [V, H], bias [V]


class LossOutput(NamedTuple):
    loss: Tensor  # fp32 scalar
    logprobs: Tensor  # [B, T] fp32, detached, 0 under a false mask
    metrics: dict[str, Tensor]  # "entropy", "kl" and "clip_share": means over this call's unmasked tokens


def fused_loss(
    leaves: LmHeadInputs,
    dtype: torch.dtype,
    targets: Targets,
    surrogate: FlatSurrogate,
    weights: Tensor,
    workspace_bytes: int | None,
    tolerance: float | None,
    teacher: LmHeadInputs | None = None,
    teacher_dtype: torch.dtype | None = None,
) -> LossOutput:
    """With a `teacher`, the loss is the exact reverse KL, gated by the surrogate's advantages."""
    check_tolerance(tolerance, targets.softcap)
    needs_grad = [leaf is not None and leaf.requires_grad and torch.is_grad_enabled() for leaf in leaves]
    inputs, settings = [*leaves, *(teacher or ())], (dtype, teacher_dtype, workspace_bytes, tolerance)
    with torch.no_grad():
        scores, *gradients = _score_hidden(inputs, needs_grad, *targets, *surrogate, weights, *settings)
    output, grad_logprobs = summarize(scores, targets, weights)
    return output._replace(loss=_PrecomputedGradients.apply(*leaves, output.loss, grad_logprobs, *gradients))


def summarize(packed: Tensor, targets: Targets, weights: Tensor) -> tuple[LossOutput, Tensor]:
    """The output, still without a graph, and each token's `grad_logprob` [B, T] in the aggregated loss."""
    scores = Scores.of(packed)
    means = Scores.of(packed.sum(dim=(0, 1)) / targets.mask.sum().clamp_min(1))
    metrics = {"entropy": means.entropy, "kl": means.kl, "clip_share": means.clipped}
    logprobs = scores.logprob.clone(memory_format=torch.contiguous_format)
    # Advantages of both signs cancel, which an fp32 sum would pay for in digits.
    loss = (scores.loss.double() * weights).sum().float()
    return LossOutput(loss, logprobs, metrics), scores.grad_logprob * weights / targets.temperature


@torch.library.custom_op("polia::linear_loss", mutates_args=())
def _score_hidden(
    inputs: Sequence[Tensor | None],
    needs_grad: list[bool],
    token_ids: Tensor,
    mask: Tensor,
    excluded_ids: Tensor | None,
    temperature: float,
    softcap: float | None,
    surrogate_tensors: Sequence[Tensor | None],
    surrogate_numbers: Sequence[float],
    weights: Tensor,
    dtype: torch.dtype,
    teacher_dtype: torch.dtype | None,
    workspace_bytes: int | None,
    tolerance: float | None,
) -> list[Tensor]:
    hidden, weight, bias = _required(inputs[:3])
    targets = Targets(token_ids, mask, excluded_ids, temperature, softcap)
    check_ids(targets, len(weight))
    surrogate = build_surrogate(surrogate_tensors, surrogate_numbers)
    has_gradient = may_have_gradient(surrogate, mask) if any(needs_grad) else torch.zeros_like(mask)
    # Both lists first: making one synchronises with the device.
    with_gradient, without_gradient = flat_positions(has_gradient), flat_positions(mask & ~has_gradient)

    scorer = Scorer(Head(weight, bias, dtype), hidden, targets, zero_scores(token_ids))
    steps: SampledSteps | DivergenceSteps = SampledSteps(scorer, surrogate, workspace_bytes)
    if teacher_dtype is not None:
        teacher_hidden, teacher_weight, teacher_bias = _required(inputs[3:])
        teacher = Head(teacher_weight, teacher_bias, teacher_dtype)
        steps = DivergenceSteps(scorer, teacher_hidden, teacher, surrogate.advantages, workspace_bytes)
    gathered = 0 if tolerance is None else len(weight) * scorer.lm_head.weight.element_size() // COLUMN_SLICES
    chunks = scorer.lm_head.split(with_gradient, steps.bytes_per_token() + gathered, workspace_bytes)
    steps.score(without_gradient)
    gradients = LmHeadGradients(scorer.lm_head, hidden, weight, needs_grad, len(chunks), tolerance)
    grad_logprobs = Scores.of(scorer.scores).grad_logprob
    gradients.add_all(
        steps.differentiate(chunks),
        lambda positions: grad_logprobs.take(positions) * weights.take(positions) / temperature,
    )
    return [scorer.scores, *gradients.result()]


def _required(inputs: Sequence[Tensor | None]) -> LmHeadInputs:
    hidden, weight, bias = inputs
    assert hidden is not None and weight is not None
    return hidden, weight, bias


_score_hidden.register_fake(
    lambda inputs, needs_grad, token_ids, *_: [
        zero_scores(token_ids),
        *empty_gradients(inputs[0], inputs[1], needs_grad),
    ]
)


class _PrecomputedGradients(torch.autograd.Function):
    """Ties a loss to hidden, weight and bias, whose gradients have already been computed."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        loss: Tensor,
        grad_logprobs: Tensor,
        *gradients: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(grad_logprobs, *gradients)
        ctx.dtypes = [
            leaf.dtype if leaf is not None and leaf.requires_grad else None for leaf in (hidden, weight, bias)
        ]
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        grad_logprobs, *gradients = ctx.saved_tensors
        # Scaling in place saves a copy of each gradient, unless the graph is kept for another backward.
        in_place = not torch.compiler.is_compiling() and not torch._C._autograd._get_current_graph_task_keep_graph()
        return (*finish_gradients(gradients, grad_logprobs, grad_output, ctx.dtypes, in_place=in_place), *[None] * 5)
