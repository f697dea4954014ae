"""The row step on a CPU: the PyTorch twin of `rows_triton`.

`positions` [N] names the tokens to work on, as `b * T + t`. `logits` is either a chunk [N, V] with one row
per position, whose excluded columns may be overwritten, or the whole batch [B, T, V], which is left unchanged.
`gradient` has the shape of `logits` and is contiguous; for a chunk it may be `logits` itself.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from .tokens import GAIN, SERIES_RANGE, RowFactors, Scores, Surrogate, Targets

# Rows are taken a few at a time, so that all sweeps after the first hit the cache.
_BLOCK_ELEMENTS = 1 << 20
# exp() of less is lost in any sum, and would be slow to compute and to multiply.
_LOWEST_EXPONENT = -60.0


def score_rows(logits: Tensor, positions: Tensor, targets: Targets, scores: Tensor, gradient: Tensor | None) -> None:
    """Fills the log-prob and entropy of `scores` [B, T, 6], and `gradient` with GAIN * (one_hot - softmax)."""
    fields = logits.new_empty((len(positions), 2), dtype=torch.float32)
    for block, rows, tokens in _blocks(logits, positions, targets):
        cap_slopes = _cap_slopes(rows, targets)
        rows = _tempered(rows, rows.amax(dim=1, keepdim=True), targets)
        token_logit = rows.gather(1, tokens)
        weights = _exp(rows, targets)
        mass = weights.sum(dim=1, keepdim=True)
        log_mass = mass.log()
        logprob, entropy = token_logit - log_mass, log_mass - rows.mul_(weights).sum(dim=1, keepdim=True) / mass
        torch.cat([logprob, entropy], dim=1, out=fields[block])
        if gradient is not None:
            weights.mul_(-GAIN / mass).scatter_(1, tokens, -GAIN * torch.expm1(logprob))
            _store(gradient, block, positions, weights, cap_slopes)
    scores.view(-1, len(Scores._fields))[positions, :2] = fields


def gradient_rows(logits: Tensor, positions: Tensor, targets: Targets, factors: RowFactors, gradient: Tensor) -> None:
    """Fills `gradient`, for tokens that have been scored already."""
    for block, rows, tokens in _blocks(logits, positions, targets):
        own = positions[block, None]
        logprob, factor = factors.logprob.take(own), factors.logprob_factor.take(own)
        cap_slopes = _cap_slopes(rows, targets)
        log_softmax = _tempered(rows, rows.gather(1, tokens), targets).add_(logprob)
        values, spread = _exp(log_softmax, targets), None
        if factors.entropy is not None and factors.entropy_factor is not None:
            spread = log_softmax.add_(factors.entropy.take(own)).mul_(values).mul_(factors.entropy_factor.take(own))
        values.mul_(-factor).scatter_(1, tokens, -factor * torch.expm1(logprob))
        _store(gradient, block, positions, values if spread is None else values.sub_(spread), cap_slopes)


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


def surrogate_rows(positions: Tensor, scores: Tensor, rollout_log_ratios: Tensor | None, surrogate: Surrogate) -> None:
    """From the log-prob and entropy in `scores`, fills the rest. `rollout_log_ratios` [B] replace the tokens' own."""
    table = scores.view(-1, len(Scores._fields))
    logprobs, entropies = table[positions, :2].unbind(1)
    advantage = surrogate.advantages.take(positions) + _span_bonus(positions, surrogate)
    gap = None
    if surrogate.teacher_logprobs is not None:
        gap = logprobs - surrogate.teacher_logprobs.take(positions)
        advantage = -advantage * gap.clamp(-surrogate.gap_clip, surrogate.gap_clip)
    old, own_log_ratio = logprobs, torch.zeros_like(logprobs)
    if surrogate.old_logprobs is not None:
        old = surrogate.old_logprobs.take(positions)
        own_log_ratio = logprobs - old
    log_ratio = own_log_ratio if rollout_log_ratios is None else rollout_log_ratios[positions // scores.shape[1]]

    limit, clip_weight = surrogate.log_ratio_clip, bool(surrogate.clip_weight)
    ratio = torch.where(advantage == 0, 1.0, log_ratio.clamp(-limit, limit).exp())
    lowest = torch.where((advantage > 0) & (not clip_weight), 0.0, 1 - surrogate.clip_low)
    highest = torch.where((advantage > 0) | clip_weight, 1 + surrogate.clip_high, surrogate.dual_clip)
    clipped = (ratio < lowest) | (ratio > highest) | (log_ratio.abs() > limit)
    loss = -advantage * ratio.clamp(lowest, highest)
    if surrogate.sampler_logprobs is not None:
        sampler = surrogate.sampler_logprobs.take(positions)
        loss = loss * torch.where(sampler.isnan(), 1.0, (old - sampler).exp().clamp_max(surrogate.importance_cap))
    if surrogate.importance_weights is not None:
        loss = loss * surrogate.importance_weights.take(positions)
    loss, slope = (loss * logprobs, loss) if clip_weight else (loss, torch.where(clipped, 0.0, loss))

    k = own_log_ratio if surrogate.kl_to_old else torch.zeros_like(logprobs)
    if surrogate.ref_logprobs is not None:
        k = surrogate.ref_logprobs.take(positions) - logprobs
    growth = torch.expm1(k)
    kl, kl_slope = growth - k, growth if surrogate.kl_to_old else -growth
    if surrogate.kl_times_ratio:
        kl, kl_slope = kl * own_log_ratio.exp(), (kl + kl_slope) * own_log_ratio.exp()
    if surrogate.kl_coef != 0:
        loss, slope = loss + surrogate.kl_coef * kl, slope + surrogate.kl_coef * kl_slope
    loss = loss - surrogate.entropy_coef * entropies
    table[positions, 2:] = torch.stack([loss, slope, kl if gap is None else gap, clipped.float()], dim=1)


def column_masses(gradient: Tensor, slopes: Tensor) -> Tensor:
    """fp32 [V]: each column's sum of `|slopes * gradient|`, for `gradient` [N, V] and `slopes` [N]."""
    masses, size = slopes.new_zeros(gradient.shape[1]), _block_rows(gradient)
    for rows, weights in zip(gradient.split(size), slopes.abs().split(size), strict=True):
        torch.addmv(masses, rows.abs().T, weights, out=masses)
    return masses


def gather_columns(gradient: Tensor, columns: Tensor) -> Tensor:
    """[N, V] -> [N, k]."""
    return gradient.index_select(1, columns)


def scale_rows(gradient: Tensor, factors: Tensor, out: Tensor) -> None:
    """`out = gradient * factors`, rounded once. `factors` is a scalar or [..., 1]; `out` may be `gradient`."""
    if factors.dim() == 0 and factors == 1:
        out.copy_(gradient)
        return
    # A CPU converts whole operands before it multiplies, so it takes a few rows at a time.
    count = gradient.shape[:-1].numel()
    matrices = (tensor.reshape(count, gradient.shape[-1]) for tensor in (gradient, out))
    scales = factors.expand(*gradient.shape[:-1], 1).reshape(count, 1)
    for rows, into, scale in zip(*(matrix.split(1024) for matrix in (*matrices, scales)), strict=True):
        torch.mul(rows, scale, out=into)


def _block_rows(matrix: Tensor) -> int:
    return max(2, _BLOCK_ELEMENTS // matrix.shape[-1])


def _blocks(logits: Tensor, positions: Tensor, targets: Targets) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields a slice of the positions, fp32 logits [n, V], and token ids [n, 1]."""
    size = _block_rows(logits)
    for start in range(0, len(positions), size):
        block = slice(start, start + size)
        own = positions[block]
        rows = logits[block] if logits.dim() == 2 else logits[own // logits.shape[1], own % logits.shape[1]]
        rows = rows.float()
        if targets.softcap is not None:
            rows = (rows / targets.softcap).tanh_().mul_(targets.softcap)
        if targets.excluded_ids is not None:
            rows.index_fill_(1, targets.excluded_ids, -torch.inf)
        yield block, rows, targets.token_ids.take(own[:, None])


def _tempered(rows: Tensor, origin: Tensor, targets: Targets) -> Tensor:
    rows = rows - origin
    return rows if targets.temperature == 1 else rows.div_(targets.temperature)


def _exp(exponents: Tensor, targets: Targets) -> Tensor:
    # On some CPUs, exp takes three times as long as exp2.
    return _without_excluded(exponents.clamp_min_(_LOWEST_EXPONENT).mul(math.log2(math.e)).exp2_(), targets)


def _without_excluded(values: Tensor, targets: Targets) -> Tensor:
    return values if targets.excluded_ids is None else values.index_fill_(1, targets.excluded_ids, 0.0)


def _cap_slopes(capped: Tensor, targets: Targets) -> Tensor | None:
    """d capped logit / d logit."""
    return None if targets.softcap is None else (1 - (capped / targets.softcap).square_()).clamp_min_(0)


def _store(gradient: Tensor, block: slice, positions: Tensor, rows: Tensor, cap_slopes: Tensor | None) -> None:
    if cap_slopes is not None:
        rows.mul_(cap_slopes)
    if gradient.dim() == 2:
        gradient[block] = rows
    else:
        gradient.flatten(0, 1).index_copy_(0, positions[block], rows.to(gradient.dtype))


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
