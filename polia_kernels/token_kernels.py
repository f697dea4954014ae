"""Triton kernels with one program per token. `rows_torch` is their PyTorch equivalent and explains the maths."""

import triton
import triton.language as tl

from .tokens import GRAD_SCALE, MIN_LOGIT, SERIES_RANGE, Scores

_GRAD_SCALE = tl.constexpr(GRAD_SCALE)
_SERIES_RANGE = tl.constexpr(SERIES_RANGE)
_SCORE_FIELDS = tl.constexpr(len(Scores._fields))
_MIN_LOGIT = tl.constexpr(MIN_LOGIT)


@triton.jit
def _apply_softcap(logits: tl.tensor, softcap: tl.tensor) -> tl.tensor:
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
    logits_ptr: tl.tensor, columns: tl.tensor, excluded: tl.tensor, vocab: tl.constexpr, softcap: tl.tensor
) -> tl.tensor:
    in_bounds = columns < vocab
    logits = tl.where(
        in_bounds, _apply_softcap(tl.load(logits_ptr + columns, mask=in_bounds, other=0.0), softcap), _MIN_LOGIT
    )
    if excluded is not None:
        logits = tl.where(tl.load(excluded + columns, mask=in_bounds, other=0) != 0, _MIN_LOGIT, logits)
    return tl.where(logits < _MIN_LOGIT, _MIN_LOGIT, logits)


@triton.jit
def _online_softmax_init(BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The state of an online softmax, per lane: `running_max`, `sum_exp` and `sum_z_exp`.

    The sums are of exp(z) and z * exp(z), for z = (logit - running_max) * inv_temperature. With a state per lane,
    a pass over the vocabulary needs no reduction across threads until its end.
    """
    return tl.full([BLOCK], _MIN_LOGIT, tl.float32), tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)


@triton.jit
def _online_softmax_update(
    running_max: tl.tensor, sum_exp: tl.tensor, sum_z_exp: tl.tensor, logits: tl.tensor, inv_temperature: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Adds one logit to each lane. Also returns the weights of the lane's earlier sums and of the new logit."""
    # Either the new logit or the old maximum lies `gap` below the new maximum, so one exp serves both cases.
    gap = -tl.abs(logits - running_max) * inv_temperature
    decay = tl.exp(gap)
    is_new_max = logits > running_max
    old_weight, new_weight = tl.where(is_new_max, decay, 1.0), tl.where(is_new_max, 1.0, decay)
    sum_z_exp = tl.where(is_new_max, decay * (sum_z_exp + gap * sum_exp), sum_z_exp + decay * gap)
    new_max = tl.where(is_new_max, logits, running_max)
    return new_max, old_weight * sum_exp + new_weight, sum_z_exp, old_weight, new_weight


@triton.jit
def _online_softmax_reduce(
    running_max: tl.tensor,
    sum_exp: tl.tensor,
    sum_z_exp: tl.tensor,
    target_logit: tl.tensor,
    inv_temperature: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The token's log-prob, the entropy, and what turns each lane's sums into its share of a mean."""
    max_logit = tl.max(running_max, 0)
    gap = (running_max - max_logit) * inv_temperature
    decay = tl.exp(gap)
    merged_sum_exp = tl.sum(decay * sum_exp, 0)
    log_sum_exp = tl.log(merged_sum_exp)
    entropy = log_sum_exp - tl.sum(decay * (sum_z_exp + gap * sum_exp), 0) / merged_sum_exp
    return (target_logit - max_logit) * inv_temperature - log_sum_exp, entropy, decay / merged_sum_exp


@triton.jit
def _write_gradient(
    logits_ptr: tl.tensor,
    out: tl.tensor,
    excluded: tl.tensor,
    vocab: tl.constexpr,
    inv_temperature: tl.tensor,
    softcap: tl.tensor,
    target_id: tl.tensor,
    target_logit: tl.tensor,
    logprob: tl.tensor,
    factor: tl.tensor,
    entropy: tl.tensor,
    entropy_factor: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One pass. Stores `factor * d logprob + entropy_factor * d entropy`; `out` may be `logits_ptr` itself."""
    tl.debug_barrier()  # every thread must hold target_logit before any overwrites it
    for done in range(0, vocab, BLOCK):
        # Backwards: the token's last logits are what an earlier pass left in the cache.
        columns = (vocab - 1) // BLOCK * BLOCK - done + tl.arange(0, BLOCK)
        logits = _load_logits(logits_ptr, columns, excluded, vocab, softcap)
        log_softmax = (logits - target_logit) * inv_temperature + logprob
        softmax = tl.exp(log_softmax)
        gradient = factor * (tl.where(columns == target_id, 1.0, 0.0) - softmax)
        if entropy is not None:
            gradient -= entropy_factor * (softmax * (log_softmax + entropy))
        if softcap is not None:
            tanh = tl.maximum(logits / softcap, -1.0)
            gradient *= 1 - tanh * tanh
        tl.store(out + columns, gradient.to(out.dtype.element_ty), mask=columns < vocab)


@triton.jit
def _locate_logits(
    logits: tl.tensor,
    rollout_stride_vocabs: tl.tensor,
    rollout_stride_rest: tl.tensor,
    token_stride: tl.tensor,
    position: tl.tensor,
    vocab: tl.constexpr,
    length: tl.tensor,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """This program's logits, and its token's index in the gradient. In int64: int32 wraps near 14,000 tokens."""
    if CHUNK:
        index = tl.program_id(0).to(tl.int64)
        logits_ptr = logits + index * token_stride
    else:
        index = position
        rollout, step = position // length, position % length
        logits_ptr = (
            logits + rollout * rollout_stride_vocabs * vocab + rollout * rollout_stride_rest + step * token_stride
        )
    return logits_ptr, index


@triton.jit(do_not_specialize=["rollout_stride_vocabs", "length"], do_not_specialize_on_alignment=["positions"])
def score_kernel(
    logits: tl.tensor,
    rollout_stride_vocabs: tl.tensor,
    rollout_stride_rest: tl.tensor,
    token_stride: tl.tensor,
    positions: tl.tensor,
    token_ids: tl.tensor,
    excluded: tl.tensor,
    vocab: tl.constexpr,
    length: tl.tensor,
    inv_temperature: tl.tensor,
    softcap: tl.tensor,
    scores: tl.tensor,
    gradient: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    position = tl.load(positions + tl.program_id(0))
    logits_ptr, index = _locate_logits(
        logits, rollout_stride_vocabs, rollout_stride_rest, token_stride, position, vocab, length, CHUNK
    )
    target_id = tl.load(token_ids + position).to(tl.int32)
    target_logit = _apply_softcap(tl.load(logits_ptr + target_id), softcap)
    running_max, sum_exp, sum_z_exp = _online_softmax_init(BLOCK)
    for start in range(0, vocab, BLOCK):
        block = _load_logits(logits_ptr, start + tl.arange(0, BLOCK), excluded, vocab, softcap)
        running_max, sum_exp, sum_z_exp, _old_weight, _new_weight = _online_softmax_update(
            running_max, sum_exp, sum_z_exp, block, inv_temperature
        )
    logprob, entropy, _shares = _online_softmax_reduce(running_max, sum_exp, sum_z_exp, target_logit, inv_temperature)
    out = scores + position * _SCORE_FIELDS
    tl.store(out, logprob)
    tl.store(out + 1, entropy)

    if gradient is not None:
        gradient_ptr = gradient + index * vocab
        _write_gradient(
            logits_ptr,
            gradient_ptr,
            excluded,
            vocab,
            inv_temperature,
            softcap,
            target_id,
            target_logit,
            logprob,
            _GRAD_SCALE,
            None,
            None,
            BLOCK,
        )


@triton.jit(do_not_specialize=["rollout_stride_vocabs", "length"], do_not_specialize_on_alignment=["positions"])
def gradient_kernel(
    logits: tl.tensor,
    rollout_stride_vocabs: tl.tensor,
    rollout_stride_rest: tl.tensor,
    token_stride: tl.tensor,
    positions: tl.tensor,
    token_ids: tl.tensor,
    excluded: tl.tensor,
    vocab: tl.constexpr,
    length: tl.tensor,
    inv_temperature: tl.tensor,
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
    logits_ptr, index = _locate_logits(
        logits, rollout_stride_vocabs, rollout_stride_rest, token_stride, position, vocab, length, CHUNK
    )
    target_id = tl.load(token_ids + position).to(tl.int32)
    target_logit = _apply_softcap(tl.load(logits_ptr + target_id), softcap)
    logprob = tl.load(logprobs + position)
    factor = tl.load(factors + position)
    gradient_ptr = gradient + index * vocab
    entropy = None if entropies is None else tl.load(entropies + position)
    entropy_factor = None if entropies is None else tl.load(entropy_factors + position)
    _write_gradient(
        logits_ptr,
        gradient_ptr,
        excluded,
        vocab,
        inv_temperature,
        softcap,
        target_id,
        target_logit,
        logprob,
        factor,
        entropy,
        entropy_factor,
        BLOCK,
    )


@triton.jit(do_not_specialize=["rollout_stride_vocabs", "length"], do_not_specialize_on_alignment=["positions"])
def divergence_kernel(
    logits: tl.tensor,
    rollout_stride_vocabs: tl.tensor,
    rollout_stride_rest: tl.tensor,
    token_stride: tl.tensor,
    positions: tl.tensor,
    token_ids: tl.tensor,
    excluded: tl.tensor,
    vocab: tl.constexpr,
    length: tl.tensor,
    inv_temperature: tl.tensor,
    teacher_logits: tl.tensor,
    teacher_vocab: tl.constexpr,
    gates: tl.tensor,
    scores: tl.tensor,
    gradient: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    position = tl.load(positions + tl.program_id(0))
    logits_ptr, index = _locate_logits(
        logits, rollout_stride_vocabs, rollout_stride_rest, token_stride, position, vocab, length, CHUNK
    )
    teacher_ptr = teacher_logits + index * teacher_vocab
    target_id = tl.load(token_ids + position).to(tl.int32)
    target_logit = tl.load(logits_ptr + target_id)
    teacher_target_logit = tl.load(teacher_ptr + target_id)

    running_max, sum_exp, sum_z_exp = _online_softmax_init(BLOCK)
    teacher_max, teacher_sum_exp, unused = _online_softmax_init(BLOCK)
    gap_sum = tl.zeros([BLOCK], tl.float32)
    for start in range(0, vocab, BLOCK):
        student = _load_logits(logits_ptr, start + tl.arange(0, BLOCK), excluded, vocab, None)
        teacher = _load_logits(teacher_ptr, start + tl.arange(0, BLOCK), excluded, teacher_vocab, None)
        running_max, sum_exp, sum_z_exp, old_weight, new_weight = _online_softmax_update(
            running_max, sum_exp, sum_z_exp, student, inv_temperature
        )
        teacher_max, teacher_sum_exp, _sum_z_exp, _old_weight, _new_weight = _online_softmax_update(
            teacher_max, teacher_sum_exp, unused, teacher, 1.0
        )
        gaps = (student - target_logit) * inv_temperature - (teacher - teacher_target_logit)
        gap_sum = old_weight * gap_sum + new_weight * tl.where(student == _MIN_LOGIT, 0.0, gaps)
    logprob, entropy, shares = _online_softmax_reduce(running_max, sum_exp, sum_z_exp, target_logit, inv_temperature)
    teacher_logprob, _entropy, _shares = _online_softmax_reduce(
        teacher_max, teacher_sum_exp, unused, teacher_target_logit, 1.0
    )
    mean_gap = tl.sum(shares * gap_sum, 0)

    tl.debug_barrier()  # every thread must hold target_logit before any overwrites it
    excess = tl.zeros([BLOCK], tl.float32)
    for done in range(0, vocab, BLOCK):
        columns = (vocab - 1) // BLOCK * BLOCK - done + tl.arange(0, BLOCK)
        student = _load_logits(logits_ptr, columns, excluded, vocab, None)
        teacher = _load_logits(teacher_ptr, columns, excluded, teacher_vocab, None) - teacher_target_logit
        relative = (student - target_logit) * inv_temperature
        p = tl.exp(relative + logprob)
        v = tl.where(student == _MIN_LOGIT, 0.0, relative - teacher - mean_gap)
        series = v * v * (1 / 2 - v * (1 / 6 - v * (1 / 24 - v * (1 / 120 - v * (1 / 720 - v * (1 / 5040))))))
        tilted = tl.exp(teacher + (mean_gap + logprob))
        excess += tl.where(tl.abs(v) < _SERIES_RANGE, p * series, tilted + p * (v - 1))
        if gradient is not None:
            value = (p * v * _GRAD_SCALE).to(gradient.dtype.element_ty)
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
