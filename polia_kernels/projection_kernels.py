"""Triton kernels that take a chunk from hidden states to log-probs without writing a logit. See `projection`.

Logits are in base 2 here: they have been multiplied by `scale = log2(e) / temperature`.
"""

import math

import triton
import triton.language as tl

from .tokens import FLOOR, GAIN, Scores

_FLOOR = tl.constexpr(FLOOR)
_GAIN = tl.constexpr(GAIN)
_LN2 = tl.constexpr(math.log(2))
_SCORE_FIELDS = tl.constexpr(len(Scores._fields))
# No stored value exceeds 2 ** this, which leaves room for a row's sum and for a small slope divided by it.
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
    tokens: tl.tensor,
    token_logits: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program per token: copies out its state and its id, and computes its own logit."""
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    token = tl.load(token_ids + position)
    source = hidden + position // length * rollout_stride + position % length * step_stride
    products = tl.zeros([BLOCK], tl.float32)
    for start in range(0, SIZE, BLOCK):
        features = start + tl.arange(0, BLOCK).to(tl.int64)
        inside = features < SIZE
        state = tl.load(source + features * feature_stride, mask=inside, other=0.0).to(states.dtype.element_ty)
        tl.store(states + row * SIZE + features, state, mask=inside)
        own = tl.load(weight + token * SIZE + features, mask=inside, other=0.0)
        products += state.to(tl.float32) * own.to(tl.float32)
    tl.store(tokens + row, token.to(tl.int32))
    tl.store(token_logits + row, tl.sum(products, 0) * scale + tl.load(offsets + token))


@triton.jit(do_not_specialize=["count"])
def project_kernel(
    states: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    stored: tl.tensor_descriptor,
    offsets: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    token_logits: tl.tensor,
    partials: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Stores `2 ** (logit - token's logit - lift)`, with 0 for the token itself, and each tile's row sums.

    `lift` is 0 unless the tile would overflow. `partials` [3, TILES, count] gets it, the mass and the moment.
    Each program stays resident and takes many tiles, so that one tile's loads overlap the last one's ending.
    """
    row_tiles = tl.cdiv(count, ROWS)
    for tile in tl.range(tl.program_id(0), row_tiles * TILES, tl.num_programs(0), flatten=True):
        row_tile, column_tile = _place(tile, row_tiles, TILES, GROUP)
        logits = tl.zeros([ROWS, COLUMNS], tl.float32)
        for depth in range(0, SIZE, DEPTH):
            left, right = states.load([row_tile * ROWS, depth]), weight.load([column_tile * COLUMNS, depth])
            logits = tl.dot(left, right.T, logits)

        rows = row_tile * ROWS + tl.arange(0, ROWS)
        inside = rows < count
        token_logit = tl.load(token_logits + rows, mask=inside, other=0.0)
        own_column = tl.load(tokens + rows, mask=inside, other=0) - column_tile * COLUMNS
        logits = logits * scale + tl.load(offsets + column_tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
        logits = tl.where(tl.arange(0, COLUMNS)[None, :] == own_column[:, None], _FLOOR, logits)
        origin = tl.maximum(token_logit, tl.max(logits, 1) - _HEADROOM)
        exponents = logits - origin[:, None]
        powers = tl.exp2(exponents)
        out = partials + column_tile.to(tl.int64) * count + rows
        plane = count.to(tl.int64) * TILES
        tl.store(out, origin - token_logit, mask=inside)
        tl.store(out + plane, tl.sum(powers, 1), mask=inside)
        tl.store(out + 2 * plane, tl.sum(powers * exponents, 1), mask=inside)
        if stored is not None:
            stored.store([row_tile * ROWS, column_tile * COLUMNS], powers.to(stored.dtype))


@triton.jit
def _place(
    tile: tl.tensor, row_tiles: tl.tensor, TILES: tl.constexpr, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles go down GROUP row tiles before they go across, so that their states stay in the cache."""
    first = tile // (GROUP * TILES) * GROUP
    height = tl.minimum(row_tiles - first, GROUP)
    within = tile % (GROUP * TILES)
    return first + within % height, within // height


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["positions"])
def merge_kernel(
    partials: tl.tensor,
    count: tl.tensor,
    positions: tl.tensor,
    tokens: tl.tensor,
    scores: tl.tensor,
    stored: tl.tensor,
    stored_stride: tl.tensor,
    row_scales: tl.tensor,
    TILES: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Adds up the tiles of a few rows, and makes each stored row a multiple of `one_hot - softmax`."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    inside = rows < count
    plane = count.to(tl.int64) * TILES
    top, others, moment = tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS], tl.float32)
    for start in range(0, TILES, BLOCK):
        tiles = start + tl.arange(0, BLOCK).to(tl.int64)
        source = partials + tiles[:, None] * count + rows[None, :]
        present = (tiles[:, None] < TILES) & inside[None, :]
        lifts = tl.load(source, mask=present, other=0.0)
        masses = tl.load(source + plane, mask=present, other=0.0)
        moments = tl.load(source + 2 * plane, mask=present, other=0.0)
        new_top = tl.maximum(top, tl.max(lifts, 0))
        drop, drops = top - new_top, lifts - new_top[None, :]
        moment = tl.exp2(drop) * (moment + drop * others) + tl.sum(tl.exp2(drops) * (moments + drops * masses), 0)
        others = tl.exp2(drop) * others + tl.sum(tl.exp2(drops) * masses, 0)
        top = new_top
    own = tl.exp2(-top)
    total = own + others
    log_total = tl.log(total)
    out = scores + tl.load(positions + rows, mask=inside, other=0) * _SCORE_FIELDS
    tl.store(out, -top * _LN2 - log_total, mask=inside)
    tl.store(out + 1, log_total - (moment - top * own) / total * _LN2, mask=inside)

    if stored is not None:
        row = stored + rows * stored_stride
        if tl.max(top, 0) > 0:  # only for a token of probability below about 1e-17
            for tile in range(TILES):
                lift = tl.load(partials + tile * count.to(tl.int64) + rows, mask=inside, other=0.0)
                cells = row[:, None] + tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
                lowered = tl.load(cells, mask=inside[:, None]) * tl.exp2(lift - top)[:, None]
                tl.store(cells, lowered.to(stored.dtype.element_ty), mask=inside[:, None])
            tl.debug_barrier()  # another thread may have held the token's own cell
        token = tl.load(tokens + rows, mask=inside, other=0)
        tl.store(row + token, (-others).to(stored.dtype.element_ty), mask=inside)
        tl.store(row_scales + rows, -1 / total * _GAIN, mask=inside)
