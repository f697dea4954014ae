"""Triton kernels that take a chunk from hidden states to log-probs without writing a logit. See `projection`.

Logits are in base 2 here: they have been multiplied by `scale = log2(e) / temperature`.
"""

import math

import triton
import triton.language as tl

from .tokens import GRAD_SCALE, MIN_LOGIT, Scores

_MIN_LOGIT = tl.constexpr(MIN_LOGIT)
_GRAD_SCALE = tl.constexpr(GRAD_SCALE)
_LN2 = tl.constexpr(math.log(2))
_SCORE_FIELDS = tl.constexpr(len(Scores._fields))
# No stored value exceeds 2 ** this, which leaves room for a token's sum and for a small grad_logprob divided by it.
_HEADROOM = tl.constexpr(56.0)


@triton.jit(do_not_specialize=["rollout_stride", "length"], do_not_specialize_on_alignment=["positions"])
def gather_kernel(
    hidden: tl.tensor,
    rollout_stride: tl.tensor,
    step_stride: tl.tensor,
    feature_stride: tl.tensor,
    length: tl.tensor,
    positions: tl.tensor,
    token_ids: tl.tensor,
    weight: tl.tensor,
    offsets: tl.tensor,
    scale: tl.tensor,
    states: tl.tensor,
    target_ids: tl.tensor,
    target_logits: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per token: copies out its hidden state and its id, and computes its target logit."""
    index = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + index)
    target_id = tl.load(token_ids + position)
    source = hidden + position // length * rollout_stride + position % length * step_stride
    dot = tl.zeros([BLOCK], tl.float32)
    for start in range(0, HIDDEN_SIZE, BLOCK):
        features = start + tl.arange(0, BLOCK).to(tl.int64)
        in_bounds = features < HIDDEN_SIZE
        state = tl.load(source + features * feature_stride, mask=in_bounds, other=0.0).to(states.dtype.element_ty)
        tl.store(states + index * HIDDEN_SIZE + features, state, mask=in_bounds)
        target_weight = tl.load(weight + target_id * HIDDEN_SIZE + features, mask=in_bounds, other=0.0)
        dot += state.to(tl.float32) * target_weight.to(tl.float32)
    tl.store(target_ids + index, target_id.to(tl.int32))
    tl.store(target_logits + index, tl.sum(dot, 0) * scale + tl.load(offsets + target_id))


@triton.jit(do_not_specialize=["count"])
def project_kernel(
    states: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    stored: tl.tensor_descriptor,
    offsets: tl.tensor,
    scale: tl.tensor,
    target_ids: tl.tensor,
    target_logits: tl.tensor,
    partials: tl.tensor,
    count: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    VOCAB_TILES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    """Stores `2 ** (logit - target logit - shift)`, with 0 for the target itself, and each tile's sums per token.

    `shift` is 0 unless the tile would overflow. `partials` [3, VOCAB_TILES, count] gets it, `sum_exp` and `sum_z_exp`,
    the sum of `z * 2 ** z` over the exponents `z`. The kernel is persistent: each program takes many tiles, so that
    one tile's loads overlap the previous one's epilogue.
    """
    token_tiles = tl.cdiv(count, BLOCK_M)
    for tile in tl.range(tl.program_id(0), token_tiles * VOCAB_TILES, tl.num_programs(0), flatten=True):
        token_tile, vocab_tile = _tile_coordinates(tile, token_tiles, VOCAB_TILES, GROUP_M)
        logits = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for k in range(0, HIDDEN_SIZE, BLOCK_K):
            left, right = states.load([token_tile * BLOCK_M, k]), weight.load([vocab_tile * BLOCK_N, k])
            logits = tl.dot(left, right.T, logits)

        tokens = token_tile * BLOCK_M + tl.arange(0, BLOCK_M)
        in_bounds = tokens < count
        target_logit = tl.load(target_logits + tokens, mask=in_bounds, other=0.0)
        target_column = tl.load(target_ids + tokens, mask=in_bounds, other=0) - vocab_tile * BLOCK_N
        logits = logits * scale + tl.load(offsets + vocab_tile * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
        logits = tl.where(tl.arange(0, BLOCK_N)[None, :] == target_column[:, None], _MIN_LOGIT, logits)
        origin = tl.maximum(target_logit, tl.max(logits, 1) - _HEADROOM)
        sum_exp, sum_z_exp = tl.zeros_like(origin), tl.zeros_like(origin)
        # Half a tile at a time, or its powers would spill from the registers.
        halves = logits.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
        for half in tl.static_range(2):
            exponents = halves[half] - origin[:, None]
            powers = tl.exp2(exponents)
            sum_exp += tl.sum(powers, 1)
            sum_z_exp += tl.sum(powers * exponents, 1)
            if stored is not None:
                column = vocab_tile * BLOCK_N + half * (BLOCK_N // 2)
                stored.store([token_tile * BLOCK_M, column], powers.to(stored.dtype))
        out = partials + vocab_tile.to(tl.int64) * count + tokens
        plane = count.to(tl.int64) * VOCAB_TILES
        tl.store(out, origin - target_logit, mask=in_bounds)
        tl.store(out + plane, sum_exp, mask=in_bounds)
        tl.store(out + 2 * plane, sum_z_exp, mask=in_bounds)


@triton.jit
def _tile_coordinates(
    tile: tl.tensor, token_tiles: tl.tensor, VOCAB_TILES: tl.constexpr, GROUP_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Grouped ordering: go down GROUP_M token tiles before going across, so that their states stay in the cache."""
    first = tile // (GROUP_M * VOCAB_TILES) * GROUP_M
    height = tl.minimum(token_tiles - first, GROUP_M)
    within = tile % (GROUP_M * VOCAB_TILES)
    return first + within % height, within // height


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["positions"])
def merge_kernel(
    partials: tl.tensor,
    count: tl.tensor,
    positions: tl.tensor,
    target_ids: tl.tensor,
    scores: tl.tensor,
    stored: tl.tensor,
    stored_stride: tl.tensor,
    token_scales: tl.tensor,
    VOCAB_TILES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds up the tiles of a few tokens, and makes what is stored for each a multiple of `one_hot - softmax`."""
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    in_bounds = tokens < count
    plane = count.to(tl.int64) * VOCAB_TILES
    running_max = tl.zeros([BLOCK_M], tl.float32)
    sum_exp_others = tl.zeros([BLOCK_M], tl.float32)
    sum_z_exp = tl.zeros([BLOCK_M], tl.float32)
    for start in range(0, VOCAB_TILES, BLOCK):
        tiles = start + tl.arange(0, BLOCK).to(tl.int64)
        source = partials + tiles[:, None] * count + tokens[None, :]
        tile_in_bounds = (tiles[:, None] < VOCAB_TILES) & in_bounds[None, :]
        shifts = tl.load(source, mask=tile_in_bounds, other=0.0)
        tile_sum_exp = tl.load(source + plane, mask=tile_in_bounds, other=0.0)
        tile_sum_z_exp = tl.load(source + 2 * plane, mask=tile_in_bounds, other=0.0)
        new_max = tl.maximum(running_max, tl.max(shifts, 0))
        drop, drops = running_max - new_max, shifts - new_max[None, :]
        sum_z_exp = tl.exp2(drop) * (sum_z_exp + drop * sum_exp_others)
        sum_z_exp += tl.sum(tl.exp2(drops) * (tile_sum_z_exp + drops * tile_sum_exp), 0)
        sum_exp_others = tl.exp2(drop) * sum_exp_others + tl.sum(tl.exp2(drops) * tile_sum_exp, 0)
        running_max = new_max
    target_exp = tl.exp2(-running_max)
    sum_exp = target_exp + sum_exp_others
    log_sum_exp = tl.log(sum_exp)
    out = scores + tl.load(positions + tokens, mask=in_bounds, other=0) * _SCORE_FIELDS
    tl.store(out, -running_max * _LN2 - log_sum_exp, mask=in_bounds)
    tl.store(out + 1, log_sum_exp - (sum_z_exp - running_max * target_exp) / sum_exp * _LN2, mask=in_bounds)

    if stored is not None:
        stored_ptrs = stored + tokens * stored_stride
        if tl.max(running_max, 0) > 0:  # only for a token of probability below about 1e-17
            for tile in range(VOCAB_TILES):
                shift = tl.load(partials + tile * count.to(tl.int64) + tokens, mask=in_bounds, other=0.0)
                pointers = stored_ptrs[:, None] + tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
                rescaled = tl.load(pointers, mask=in_bounds[:, None]) * tl.exp2(shift - running_max)[:, None]
                tl.store(pointers, rescaled.to(stored.dtype.element_ty), mask=in_bounds[:, None])
            tl.debug_barrier()  # another thread may have held the target's element
        target_id = tl.load(target_ids + tokens, mask=in_bounds, other=0)
        tl.store(stored_ptrs + target_id, (-sum_exp_others).to(stored.dtype.element_ty), mask=in_bounds)
        tl.store(token_scales + tokens, -1 / sum_exp * _GRAD_SCALE, mask=in_bounds)
