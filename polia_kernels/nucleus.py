"""Log-probs and the policy loss under top-p sampling: the distribution is the nucleus, renormalised."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .checks import refuse_second_order
from .fused import LossOutput
from .head import Head, check_lm_head, gemm, operand, states_at
from .policy import policy_loss
from .sharding import unsharded
from .tokens import ExcludedIds, Targets, check_ids, flat_positions, make_targets

_USUAL_SIZE = 512  # most nuclei are smaller, and need no sort of the whole vocabulary
_BYTES_PER_LOGIT = 40  # with a sort's values, indices and sums


def nucleus_floor(probabilities: Tensor, top_p: float) -> Tensor:
    """[N, V] -> [N, 1]: the least probability among the fewest tokens that hold `top_p` together."""
    top = probabilities.topk(min(_USUAL_SIZE, probabilities.shape[1]), dim=1).values
    if (top.sum(dim=1) < top_p).any():
        top = probabilities.sort(dim=1, descending=True).values
    return top.gather(1, (top.cumsum(dim=1) < top_p).sum(dim=1, keepdim=True).clamp_max(top.shape[1] - 1))


def _chunks(
    lm_head: Head, hidden: Tensor, targets: Targets, top_p: float, workspace_bytes: int | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Positions [n], their tokens [n, 1], and log-probs [n, V] that are -inf outside the nucleus."""
    tokens = targets.token_ids.flatten()
    for positions in lm_head.split(
        flat_positions(targets.mask), _BYTES_PER_LOGIT * len(lm_head.weight), workspace_bytes
    ):
        logits, own = lm_head.logits(states_at(hidden, positions)).div_(targets.temperature), tokens[positions, None]
        if targets.excluded_ids is not None:
            logits.index_fill_(1, targets.excluded_ids, -torch.inf)
        probabilities = logits.softmax(dim=1)
        # Other weights, or other rounding, may have sampled a token that lies just outside.
        outside = (probabilities < nucleus_floor(probabilities, top_p)).scatter_(1, own, False)
        yield positions, own, logits.masked_fill_(outside, -torch.inf).log_softmax(dim=1)


class _NucleusLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(hidden, weight, bias)
        dtype, *ctx.settings = settings
        ctx.dtype, (logprobs, entropies) = dtype, hidden.new_zeros((2, *hidden.shape[:2]), dtype=torch.float32)
        for positions, own, nucleus in _chunks(Head(weight, bias, dtype), hidden, *ctx.settings):
            logprobs.view(-1)[positions] = nucleus.gather(1, own)[:, 0]
            entropies.view(-1)[positions] = torch.special.entr(nucleus.exp_()).sum(dim=1)
        logprobs, entropies = logprobs.clone(), entropies.clone()
        ctx.mark_non_differentiable(entropies)
        return logprobs, entropies

    @staticmethod
    def backward(ctx: Any, grad_logprobs: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        hidden, weight, bias = leaves = ctx.saved_tensors
        lm_head, scales = Head(weight, bias, ctx.dtype), grad_logprobs.flatten() / ctx.settings[0].temperature
        needed = zip(leaves, ctx.needs_input_grad, strict=False)
        sums = [leaf.new_zeros(leaf.shape, dtype=torch.float32) if need else None for leaf, need in needed]
        for positions, own, nucleus in _chunks(lm_head, hidden, *ctx.settings):
            gradient = nucleus.exp_().neg_().scatter_add_(1, own, torch.ones_like(own, dtype=torch.float32))
            # The scales stay out of the half-precision operand, where they would underflow.
            rounded, scale = operand(gradient, ctx.dtype), scales[positions, None]
            states = states_at(hidden, positions).float()
            if sums[0] is not None:
                sums[0].flatten(0, 1)[positions] = gemm(rounded, lm_head.weight, torch.empty_like(states)) * scale
            if sums[1] is not None:
                gemm(rounded.T, operand(states * scale, ctx.dtype), sums[1], accumulate=True)
            if sums[2] is not None:
                sums[2] += (gradient * scale).sum(dim=0)
        return (*(x if x is None else x.to(leaf.dtype) for x, leaf in zip(sums, leaves, strict=True)), *[None] * 4)


def nucleus_logprobs(
    hidden: Tensor,
    weight: Tensor,
    token_ids: Tensor,
    mask: Tensor,
    *,
    top_p: float,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    excluded_ids: ExcludedIds = None,
    workspace_bytes: int | None = None,
) -> tuple[Tensor, Tensor]:
    """As `linear_logprobs` with its entropy, which here has no gradient. It takes 4 GEMMs and a top-k."""
    weight, bias = unsharded(weight), unsharded(bias)
    dtype = check_lm_head(hidden, weight, bias, workspace_bytes)
    targets = make_targets(hidden, token_ids, mask, excluded_ids, temperature)
    check_ids(targets, len(weight))
    return _NucleusLogprobs.apply(hidden, weight, bias, dtype, targets, top_p, workspace_bytes)


def nucleus_policy_loss(hidden: Tensor, weight: Tensor, token_ids: Tensor, mask: Tensor, **options: Any) -> LossOutput:
    """As `linear_policy_loss`, with `top_p` and without an entropy bonus."""
    head = {
        x: options.pop(x) for x in ("top_p", "bias", "temperature", "excluded_ids", "workspace_bytes") if x in options
    }
    logprobs, entropies = nucleus_logprobs(hidden, weight, token_ids, mask, **head)
    # A vocabulary of two, the token and all others, has the same log-prob, so the surrogate's kernel serves.
    others = logprobs.expm1().neg().clamp_min(1e-30).log()
    logits = torch.stack([logprobs, others], dim=2)
    output = policy_loss(logits, torch.zeros_like(token_ids), mask, **options)
    output.metrics["entropy"] = entropies.sum() / mask.sum().clamp_min(1)
    return output
