"""The row step on a CPU: the PyTorch twin of `rows_triton`.

`positions` [N] names the tokens to work on, as `b * T + t`. `logits` is either a chunk [N, V] with one row
per position, or the whole batch [B, T, V], which is left unchanged. `gradient` has the shape of `logits`
and is contiguous; for a chunk it may be `logits` itself.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from .tokens import GAIN, SERIES_RANGE, Scores, Surrogate, Targets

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


def divergence_rows(
    logits: Tensor,
    teacher_logits: Tensor,
    positions: Tensor,
    targets: Targets,
    gates: Tensor,
    scores: Tensor,
    gradient: Tensor | None,
) -> None:
    """Scores `gate * KL(student || teacher)` on a chunk, and fills `gradient` with GAIN * d KL / d logit.

    With `v` the gap between the two models' logits, less its mean under the student's `p`, the gradient is
    `p * v` and the KL is `log(1 + sum p * (exp(-v) - 1 + v))`. No term of that sum is negative, so nothing
    cancels when the models nearly agree. Columns that the teacher lacks are among the excluded ids.
    """
    fields = logits.new_empty((3, len(positions)))
    for block, rows, tokens in _blocks(logits, positions, targets):
        teacher = pad(teacher_logits[block], (0, rows.shape[1] - teacher_logits.shape[1]))
        if targets.excluded_ids is not None:
            teacher.index_fill_(1, targets.excluded_ids, -torch.inf)
        # Measured from the sampled token, so that an offset between the models costs no digits.
        student = _tempered(rows, rows.gather(1, tokens), targets)
        teacher.sub_(teacher.gather(1, tokens))
        gaps = _without_excluded(student - teacher, targets)
        normalizer, teacher_normalizer = (x.logsumexp(dim=1, keepdim=True) for x in (student, teacher))
        log_p = student.sub_(normalizer)
        p = _exp(log_p, targets)
        mean_gap = (p * gaps).sum(dim=1, keepdim=True)
        v = gaps.sub_(mean_gap)
        series = v * v * (1 / 2 - v * (1 / 6 - v * (1 / 24 - v * (1 / 120 - v * (1 / 720 - v / 5040)))))
        tilted = teacher.add_(mean_gap - normalizer).exp_()  # p * exp(-v), also where p is too small to hold
        excess = torch.where(v.abs() < SERIES_RANGE, p * series, tilted + p * (v - 1)).sum(dim=1, keepdim=True)
        direct = mean_gap - normalizer + teacher_normalizer
        entropy = -(p * log_p).sum(dim=1, keepdim=True)
        fields[:, block] = torch.cat([-normalizer, entropy, torch.where(direct > 1, direct, excess.log1p())], dim=1).T
        if gradient is not None:
            gradient[block] = v.mul_(p).mul_(GAIN)
    logprob, entropy, kl = fields
    gate = gates.take(positions)
    scores.view(-1, len(Scores._fields))[positions, :5] = torch.stack([logprob, entropy, gate * kl, gate, kl], dim=1)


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
    return _without_excluded(exponents.clamp_min_(_LOWEST_EXPONENT).exp(), targets)


def _without_excluded(values: Tensor, targets: Targets) -> Tensor:
    return values if targets.excluded_ids is None else values.index_fill_(1, targets.excluded_ids, 0.0)


def _store(gradient: Tensor, block: slice, positions: Tensor, rows: Tensor) -> None:
    if gradient.dim() == 2:
        gradient[block] = rows
    else:
        gradient.flatten(0, 1).index_copy_(0, positions[block], rows.to(gradient.dtype))


def _surrogate(logprobs: Tensor, positions: Tensor, surrogate: Surrogate) -> list[Tensor]:
    """The loss, its slope, the KL estimate and whether the ratio was clipped, each [N]."""
    advantage = surrogate.advantages.take(positions) + _span_bonus(positions, surrogate)
    gap = None
    if surrogate.teacher_logprobs is not None:
        gap = logprobs - surrogate.teacher_logprobs.take(positions)
        advantage = -advantage * gap.clamp(-surrogate.gap_clip, surrogate.gap_clip)
    log_ratio = torch.zeros_like(logprobs)
    if surrogate.old_logprobs is not None:
        log_ratio = logprobs - surrogate.old_logprobs.take(positions)
    limit = surrogate.log_ratio_clip
    ratio = torch.where(advantage == 0, 1.0, log_ratio.clamp(-limit, limit).exp())
    lowest = torch.where(advantage > 0, 0.0, 1 - surrogate.clip_low)
    highest = torch.where(advantage > 0, 1 + surrogate.clip_high, surrogate.dual_clip)
    clipped = (ratio < lowest) | (ratio > highest) | (log_ratio.abs() > limit)
    loss = -advantage * ratio.clamp(lowest, highest)
    if surrogate.sampler_logprobs is not None:
        old = logprobs if surrogate.old_logprobs is None else surrogate.old_logprobs.take(positions)
        sampler = surrogate.sampler_logprobs.take(positions)
        loss = loss * torch.where(sampler.isnan(), 1.0, (old - sampler).exp().clamp_max(surrogate.importance_cap))
    if surrogate.importance_weights is not None:
        loss = loss * surrogate.importance_weights.take(positions)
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
    return [loss, slope, growth - k if gap is None else gap, clipped.float()]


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
