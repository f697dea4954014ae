"""Token log-probs straight from hidden states, without ever holding all logits."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from .checks import refuse_second_order
from .gradients import LmHeadGradients, empty_gradients, finish_gradients
from .head import Chunk, Head, check_lm_head, kernel_backend
from .scorer import Scorer
from .sharding import unsharded
from .tokens import (
    GRAD_SCALE,
    ExcludedIds,
    Scores,
    Targets,
    TokenFactors,
    check_ids,
    factor_out_scale,
    flat_positions,
    make_targets,
    zero_scores,
)


@overload
def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    mask: Tensor,
    *,
    with_entropy: Literal[False] = ...,
    **options: Any,
) -> Tensor: ...
@overload
def linear_logprobs(
    hidden: Tensor, weight: Tensor, token_ids: Tensor, mask: Tensor, *, with_entropy: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
def linear_logprobs(  # type: ignore[misc]  # the overloads leave the other keywords to this signature
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    mask: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    excluded_ids: ExcludedIds = None,
    workspace_bytes: int | None = None,
    with_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The log-prob of each token: fp32 [B, T], differentiable, and 0 under a false mask.

    Args:
        hidden: [B, T, H]; `hidden[b, t]` predicts `token_ids[b, t]`, so the caller has shifted.
        weight: [V, H].
        token_ids: [B, T].
        mask: [B, T]. Whatever lies under a false entry has no effect.
        bias: [V].
        temperature: divides the logits.
        softcap: before that, logits become `softcap * tanh(logit / softcap)`.
        excluded_ids: ids that the sampler cannot emit. They get probability 0.
        workspace_bytes: the memory for one chunk of tokens; by default 3 GiB on a GPU and 512 MiB on a CPU.
        with_entropy: also return each distribution's entropy, likewise [B, T] and differentiable.
    """
    weight, bias = unsharded(weight), unsharded(bias)
    dtype = check_lm_head(hidden, weight, bias, workspace_bytes)
    targets = make_targets(hidden, token_ids, mask, excluded_ids, temperature, softcap)
    logprobs, entropies = _forward(hidden, weight, bias, *targets, dtype, workspace_bytes, with_entropy)
    return (logprobs, entropies) if with_entropy else logprobs


@torch.library.custom_op("polia::linear_logprobs", mutates_args=())
def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    token_ids: Tensor,
    mask: Tensor,
    excluded_ids: Tensor | None,
    temperature: float,
    softcap: float | None,
    dtype: torch.dtype,
    workspace_bytes: int | None,
    with_entropy: bool,
) -> tuple[Tensor, Tensor]:
    targets = Targets(token_ids, mask, excluded_ids, temperature, softcap)
    check_ids(targets, len(weight))
    scorer = Scorer(Head(weight, bias, dtype), hidden, targets, zero_scores(token_ids))
    scorer.score(flat_positions(mask), workspace_bytes)
    logprobs, entropies = (field.clone(memory_format=torch.contiguous_format) for field in Scores.of(scorer.scores)[:2])
    return logprobs, entropies


@torch.library.custom_op("polia::linear_logprobs_backward", mutates_args=())
def _gradients(
    hidden: Tensor,
    weight: Tensor,
    needs_grad: list[bool],
    bias: Tensor | None,
    token_ids: Tensor,
    grad_logprobs: Tensor,
    token_factors: Sequence[Tensor | None],
    excluded_ids: Tensor | None,
    temperature: float,
    softcap: float | None,
    dtype: torch.dtype,
    workspace_bytes: int | None,
) -> list[Tensor]:
    targets = Targets(token_ids, grad_logprobs != 0, excluded_ids, temperature, softcap)
    lm_head, factors = Head(weight, bias, dtype), TokenFactors._make(token_factors)
    scorer = Scorer(lm_head, hidden, targets, zero_scores(token_ids))
    is_fused = scorer.is_fused and factors.entropy is None
    bytes_per_token = (scorer if is_fused else lm_head).bytes_per_token(with_gradient=True)
    chunks = lm_head.split(flat_positions(targets.mask), bytes_per_token, workspace_bytes)

    def from_logits() -> Iterator[Chunk]:
        for chunk, logits in lm_head.project(hidden, chunks, with_gradient=True):
            kernel_backend(logits).write_logit_gradient(logits, chunk.positions, targets, factors, chunk.gradient)
            yield chunk

    gradients = LmHeadGradients(lm_head, hidden, weight, needs_grad, len(chunks), None)
    gradients.add_all(
        scorer.score_chunks(chunks, with_gradient=True) if is_fused else from_logits(), grad_logprobs.take
    )
    return gradients.result()


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    *ctx.settings, ctx.with_entropy = inputs[6:]
    # An entropy that is only logged then costs nothing in backward.
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
    refuse_second_order()
    hidden, weight, bias, token_ids, mask, excluded_ids, logprobs, entropies = ctx.saved_tensors
    needs_grad, temperature = list(ctx.needs_input_grad[:3]), ctx.settings[0]
    grad_logprobs, grad_entropies = (
        torch.zeros_like(logprobs) if grad_output is None else torch.where(mask, grad_output / temperature, 0.0)
        for grad_output in grad_outputs
    )
    factors = TokenFactors(logprobs, torch.full_like(logprobs, GRAD_SCALE))
    if ctx.with_entropy and grad_outputs[1] is not None:
        grad_logprobs, factors = factor_out_scale(logprobs, grad_logprobs, entropies, grad_entropies)
    gradients = _gradients(
        hidden, weight, needs_grad, bias, token_ids, grad_logprobs, list(factors), excluded_ids, *ctx.settings
    )
    dtypes = [leaf.dtype if needed else None for leaf, needed in zip((hidden, weight, bias), needs_grad, strict=True)]
    # A tracer hands in tensor subclasses, and plans memory by itself.
    finished = finish_gradients(gradients, grad_logprobs, None, dtypes, in_place=type(grad_logprobs) is Tensor)
    return (*finished, *[None] * 8)


_forward.register_fake(
    lambda hidden, *_: tuple(hidden.new_empty(hidden.shape[:2], dtype=torch.float32) for _ in range(2))
)
_forward.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(lambda hidden, weight, needs_grad, *_: empty_gradients(hidden, weight, needs_grad))
