"""The row step on a CPU: the PyTorch twin of `rows_triton`.

`positions` [N] names the tokens to work on, as `b * T + t`. `logits` is either a chunk [N, V] with one row
per position, or the whole batch [B, T, V], which is left unchanged. `gradient` has the shape of `logits`
and is contiguous; for a chunk it may be `logits` itself.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .tokens import GAIN, Scores, Surrogate, Targets

# Rows are taken a few at a time, so that all sweeps after the first hit the cache.
_BLOCK_ELEMENTS = 1 << 19
# exp() of less is lost in any sum, and would be slow to compute and to multiply.
_LOWEST_EXPONENT = -60.0


def score_rows(
    logits: Tensor,
    positions: Tensor,
    targets: Targets,
    surrogate: Surrogate | None,
    scores: Tensor,
    gradient: Tensor | None,
) -> None:
    """Fills `scores` [B, T, 6] at the positions, and `gradient` with GAIN * (one_hot - softmax)."""
    logprobs, entropies = logits.new_empty((2, len(positions)), dtype=torch.float32)
    for block, rows, tokens in _blocks(logits, positions, targets):
        rows = _tempered(rows, rows.amax(dim=1, keepdim=True), targets)
        token_logit = rows.gather(1, tokens)
        weights = _exp(rows, targets)
        mass = weights.sum(dim=1, keepdim=True)
        log_mass = mass.log()
        logprobs[block] = (token_logit - log_mass).squeeze(1)
        entropies[block] = (log_mass - rows.mul_(weights).sum(dim=1, keepdim=True) / mass).squeeze(1)
        if gradient is not None:
            weights.mul_(-GAIN / mass).scatter_(1, tokens, -GAIN * torch.expm1(token_logit - log_mass))
            _store(gradient, block, positions, weights)

    fields = [logprobs, entropies]
    if surrogate is not None:
        fields += _surrogate(logprobs, positions, surrogate)
    scores.view(-1, len(Scores._fields))[positions, : len(fields)] = torch.stack(fields, dim=1)


def gradient_rows(
    logits: Tensor, positions: Tensor, targets: Targets, logprobs: Tensor, factors: Tensor, gradient: Tensor
) -> None:
    """Fills `gradient` with factor * (one_hot - softmax), given known `logprobs` and `factors` [B, T]."""
    for block, rows, tokens in _blocks(logits, positions, targets):
        logprob, factor = (values.take(positions[block, None]) for values in (logprobs, factors))
        softmax = _exp(_tempered(rows, rows.gather(1, tokens), targets).add_(logprob), targets)
        softmax.mul_(-factor).scatter_(1, tokens, -factor * torch.expm1(logprob))
        _store(gradient, block, positions, softmax)


def _blocks(logits: Tensor, positions: Tensor, targets: Targets) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields a slice of the positions, fp32 logits [n, V] that may be overwritten, and token ids [n, 1]."""
    size = max(2, _BLOCK_ELEMENTS // logits.shape[-1])
    for start in range(0, len(positions), size):
        block = slice(start, start + size)
        own = positions[block]
        rows = logits[block] if logits.dim() == 2 else logits[own // logits.shape[1], own % logits.shape[1]]
        rows = rows.float()
        if targets.excluded_ids is not None:
            rows.index_fill_(1, targets.excluded_ids, -torch.inf)
        yield block, rows, targets.token_ids.take(own[:, None])


def _tempered(rows: Tensor, origin: Tensor, targets: Targets) -> Tensor:
    rows.sub_(origin)
    return rows if targets.temperature == 1 else rows.div_(targets.temperature)


def _exp(exponents: Tensor, targets: Targets) -> Tensor:
    values = exponents.clamp_min_(_LOWEST_EXPONENT).exp()
    return values if targets.excluded_ids is None else values.index_fill_(1, targets.excluded_ids, 0.0)


def _store(gradient: Tensor, block: slice, positions: Tensor, rows: Tensor) -> None:
    if gradient.dim() == 2:
        gradient[block] = rows
    else:
        gradient.flatten(0, 1).index_copy_(0, positions[block], rows.to(gradient.dtype))


def _surrogate(logprobs: Tensor, positions: Tensor, surrogate: Surrogate) -> list[Tensor]:
    """The loss, its slope, the KL estimate and whether the ratio was clipped, each [N]."""
    advantage = surrogate.advantages.take(positions) + _span_bonus(positions, surrogate)
    log_ratio = torch.zeros_like(logprobs)
    if surrogate.old_logprobs is not None:
        log_ratio = logprobs - surrogate.old_logprobs.take(positions)
    ratio = torch.where(advantage == 0, 1.0, log_ratio.exp())
    bound = torch.where(advantage > 0, 1 + surrogate.clip_high, 1 - surrogate.clip_low)
    clipped = torch.where(advantage > 0, ratio > bound, ratio < bound)
    loss = -advantage * torch.where(clipped, bound, ratio)
    slope = torch.where(clipped, 0.0, loss)

    k = torch.zeros_like(logprobs)
    if surrogate.kl_to_old:
        k = log_ratio
    elif surrogate.ref_logprobs is not None:
        k = surrogate.ref_logprobs.take(positions) - logprobs
    growth = torch.expm1(k)
    if surrogate.kl_coef != 0:
        loss = loss + surrogate.kl_coef * (growth - k)
        slope = slope + surrogate.kl_coef * (growth if surrogate.kl_to_old else -growth)
    return [loss, slope, growth - k, clipped.float()]


def _span_bonus(positions: Tensor, surrogate: Surrogate) -> Tensor:
    """[N]: for each token, the sum of the spans of its rollout that cover it."""
    bonus = positions.new_zeros(len(positions), dtype=torch.float32)
    offsets, bounds, values = surrogate.span_offsets, surrogate.span_bounds, surrogate.span_values
    if offsets is None or bounds is None or values is None:
        return bonus
    length = surrogate.advantages.shape[1]
    rollouts = positions // length
    counts = offsets[rollouts + 1] - offsets[rollouts]
    # One pair for each token and each span of its rollout.
    token = torch.repeat_interleave(counts)
    span = torch.arange(len(token), device=token.device) + (offsets[rollouts + 1] - counts.cumsum(0))[token]
    step = (positions % length)[token]
    covers = (bounds[span, 0] <= step) & (step < bounds[span, 1])
    return bonus.index_add_(0, token, torch.where(covers, values[span], 0.0))
