"""Token log-probs straight from hidden states, without ever holding all logits."""

from typing import Any

import torch
from torch import Tensor

from .head import Head, HeadGradients, check_head, empty_gradients, finish_gradients, row_step
from .tokens import GAIN, ExcludedIds, Scores, Targets, check_ids, flat_positions, make_targets, zero_scores


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    mask: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    excluded_ids: ExcludedIds = None,
    workspace_bytes: int | None = None,
) -> Tensor:
    """The log-prob of each token: fp32 [B, T], differentiable, and 0 under a false mask.

    Args:
        hidden: [B, T, H]; `hidden[b, t]` predicts `token_ids[b, t]`, so the caller has shifted.
        weight: [V, H].
        token_ids: [B, T].
        mask: [B, T]. Whatever lies under a false entry has no effect.
        bias: [V].
        temperature: divides the logits.
        excluded_ids: ids that the sampler cannot emit. They get probability 0.
        workspace_bytes: the memory for one chunk of tokens; by default 3 GiB on a GPU and 512 MiB on a CPU.
    """
    dtype = check_head(hidden, weight, bias, workspace_bytes)
    targets = make_targets(hidden, token_ids, mask, excluded_ids, temperature)
    return _forward(hidden, weight, bias, *targets, dtype, workspace_bytes)


@torch.library.custom_op("polia::linear_logprobs", mutates_args=())
def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    token_ids: Tensor,
    mask: Tensor,
    excluded_ids: Tensor | None,
    temperature: float,
    dtype: torch.dtype,
    workspace_bytes: int | None,
) -> Tensor:
    targets = Targets(token_ids, mask, excluded_ids, temperature)
    check_ids(targets, len(weight))
    scores = zero_scores(token_ids)
    chunks = Head(weight, bias, dtype).chunks(hidden, flat_positions(mask), workspace_bytes, with_gradient=False)
    for positions, _, logits, _ in chunks:
        row_step(logits).score_rows(logits, positions, targets, None, scores, None)
    return Scores.of(scores).logprob.clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("polia::linear_logprobs_backward", mutates_args=())
def _gradients(
    hidden: Tensor,
    weight: Tensor,
    wanted: list[bool],
    bias: Tensor | None,
    token_ids: Tensor,
    slopes: Tensor,
    logprobs: Tensor,
    excluded_ids: Tensor | None,
    temperature: float,
    dtype: torch.dtype,
    workspace_bytes: int | None,
) -> list[Tensor]:
    targets = Targets(token_ids, slopes != 0, excluded_ids, temperature)
    head = Head(weight, bias, dtype)
    gradients = HeadGradients(head, hidden, wanted)
    gains = torch.full_like(logprobs, GAIN)
    chunks = head.chunks(hidden, flat_positions(targets.mask), workspace_bytes, with_gradient=True)
    for positions, states, logits, gradient in chunks:
        assert gradient is not None
        row_step(logits).gradient_rows(logits, positions, targets, logprobs, gains, gradient)
        gradients.add(positions, states, gradient, slopes.take(positions))
    return gradients.result()


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6], output)
    ctx.settings = inputs[6:]


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    hidden, weight, bias, token_ids, mask, excluded_ids, logprobs = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[:3])
    slopes = torch.where(mask, upstream / ctx.settings[0], 0.0)
    gradients = _gradients(hidden, weight, wanted, bias, token_ids, slopes, logprobs, excluded_ids, *ctx.settings)
    dtypes = [leaf.dtype if needed else None for leaf, needed in zip((hidden, weight, bias), wanted, strict=True)]
    # A tracer hands in tensor subclasses, and plans memory by itself.
    finished = finish_gradients(gradients, slopes, None, dtypes, in_place=type(slopes) is Tensor)
    return (*finished, *[None] * 6)


_forward.register_fake(lambda hidden, *_: hidden.new_empty(hidden.shape[:2], dtype=torch.float32))
_forward.register_autograd(_backward, setup_context=_save)
_gradients.register_fake(lambda hidden, weight, wanted, *_: empty_gradients(hidden, weight, wanted))
