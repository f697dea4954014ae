"""The Triton kernel from a token's log-prob to its loss and `grad_logprob`. `rows_torch` has it in PyTorch."""

import triton
import triton.language as tl

from .tokens import Scores

_SPAN_BLOCK = tl.constexpr(32)
_SCORE_FIELDS = tl.constexpr(len(Scores._fields))


@triton.jit
def _clamp(value: tl.tensor, lowest: tl.tensor, highest: tl.tensor) -> tl.tensor:
    """Unlike minimum and maximum, this lets NaN through."""
    return tl.where(value < lowest, lowest, tl.where(value > highest, highest, value))


@triton.jit
def _span_bonus(
    offsets: tl.tensor, bounds: tl.tensor, values: tl.tensor, rollout: tl.tensor, step: tl.tensor
) -> tl.tensor:
    """The sum of the spans of this rollout that cover this step."""
    bonus = tl.zeros([_SPAN_BLOCK], tl.float32)
    start = tl.load(offsets + rollout)
    end = tl.load(offsets + rollout + 1)
    while start < end:
        spans = start + tl.arange(0, _SPAN_BLOCK)
        first = tl.load(bounds + 2 * spans, mask=spans < end, other=0)
        stop = tl.load(bounds + 2 * spans + 1, mask=spans < end, other=0)
        bonus += tl.load(values + spans, mask=(first <= step) & (step < stop), other=0.0)
        start += _SPAN_BLOCK
    return tl.sum(bonus, 0)


@triton.jit(do_not_specialize=["length"], do_not_specialize_on_alignment=["positions"])
def surrogate_kernel(
    positions: tl.tensor,
    length: tl.tensor,
    scores: tl.tensor,
    rollout_log_ratios: tl.tensor,
    advantages: tl.tensor,
    old_logprobs: tl.tensor,
    ref_logprobs: tl.tensor,
    teacher_logprobs: tl.tensor,
    sampler_logprobs: tl.tensor,
    importance_weights: tl.tensor,
    span_offsets: tl.tensor,
    span_bounds: tl.tensor,
    span_values: tl.tensor,
    clip_low: tl.tensor,
    clip_high: tl.tensor,
    dual_clip: tl.tensor,
    log_ratio_clip: tl.tensor,
    gap_clip: tl.tensor,
    importance_cap: tl.tensor,
    kl_coef: tl.tensor,
    entropy_coef: tl.tensor,
    kl_to_old: tl.tensor,
    kl_times_ratio: tl.tensor,
    clip_weight: tl.tensor,
    sequence_ratio: tl.tensor,
) -> None:
    position = tl.load(positions + tl.program_id(0))
    out = scores + position * _SCORE_FIELDS
    logprob = tl.load(out)
    advantage = tl.load(advantages + position)
    if span_offsets is not None:
        advantage += _span_bonus(span_offsets, span_bounds, span_values, position // length, position % length)
    if teacher_logprobs is not None:
        gap = logprob - tl.load(teacher_logprobs + position)
        advantage = -advantage * _clamp(gap, -gap_clip, gap_clip)
    old, token_log_ratio = logprob, tl.zeros_like(logprob)
    if old_logprobs is not None:
        old = tl.load(old_logprobs + position)
        token_log_ratio = logprob - old
    log_ratio = token_log_ratio
    if rollout_log_ratios is not None:
        log_ratio = tl.load(rollout_log_ratios + position // length)

    ratio = tl.where(advantage == 0, 1.0, tl.exp(_clamp(log_ratio, -log_ratio_clip, log_ratio_clip)))
    lowest = tl.where((advantage > 0) & (clip_weight == 0), 0.0, 1 - clip_low)
    highest = tl.where((advantage > 0) | (clip_weight != 0), 1 + clip_high, dual_clip)
    clipped = (ratio < lowest) | (ratio > highest) | (tl.abs(log_ratio) > log_ratio_clip)
    loss = -advantage * _clamp(ratio, lowest, highest)
    if sampler_logprobs is not None:
        sampler = tl.load(sampler_logprobs + position)
        loss *= tl.where(sampler != sampler, 1.0, _clamp(tl.exp(old - sampler), 0.0, importance_cap))
    if importance_weights is not None:
        loss *= tl.load(importance_weights + position)
    grad_logprob = tl.where(clipped & (clip_weight == 0), 0.0, loss)
    loss = tl.where(clip_weight != 0, loss * logprob, loss)

    k = tl.where(kl_to_old != 0, token_log_ratio, 0.0)
    if ref_logprobs is not None:
        k = tl.load(ref_logprobs + position) - logprob
    # In fp32, the rounding of exp(k) is as large as the KL of a policy that has barely moved.
    expm1_k = (tl.exp(k.to(tl.float64)) - 1).to(tl.float32)
    kl, kl_grad = expm1_k - k, tl.where(kl_to_old != 0, expm1_k, -expm1_k)
    if kl_times_ratio != 0:
        kl, kl_grad = kl * tl.exp(token_log_ratio), (kl + kl_grad) * tl.exp(token_log_ratio)
    if kl_coef != 0:
        loss += kl_coef * kl
        grad_logprob += kl_coef * kl_grad
    tl.store(out + 2, loss - entropy_coef * tl.load(out + 1))
    tl.store(out + 3, grad_logprob)
    tl.store(out + 4, kl if teacher_logprobs is None else gap)
    tl.store(out + 5, clipped.to(tl.float32))
