"""The per-token kernels on a CPU: the PyTorch equivalent of `rows_triton`.

`positions` [N] names the tokens to work on, as `b * T + t`. `logits` is either a chunk [N, V] of just those
tokens, whose excluded columns may be overwritten, or the whole batch [B, T, V], which is left unchanged.
`gradient` has the shape of `logits` and is contiguous; for a chunk it may be `logits` itself.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from .tokens import GRAD_SCALE, SERIES_RANGE, Scores, Surrogate, Targets, TokenFactors

# Tokens are taken a few at a time, so that all passes after the first hit the cache.
_BLOCK_ELEMENTS = 1 << 20
# exp() of less is lost in any sum, and would be slow to compute and to multiply.
_LOWEST_EXPONENT = -60.0


def score_tokens(logits: Tensor, positions: Tensor, targets: Targets, scores: Tensor, gradient: Tensor | None) -> None:
    """Fills the log-prob and entropy of `scores` [B, T, 6], and `gradient` with GRAD_SCALE * (one_hot - softmax)."""
    fields = logits.new_empty((len(positions), 2), dtype=torch.float32)
    for block, block_logits, target_ids in _blocks(logits, positions, targets):
        softcap_grad = _softcap_derivative(block_logits, targets)
        block_logits = _shift_and_scale(block_logits, block_logits.amax(dim=1, keepdim=True), targets)
        target_logit = block_logits.gather(1, target_ids)
        weights = _exp(block_logits, targets)
        sum_exp = weights.sum(dim=1, keepdim=True)
        log_sum_exp = sum_exp.log()
        logprob = target_logit - log_sum_exp
        entropy = log_sum_exp - block_logits.mul_(weights).sum(dim=1, keepdim=True) / sum_exp
        torch.cat([logprob, entropy], dim=1, out=fields[block])
        if gradient is not None:
            weights.mul_(-GRAD_SCALE / sum_exp).scatter_(1, target_ids, -GRAD_SCALE * torch.expm1(logprob))
            _store(gradient, block, positions, weights, softcap_grad)
    scores.view(-1, len(Scores._fields))[positions, :2] = fields


def write_logit_gradient(
    logits: Tensor, positions: Tensor, targets: Targets, factors: TokenFactors, gradient: Tensor
) -> None:
    """Fills `gradient`, for tokens that have been scored already."""
    for block, block_logits, target_ids in _blocks(logits, positions, targets):
        block_positions = positions[block, None]
        logprob, factor = factors.logprob.take(block_positions), factors.logprob_factor.take(block_positions)
        softcap_grad = _softcap_derivative(block_logits, targets)
        log_softmax = _shift_and_scale(block_logits, block_logits.gather(1, target_ids), targets).add_(logprob)
        values, entropy_term = _exp(log_softmax, targets), None
        if factors.entropy is not None and factors.entropy_factor is not None:
            entropy_term = log_softmax.add_(factors.entropy.take(block_positions)).mul_(values)
            entropy_term.mul_(factors.entropy_factor.take(block_positions))
        values.mul_(-factor).scatter_(1, target_ids, -factor * torch.expm1(logprob))
        _store(gradient, block, positions, values if entropy_term is None else values.sub_(entropy_term), softcap_grad)


def score_divergence(
    logits: Tensor,
    teacher_logits: Tensor,
    positions: Tensor,
    targets: Targets,
    gates: Tensor,
    scores: Tensor,
    gradient: Tensor | None,
) -> None:
    """Scores `gate * KL(student || teacher)` on a chunk, and fills `gradient` with GRAD_SCALE * d KL / d logit.

    With `v` the gap between the two models' logits, less its mean under the student's `p`, the gradient is
    `p * v` and the KL is `log(1 + sum p * (exp(-v) - 1 + v))`. No term of that sum is negative, so nothing
    cancels when the models nearly agree. Columns that the teacher lacks are among the excluded ids.
    """
    fields = logits.new_empty((3, len(positions)))
    for block, block_logits, target_ids in _blocks(logits, positions, targets):
        teacher = pad(teacher_logits[block], (0, block_logits.shape[1] - teacher_logits.shape[1]))
        if targets.excluded_ids is not None:
            teacher.index_fill_(1, targets.excluded_ids, -torch.inf)
        # Measured from the sampled token, so that an offset between the models costs no digits.
        student = _shift_and_scale(block_logits, block_logits.gather(1, target_ids), targets)
        teacher.sub_(teacher.gather(1, target_ids))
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
            gradient[block] = v.mul_(p).mul_(GRAD_SCALE)
    logprob, entropy, kl = fields
    gate = gates.take(positions)
    scores.view(-1, len(Scores._fields))[positions, :5] = torch.stack([logprob, entropy, gate * kl, gate, kl], dim=1)


def score_surrogate(positions: Tensor, scores: Tensor, rollout_log_ratios: Tensor | None, surrogate: Surrogate) -> None:
    """From the log-prob and entropy in `scores`, fills the rest. `rollout_log_ratios` [B] replace the tokens' own."""
    table = scores.view(-1, len(Scores._fields))
    logprobs, entropies = table[positions, :2].unbind(1)
    advantage = surrogate.advantages.take(positions) + _span_bonus(positions, surrogate)
    gap = None
    if surrogate.teacher_logprobs is not None:
        gap = logprobs - surrogate.teacher_logprobs.take(positions)
        advantage = -advantage * gap.clamp(-surrogate.gap_clip, surrogate.gap_clip)
    old, token_log_ratio = logprobs, torch.zeros_like(logprobs)
    if surrogate.old_logprobs is not None:
        old = surrogate.old_logprobs.take(positions)
        token_log_ratio = logprobs - old
    log_ratio = token_log_ratio if rollout_log_ratios is None else rollout_log_ratios[positions // scores.shape[1]]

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
    loss, grad_logprob = (loss * logprobs, loss) if clip_weight else (loss, torch.where(clipped, 0.0, loss))

    k = token_log_ratio if surrogate.kl_to_old else torch.zeros_like(logprobs)
    if surrogate.ref_logprobs is not None:
        k = surrogate.ref_logprobs.take(positions) - logprobs
    expm1_k = torch.expm1(k)
    kl, kl_grad = expm1_k - k, expm1_k if surrogate.kl_to_old else -expm1_k
    if surrogate.kl_times_ratio:
        kl, kl_grad = kl * token_log_ratio.exp(), (kl + kl_grad) * token_log_ratio.exp()
    if surrogate.kl_coef != 0:
        loss, grad_logprob = loss + surrogate.kl_coef * kl, grad_logprob + surrogate.kl_coef * kl_grad
    loss = loss - surrogate.entropy_coef * entropies
    table[positions, 2:] = torch.stack([loss, grad_logprob, kl if gap is None else gap, clipped.float()], dim=1)


def column_abs_sums(gradient: Tensor, grad_logprobs: Tensor) -> Tensor:
    """fp32 [V]: each column's sum of `|grad_logprobs * gradient|`, for `grad_logprobs` [N] and `gradient` [N, V]."""
    abs_sums, size = grad_logprobs.new_zeros(gradient.shape[1]), _tokens_per_block(gradient)
    for block, weights in zip(gradient.split(size), grad_logprobs.abs().split(size), strict=True):
        torch.addmv(abs_sums, block.abs().T, weights, out=abs_sums)
    return abs_sums


def gather_columns(gradient: Tensor, columns: Tensor) -> Tensor:
    """[N, V] -> [N, k]."""
    return gradient.index_select(1, columns)


def scale_gradient(gradient: Tensor, factors: Tensor, out: Tensor) -> None:
    """`out = gradient * factors`, rounded once. `factors` is a scalar or [..., 1]; `out` may be `gradient`."""
    if factors.dim() == 0 and factors == 1:
        out.copy_(gradient)
        return
    # A CPU converts whole operands before it multiplies, so it takes a block at a time.
    count = gradient.shape[:-1].numel()
    matrices = (tensor.reshape(count, gradient.shape[-1]) for tensor in (gradient, out))
    scales = factors.expand(*gradient.shape[:-1], 1).reshape(count, 1)
    for block, into, scale in zip(*(matrix.split(1024) for matrix in (*matrices, scales)), strict=True):
        torch.mul(block, scale, out=into)


def _tokens_per_block(matrix: Tensor) -> int:
    return max(2, _BLOCK_ELEMENTS // matrix.shape[-1])


def _blocks(logits: Tensor, positions: Tensor, targets: Targets) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Yields a slice of the positions, fp32 logits [n, V], and token ids [n, 1]."""
    size = _tokens_per_block(logits)
    for start in range(0, len(positions), size):
        block = slice(start, start + size)
        block_positions = positions[block]
        block_logits = (
            logits[block]
            if logits.dim() == 2
            else logits[block_positions // logits.shape[1], block_positions % logits.shape[1]]
        )
        block_logits = block_logits.float()
        if targets.softcap is not None:
            block_logits = (block_logits / targets.softcap).tanh_().mul_(targets.softcap)
        if targets.excluded_ids is not None:
            block_logits.index_fill_(1, targets.excluded_ids, -torch.inf)
        yield block, block_logits, targets.token_ids.take(block_positions[:, None])


def _shift_and_scale(logits: Tensor, origin: Tensor, targets: Targets) -> Tensor:
    logits = logits - origin
    return logits if targets.temperature == 1 else logits.div_(targets.temperature)


def _exp(exponents: Tensor, targets: Targets) -> Tensor:
    # On some CPUs, exp takes three times as long as exp2.
    return _without_excluded(exponents.clamp_min_(_LOWEST_EXPONENT).mul(math.log2(math.e)).exp2_(), targets)


def _without_excluded(values: Tensor, targets: Targets) -> Tensor:
    return values if targets.excluded_ids is None else values.index_fill_(1, targets.excluded_ids, 0.0)


def _softcap_derivative(capped: Tensor, targets: Targets) -> Tensor | None:
    """d capped logit / d logit."""
    return None if targets.softcap is None else (1 - (capped / targets.softcap).square_()).clamp_min_(0)


def _store(gradient: Tensor, block: slice, positions: Tensor, values: Tensor, softcap_grad: Tensor | None) -> None:
    if softcap_grad is not None:
        values.mul_(softcap_grad)
    if gradient.dim() == 2:
        gradient[block] = values
    else:
        gradient.flatten(0, 1).index_copy_(0, positions[block], values.to(gradient.dtype))


def _span_bonus(positions: Tensor, surrogate: Surrogate) -> Tensor:
    """[N]: for each token, the sum of the spans of its rollout that cover it."""
    offsets, bounds, values = surrogate.span_offsets, surrogate.span_bounds, surrogate.span_values
    if offsets is None or bounds is None or values is None:
        return positions.new_zeros(len(positions), dtype=torch.float32)
    stops = torch.repeat_interleave(offsets.diff()) * surrogate.advantages.shape[1] + bounds[:, 1]
    # One pair for each span and each token in it, so that many spans in a long rollout cost no more than they cover.
    sizes = bounds[:, 1] - bounds[:, 0]
    span = torch.repeat_interleave(sizes)
    token = torch.arange(len(span), device=span.device) + (stops - sizes.cumsum(0))[span]
    bonus = positions.new_zeros(surrogate.advantages.numel(), dtype=torch.float32)
    return bonus.index_add_(0, token, values[span])[positions]
