"""Triton kernels with one program per token. `rows_torch` is their twin and explains the maths."""

import triton
import triton.language as tl

from .tokens import FLOOR, GAIN, SERIES_RANGE, Scores

_GAIN = tl.constexpr(GAIN)
_SERIES_RANGE = tl.constexpr(SERIES_RANGE)
_SCORE_FIELDS = tl.constexpr(len(Scores._fields))
_FLOOR = tl.constexpr(FLOOR)


@triton.jit
def _capped(logits: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    logits = logits.to(tl.float32)
    if softcap is not None:
        # tanh, which the interpreter lacks. Near 0 the quotient would lose its digits, so there it is a series.
        x = logits / softcap
        decay, square = tl.exp(-2 * tl.abs(x)), x * x
        series = x * (1 - square * (1 / 3 - square * (2 / 15 - square * (17 / 315 - square * (62 / 2835)))))
        logits = softcap * tl.where(square < 0.0625, series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))
    return logits


@triton.jit
def _load_logits(
    row: tl.tensor, columns: tl.tensor, excluded: tl.tensor, vocab: tl.constexpr, softcap: tl.tensor
) -> tl.tensor:
    inside = columns < vocab
    logits = tl.where(inside, _capped(tl.load(row + columns, mask=inside, other=0.0), softcap), _FLOOR)
    if excluded is not None:
        logits = tl.where(tl.load(excluded + columns, mask=inside, other=0) != 0, _FLOOR, logits)
    return tl.where(logits < _FLOOR, _FLOOR, logits)


@triton.jit
def _empty_lanes(BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each lane keeps its own top logit, sum exp(z) and sum z * exp(z), for z = (logit - top) * coldness.

    That way a sweep needs no reduction across threads until its end.
    """
    return tl.full([BLOCK], _FLOOR, tl.float32), tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)


@triton.jit
def _absorb(
    top: tl.tensor, mass: tl.tensor, moment: tl.tensor, logits: tl.tensor, coldness: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Adds one logit to each lane. Also returns the weights of the lane's past and of the new logit."""
    # Either the new logit or the old top lies `gap` below the new top, so one exp serves both cases.
    gap = -tl.abs(logits - top) * coldness
    decay = tl.exp(gap)
    rises = logits > top
    past, new = tl.where(rises, decay, 1.0), tl.where(rises, 1.0, decay)
    moment = tl.where(rises, decay * (moment + gap * mass), moment + decay * gap)
    return tl.where(rises, logits, top), past * mass + new, moment, past, new


@triton.jit
def _merge_lanes(
    top: tl.tensor, mass: tl.tensor, moment: tl.tensor, token_logit: tl.tensor, coldness: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The token's log-prob, the entropy, and what turns each lane's sums into its share of a mean."""
    row_top = tl.max(top, 0)
    gap = (top - row_top) * coldness
    decay = tl.exp(gap)
    row_mass = tl.sum(decay * mass, 0)
    log_mass = tl.log(row_mass)
    entropy = log_mass - tl.sum(decay * (moment + gap * mass), 0) / row_mass
    return (token_logit - row_top) * coldness - log_mass, entropy, decay / row_mass


@triton.jit
def _write_gradient(
    row: tl.tensor,
    out: tl.tensor,
    excluded: tl.tensor,
    vocab: tl.constexpr,
    coldness: tl.tensor,
    softcap: tl.tensor,
    token: tl.tensor,
    token_logit: tl.tensor,
    logprob: tl.tensor,
    factor: tl.tensor,
    entropy: tl.tensor,
    entropy_factor: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One sweep. Stores `factor * d logprob + entropy_factor * d entropy`; `out` may be `row` itself."""
    tl.debug_barrier()  # every thread must hold token_logit before any overwrites it
    for done in range(0, vocab, BLOCK):
        # Backwards: the end of the row is what an earlier sweep left in the cache.
        columns = (vocab - 1) // BLOCK * BLOCK - done + tl.arange(0, BLOCK)
        logits = _load_logits(row, columns, excluded, vocab, softcap)
        log_softmax = (logits - token_logit) * coldness + logprob
        softmax = tl.exp(log_softmax)
        gradient = factor * (tl.where(columns == token, 1.0, 0.0) - softmax)
        if entropy is not None:
            gradient -= entropy_factor * (softmax * (log_softmax + entropy))
        if softcap is not None:
            tanh = tl.maximum(logits / softcap, -1.0)
            gradient *= 1 - tanh * tanh
        tl.store(out + columns, gradient.to(out.dtype.element_ty), mask=columns < vocab)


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
    softcap: tl.tensor,
    scores: tl.tensor,
    gradient: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    position = tl.load(positions + tl.program_id(0))
    row, index = _row_of(logits, rollout_rows, rollout_rest, row_stride, position, vocab, length, CHUNK)
    token = tl.load(token_ids + position).to(tl.int32)
    token_logit = _capped(tl.load(row + token), softcap)
    top, mass, moment = _empty_lanes(BLOCK)
    for start in range(0, vocab, BLOCK):
        block = _load_logits(row, start + tl.arange(0, BLOCK), excluded, vocab, softcap)
        top, mass, moment, _past, _new = _absorb(top, mass, moment, block, coldness)
    logprob, entropy, _shares = _merge_lanes(top, mass, moment, token_logit, coldness)
    out = scores + position * _SCORE_FIELDS
    tl.store(out, logprob)
    tl.store(out + 1, entropy)

    if gradient is not None:
        target = gradient + index * vocab
        _write_gradient(
            row, target, excluded, vocab, coldness, softcap, token, token_logit, logprob, _GAIN, None, None, BLOCK
        )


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
    softcap: tl.tensor,
    logprobs: tl.tensor,
    factors: tl.tensor,
    entropies: tl.tensor,
    entropy_factors: tl.tensor,
    gradient: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    position = tl.load(positions + tl.program_id(0))
    row, index = _row_of(logits, rollout_rows, rollout_rest, row_stride, position, vocab, length, CHUNK)
    token = tl.load(token_ids + position).to(tl.int32)
    token_logit = _capped(tl.load(row + token), softcap)
    logprob = tl.load(logprobs + position)
    factor = tl.load(factors + position)
    target = gradient + index * vocab
    entropy = None if entropies is None else tl.load(entropies + position)
    entropy_factor = None if entropies is None else tl.load(entropy_factors + position)
    _write_gradient(
        row,
        target,
        excluded,
        vocab,
        coldness,
        softcap,
        token,
        token_logit,
        logprob,
        factor,
        entropy,
        entropy_factor,
        BLOCK,
    )


@triton.jit(do_not_specialize=["rollout_rows", "length"], do_not_specialize_on_alignment=["positions"])
def divergence_kernel(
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
    teacher_logits: tl.tensor,
    teacher_vocab: tl.constexpr,
    gates: tl.tensor,
    scores: tl.tensor,
    gradient: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    position = tl.load(positions + tl.program_id(0))
    row, index = _row_of(logits, rollout_rows, rollout_rest, row_stride, position, vocab, length, CHUNK)
    teacher_row = teacher_logits + index * teacher_vocab
    token = tl.load(token_ids + position).to(tl.int32)
    token_logit = tl.load(row + token)
    teacher_token_logit = tl.load(teacher_row + token)

    top, mass, moment = _empty_lanes(BLOCK)
    teacher_top, teacher_mass, unused = _empty_lanes(BLOCK)
    gap_sum = tl.zeros([BLOCK], tl.float32)
    for start in range(0, vocab, BLOCK):
        student = _load_logits(row, start + tl.arange(0, BLOCK), excluded, vocab, None)
        teacher = _load_logits(teacher_row, start + tl.arange(0, BLOCK), excluded, teacher_vocab, None)
        top, mass, moment, past, new = _absorb(top, mass, moment, student, coldness)
        teacher_top, teacher_mass, _moment, _past, _new = _absorb(teacher_top, teacher_mass, unused, teacher, 1.0)
        gaps = (student - token_logit) * coldness - (teacher - teacher_token_logit)
        gap_sum = past * gap_sum + new * tl.where(student == _FLOOR, 0.0, gaps)
    logprob, entropy, shares = _merge_lanes(top, mass, moment, token_logit, coldness)
    teacher_logprob, _entropy, _shares = _merge_lanes(teacher_top, teacher_mass, unused, teacher_token_logit, 1.0)
    mean_gap = tl.sum(shares * gap_sum, 0)

    tl.debug_barrier()  # every thread must hold token_logit before any overwrites it
    excess = tl.zeros([BLOCK], tl.float32)
    for done in range(0, vocab, BLOCK):
        columns = (vocab - 1) // BLOCK * BLOCK - done + tl.arange(0, BLOCK)
        student = _load_logits(row, columns, excluded, vocab, None)
        teacher = _load_logits(teacher_row, columns, excluded, teacher_vocab, None) - teacher_token_logit
        relative = (student - token_logit) * coldness
        p = tl.exp(relative + logprob)
        v = tl.where(student == _FLOOR, 0.0, relative - teacher - mean_gap)
        series = v * v * (1 / 2 - v * (1 / 6 - v * (1 / 24 - v * (1 / 120 - v * (1 / 720 - v * (1 / 5040))))))
        tilted = tl.exp(teacher + (mean_gap + logprob))
        excess += tl.where(tl.abs(v) < _SERIES_RANGE, p * series, tilted + p * (v - 1))
        if gradient is not None:
            value = (p * v * _GAIN).to(gradient.dtype.element_ty)
            tl.store(gradient + index * vocab + columns, value, mask=columns < vocab)

    x = tl.sum(excess, 0)
    # log(1 + x), which for a small x is 2 * atanh(y): the interpreter has no log1p.
    y = x / (2 + x)
    log1p = tl.where(x < 0.25, 2 * y * (1 + y * y * (1 / 3 + y * y * (1 / 5 + y * y / 7))), tl.log(1 + x))
    direct = mean_gap + logprob - teacher_logprob
    kl = tl.where(direct > 1, direct, log1p)
    gate = tl.load(gates + position)
    out = scores + position * _SCORE_FIELDS
    tl.store(out, logprob)
    tl.store(out + 1, entropy)
    tl.store(out + 2, gate * kl)
    tl.store(out + 3, gate)
    tl.store(out + 4, kl)
