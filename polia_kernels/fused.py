"""The chunk driver of every `linear_` loss: project, run the row step, and take the gradient products at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .head import Head, HeadGradients, empty_gradients, finish_gradients, row_step, states_at
from .surrogate import FlatSurrogate, build_surrogate, may_have_gradient
from .tokens import Scores, Targets, check_ids, flat_positions, zero_scores

HeadInputs = tuple[Tensor, Tensor, Tensor | None]  # hidden [B, T, H], weight [V, H], bias [V]


class LossOutput(NamedTuple):
    loss: Tensor  # fp32 scalar
    logprobs: Tensor  # [B, T] fp32, detached, 0 under a false mask
    metrics: dict[str, Tensor]  # "entropy", "kl" and "clip_share": means over this call's unmasked tokens


def fused_loss(
    leaves: HeadInputs,
    dtype: torch.dtype,
    targets: Targets,
    surrogate: FlatSurrogate,
    weights: Tensor,
    workspace_bytes: int | None,
    teacher: HeadInputs | None = None,
    teacher_dtype: torch.dtype | None = None,
) -> LossOutput:
    """With a `teacher`, the loss is the exact reverse KL, gated by the surrogate's advantages."""
    wanted = [leaf is not None and leaf.requires_grad and torch.is_grad_enabled() for leaf in leaves]
    heads, dtypes = [*leaves, *(teacher or ())], (dtype, teacher_dtype)
    with torch.no_grad():
        scores, *gradients = _score_hidden(heads, wanted, *targets, *surrogate, weights, *dtypes, workspace_bytes)
    output, slopes = summarize(scores, targets, weights)
    return output._replace(loss=_KnownGradients.apply(*leaves, output.loss, slopes, *gradients))


def summarize(packed: Tensor, targets: Targets, weights: Tensor) -> tuple[LossOutput, Tensor]:
    """The output, still without a graph, and each token's slope [B, T] in the aggregated loss."""
    scores = Scores.of(packed)
    means = Scores.of(packed.sum(dim=(0, 1)) / targets.mask.sum().clamp_min(1))
    metrics = {"entropy": means.entropy, "kl": means.kl, "clip_share": means.clipped}
    logprobs = scores.logprob.clone(memory_format=torch.contiguous_format)
    # Advantages of both signs cancel, which an fp32 sum would pay for in digits.
    loss = (scores.loss.double() * weights).sum().float()
    return LossOutput(loss, logprobs, metrics), scores.slope * weights / targets.temperature


@torch.library.custom_op("polia::linear_loss", mutates_args=())
def _score_hidden(
    heads: Sequence[Tensor | None],
    wanted: list[bool],
    token_ids: Tensor,
    mask: Tensor,
    excluded_ids: Tensor | None,
    temperature: float,
    surrogate_tensors: Sequence[Tensor | None],
    surrogate_numbers: Sequence[float],
    weights: Tensor,
    dtype: torch.dtype,
    teacher_dtype: torch.dtype | None,
    workspace_bytes: int | None,
) -> list[Tensor]:
    hidden, head = _make_head(heads[:3], dtype)
    teacher_hidden, teacher = _make_head(heads[3:], teacher_dtype) if teacher_dtype else (hidden, None)
    targets = Targets(token_ids, mask, excluded_ids, temperature)
    check_ids(targets, len(head.weight))
    surrogate = build_surrogate(surrogate_tensors, surrogate_numbers)
    gradients = HeadGradients(head, hidden, wanted)
    scores = zero_scores(token_ids)
    slopes, rows = Scores.of(scores).slope, row_step(hidden)
    beside = 0 if teacher is None else 4 * len(teacher.weight) + 8 * teacher_hidden.shape[2]

    def run(tokens: Tensor, with_gradient: bool) -> None:
        chunks = head.chunks(hidden, tokens, workspace_bytes, with_gradient=with_gradient, beside=beside)
        room = None
        for positions, states, logits, gradient in chunks:
            if teacher is None:
                rows.score_rows(logits, positions, targets, surrogate, scores, gradient)
            else:
                # The first chunk is the largest, so its memory serves the others.
                room = teacher.logits(
                    states_at(teacher_hidden, positions), None if room is None else room[: len(logits)]
                )
                rows.divergence_rows(logits, room, positions, targets, surrogate.advantages, scores, gradient)
            if gradient is not None:
                own_slopes = slopes.take(positions) * weights.take(positions) / temperature
                gradients.add(positions, states, gradient, own_slopes)

    moving = may_have_gradient(surrogate, mask) if any(wanted) else torch.zeros_like(mask)
    # Both lists first: making one waits for the device.
    with_gradient, without = flat_positions(moving), flat_positions(mask & ~moving)
    run(with_gradient, True)
    run(without, False)
    return [scores, *gradients.result()]


def _make_head(inputs: Sequence[Tensor | None], dtype: torch.dtype) -> tuple[Tensor, Head]:
    hidden, weight, bias = inputs
    assert hidden is not None and weight is not None
    return hidden, Head(weight, bias, dtype)


_score_hidden.register_fake(
    lambda heads, wanted, token_ids, *_: [zero_scores(token_ids), *empty_gradients(heads[0], heads[1], wanted)]
)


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
