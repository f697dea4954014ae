"""The row step on a GPU: one Triton program per token. `rows_torch` is its twin and states the contract."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tokens import GAIN, Scores, Surrogate, Targets, excluded_columns

_BLOCK = 4096
_WARPS = 16
_SPAN_BLOCK = tl.constexpr(32)
_GAIN = tl.constexpr(GAIN)
_SCORE_FIELDS = tl.constexpr(len(Scores._fields))
# Stands in for -inf, which would turn differences and products into NaN.
_FLOOR = tl.constexpr(-1e30)


@triton.jit
def _load_logits(row: tl.tensor, columns: tl.tensor, excluded: tl.tensor, vocab: tl.constexpr) -> tl.tensor:
    inside = columns < vocab
    logits = tl.load(row + columns, mask=inside, other=float("-inf")).to(tl.float32)
    if excluded is not None:
        logits = tl.where(tl.load(excluded + columns, mask=inside, other=0) != 0, _FLOOR, logits)
    return tl.where(logits < _FLOOR, _FLOOR, logits)


@triton.jit
def _softmax_statistics(
    row: tl.tensor, excluded: tl.tensor, vocab: tl.constexpr, coldness: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One sweep. Returns the top logit, log sum exp(z) and the entropy, for z = (logit - top) * coldness."""
    # Each lane keeps its own running statistics, so the loop needs no reduction across threads.
    top = tl.full([BLOCK], _FLOOR, tl.float32)
    mass = tl.zeros([BLOCK], tl.float32)
    moment = tl.zeros([BLOCK], tl.float32)
    for start in range(0, vocab, BLOCK):
        logits = _load_logits(row, start + tl.arange(0, BLOCK), excluded, vocab)
        # Either the new logit or the old top lies `gap` below the new top, so one exp serves both cases.
        gap = -tl.abs(logits - top) * coldness
        decay = tl.exp(gap)
        rises = logits > top
        moment = tl.where(rises, decay * (moment + gap * mass), moment + decay * gap)
        mass = tl.where(rises, decay * mass + 1.0, mass + decay)
        top = tl.where(rises, logits, top)
    row_top = tl.max(top, 0)
    gap = (top - row_top) * coldness
    decay = tl.exp(gap)
    row_mass = tl.sum(decay * mass, 0)
    log_mass = tl.log(row_mass)
    return row_top, log_mass, log_mass - tl.sum(decay * (moment + gap * mass), 0) / row_mass


@triton.jit
def _write_gradient(
    row: tl.tensor,
    out: tl.tensor,
    excluded: tl.tensor,
    vocab: tl.constexpr,
    coldness: tl.tensor,
    token: tl.tensor,
    token_logit: tl.tensor,
    logprob: tl.tensor,
    factor: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One sweep. Stores factor * (one_hot - softmax); `out` may be `row` itself."""
    tl.debug_barrier()  # every thread must hold token_logit before any overwrites it
    for done in range(0, vocab, BLOCK):
        # Backwards: the end of the row is what an earlier sweep left in the cache.
        columns = (vocab - 1) // BLOCK * BLOCK - done + tl.arange(0, BLOCK)
        logits = _load_logits(row, columns, excluded, vocab)
        softmax = tl.exp((logits - token_logit) * coldness + logprob)
        gradient = factor * (tl.where(columns == token, 1.0, 0.0) - softmax)
        tl.store(out + columns, gradient.to(out.dtype.element_ty), mask=columns < vocab)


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


@triton.jit
def _row_of(
    logits: tl.tensor,
    rollout_rows: tl.tensor,
    rollout_rest: tl.tensor,
    row_stride: tl.tensor,
    position: tl.tensor,
    vocab: tl.constexpr,
    length: tl.tensor,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """This program's logits, and its row in the gradient. Both in int64: int32 wraps near 14,000 rows."""
    if CHUNK:
        index = tl.program_id(0).to(tl.int64)
        row = logits + index * row_stride
    else:
        index = position
        rollout, step = position // length, position % length
        row = logits + rollout * rollout_rows * vocab + rollout * rollout_rest + step * row_stride
    return row, index


@triton.jit(do_not_specialize=["rollout_rows", "length"], do_not_specialize_on_alignment=["positions"])
def score_kernel(
    logits: tl.tensor,
    rollout_rows: tl.tensor,
    rollout_rest: tl.tensor,
    row_stride: tl.tensor,
    positions: tl.tensor,
    token_ids: tl.tensor,
    excluded: tl.tensor,
    vocab: tl.constexpr,
    length: tl.tensor,
    coldness: tl.tensor,
    scores: tl.tensor,
    gradient: tl.tensor,
    advantages: tl.tensor,
    old_logprobs: tl.tensor,
    ref_logprobs: tl.tensor,
    span_offsets: tl.tensor,
    span_bounds: tl.tensor,
    span_values: tl.tensor,
    clip_low: tl.tensor,
    clip_high: tl.tensor,
    kl_coef: tl.tensor,
    KL_TO_OLD: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    position = tl.load(positions + tl.program_id(0))
    row, index = _row_of(logits, rollout_rows, rollout_rest, row_stride, position, vocab, length, CHUNK)
    token = tl.load(token_ids + position).to(tl.int32)
    token_logit = tl.load(row + token).to(tl.float32)
    top, log_mass, entropy = _softmax_statistics(row, excluded, vocab, coldness, BLOCK)
    logprob = (token_logit - top) * coldness - log_mass
    out = scores + position * _SCORE_FIELDS
    tl.store(out, logprob)
    tl.store(out + 1, entropy)

    if advantages is not None:
        advantage = tl.load(advantages + position)
        if span_offsets is not None:
            advantage += _span_bonus(span_offsets, span_bounds, span_values, position // length, position % length)
        log_ratio = tl.zeros_like(logprob)
        if old_logprobs is not None:
            log_ratio = logprob - tl.load(old_logprobs + position)
        ratio = tl.where(advantage == 0, 1.0, tl.exp(log_ratio))
        bound = tl.where(advantage > 0, 1 + clip_high, 1 - clip_low)
        clipped = tl.where(advantage > 0, ratio > bound, ratio < bound)
        loss = -advantage * tl.where(clipped, bound, ratio)
        slope = tl.where(clipped, 0.0, loss)

        k = tl.zeros_like(logprob)
        if KL_TO_OLD:
            k = log_ratio
        elif ref_logprobs is not None:
            k = tl.load(ref_logprobs + position) - logprob
        growth = tl.exp(k) - 1
        if kl_coef != 0:
            loss += kl_coef * (growth - k)
            slope += kl_coef * (growth if KL_TO_OLD else -growth)
        tl.store(out + 2, loss)
        tl.store(out + 3, slope)
        tl.store(out + 4, growth - k)
        tl.store(out + 5, clipped.to(tl.float32))

    if gradient is not None:
        target = gradient + index * vocab
        _write_gradient(row, target, excluded, vocab, coldness, token, token_logit, logprob, _GAIN, BLOCK)


@triton.jit(do_not_specialize=["rollout_rows", "length"], do_not_specialize_on_alignment=["positions"])
def gradient_kernel(
    logits: tl.tensor,
    rollout_rows: tl.tensor,
    rollout_rest: tl.tensor,
    row_stride: tl.tensor,
    positions: tl.tensor,
    token_ids: tl.tensor,
    excluded: tl.tensor,
    vocab: tl.constexpr,
    length: tl.tensor,
    coldness: tl.tensor,
    logprobs: tl.tensor,
    factors: tl.tensor,
    gradient: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    position = tl.load(positions + tl.program_id(0))
    row, index = _row_of(logits, rollout_rows, rollout_rest, row_stride, position, vocab, length, CHUNK)
    token = tl.load(token_ids + position).to(tl.int32)
    token_logit = tl.load(row + token).to(tl.float32)
    logprob = tl.load(logprobs + position)
    factor = tl.load(factors + position)
    target = gradient + index * vocab
    _write_gradient(row, target, excluded, vocab, coldness, token, token_logit, logprob, factor, BLOCK)


def score_rows(
    logits: Tensor,
    positions: Tensor,
    targets: Targets,
    surrogate: Surrogate | None,
    scores: Tensor,
    gradient: Tensor | None,
) -> None:
    objective = surrogate or (None,) * len(Surrogate._fields)
    _launch(score_kernel, logits, positions, targets, scores, gradient, *objective)


def gradient_rows(
    logits: Tensor, positions: Tensor, targets: Targets, logprobs: Tensor, factors: Tensor, gradient: Tensor
) -> None:
    _launch(gradient_kernel, logits, positions, targets, logprobs, factors, gradient)


def _launch(kernel: triton.JITFunction, logits: Tensor, positions: Tensor, targets: Targets, *rest: object) -> None:
    if len(positions) == 0:
        return
    if logits.stride(-1) != 1:
        logits = logits.contiguous()
    vocab = logits.shape[-1]
    excluded = None if targets.excluded_ids is None else excluded_columns(targets.excluded_ids, vocab)
    # Split, so that Triton sees the stride's alignment without compiling again when T changes.
    rollout_stride = divmod(logits.stride(0), vocab)
    # Triton launches on the current device, wherever its arguments live.
    with torch.cuda.device_of(logits):
        kernel[(len(positions),)](
            *(logits, *rollout_stride, logits.stride(-2), positions, targets.token_ids, excluded),
            *(vocab, targets.token_ids.shape[1], 1 / targets.temperature),
            *rest,
            CHUNK=logits.dim() == 2,
            BLOCK=_BLOCK,
            num_warps=_WARPS,
        )
