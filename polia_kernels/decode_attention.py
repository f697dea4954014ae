"""Rotary embedding and attention for each rollout's new tokens, in one kernel that reads its lengths on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BYTES_PER_KEY_BLOCK = 16_384
_MIN_DOT_SIZE = 16  # tl.dot takes no shorter side
MAX_NEW_TOKENS = _MIN_DOT_SIZE


@triton.jit
def _load_rotated(
    heads: tl.tensor,
    angles: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    is_real: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """`heads` [n, 1] point at heads, and `angles` are their offsets in `cos` and `sin`."""
    dim = tl.arange(0, BLOCK_D)[None, :]
    rotates, is_low = is_real & (dim < ROTARY_DIM), dim < ROTARY_DIM // 2
    own = tl.load(heads + dim, is_real & (dim < HEAD_DIM), 0.0)
    partner = tl.load(heads + tl.where(is_low, dim + ROTARY_DIM // 2, dim - ROTARY_DIM // 2), rotates, 0.0)
    rotated = own.to(tl.float32) * tl.load(cos + angles + dim, rotates, 1.0).to(tl.float32)
    turned = partner.to(tl.float32) * tl.load(sin + angles + dim, rotates, 0.0).to(tl.float32)
    return (rotated + tl.where(is_low, -turned, turned)).to(own.dtype)


@triton.jit
def _attend_to_cache(
    queries: tl.tensor,
    kv_cache: tl.tensor,
    length: tl.tensor,
    scaling: tl.tensor,
    running_max: tl.tensor,
    sum_exp: tl.tensor,
    accumulator: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Continues an online softmax over the first `length` tokens in the KV cache of one head."""
    dim = tl.arange(0, BLOCK_D)[None, :]
    for start in range(0, length, BLOCK_N):
        token = start + tl.arange(0, BLOCK_N)
        pointers = kv_cache + token[:, None] * (2 * KV_HEADS * HEAD_DIM) + dim
        in_bounds = (token[:, None] < length) & (dim < HEAD_DIM)
        keys = tl.load(pointers, in_bounds, 0.0)
        values = tl.load(pointers + KV_HEADS * HEAD_DIM, in_bounds, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scaling
        scores = tl.where(token[None, :] < length, scores, -float("inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        rescale, weights = tl.exp(running_max - new_max), tl.exp(scores - new_max[:, None])
        sum_exp = sum_exp * rescale + tl.sum(weights, 1)
        accumulator = accumulator * rescale[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        running_max = new_max
    return running_max, sum_exp, accumulator


@triton.jit(do_not_specialize=["prompt_capacity", "rollout_capacity"])
def _attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    outputs: tl.tensor,
    prompt_kv_cache: tl.tensor,
    prompt_lengths: tl.tensor,
    prompt_of_sequence: tl.tensor,
    rollout_kv_cache: tl.tensor,
    rollout_lengths: tl.tensor,
    prompt_capacity: tl.tensor,
    rollout_capacity: tl.tensor,
    scaling: tl.tensor,
    TOKENS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program for each rollout and KV head, with every new token's query heads of that GQA group."""
    rollout, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    index, dim = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_D)[None, :]
    token, head, is_query = index // GQA_GROUP, kv_head * GQA_GROUP + index % GQA_GROUP, index < TOKENS * GQA_GROUP
    place = rollout * TOKENS + token
    heads = query + place * query_stride + head * HEAD_DIM
    queries = _load_rotated(heads, place * ROTARY_DIM, cos, sin, is_query, HEAD_DIM, ROTARY_DIM, BLOCK_D)

    new = tl.arange(0, BLOCK_T)
    new_place, is_new = rollout * TOKENS + new[:, None], new[:, None] < TOKENS
    new_heads = key + new_place * key_stride + kv_head * HEAD_DIM
    keys = _load_rotated(new_heads, new_place * ROTARY_DIM, cos, sin, is_new, HEAD_DIM, ROTARY_DIM, BLOCK_D)
    values = tl.load(value + new_place * value_stride + kv_head * HEAD_DIM + dim, is_new & (dim < HEAD_DIM), 0.0)

    # The softmax starts from the new tokens, so nothing is read back from where they are stored.
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scaling
    scores = tl.where(new[None, :] <= token, scores, -float("inf"))
    running_max = tl.max(scores, 1)
    weights = tl.exp(scores - running_max[:, None])
    sum_exp, accumulator = tl.sum(weights, 1), tl.dot(weights.to(values.dtype), values, input_precision="ieee")

    own_cache = rollout_kv_cache + (rollout * rollout_capacity * 2 * KV_HEADS + kv_head) * HEAD_DIM
    own_length = tl.load(rollout_lengths + rollout)
    slots = own_cache + (own_length + new[:, None]) * (2 * KV_HEADS * HEAD_DIM) + dim
    tl.store(slots, keys, is_new & (dim < HEAD_DIM))
    tl.store(slots + KV_HEADS * HEAD_DIM, values, is_new & (dim < HEAD_DIM))

    prompt = tl.load(prompt_of_sequence + rollout)
    kv_cache = prompt_kv_cache + (prompt * prompt_capacity * 2 * KV_HEADS + kv_head) * HEAD_DIM
    length = tl.load(prompt_lengths + prompt)
    running_max, sum_exp, accumulator = _attend_to_cache(
        queries, kv_cache, length, scaling, running_max, sum_exp, accumulator, KV_HEADS, HEAD_DIM, BLOCK_D, BLOCK_N
    )
    running_max, sum_exp, accumulator = _attend_to_cache(
        queries, own_cache, own_length, scaling, running_max, sum_exp, accumulator, KV_HEADS, HEAD_DIM, BLOCK_D, BLOCK_N
    )
    offsets = (place * (KV_HEADS * GQA_GROUP) + head) * HEAD_DIM + dim
    tl.store(outputs + offsets, accumulator / sum_exp[:, None], is_query & (dim < HEAD_DIM))


def attend_and_append(
    query: Tensor,  # [N * K, heads * D], before the rotary embedding: K new tokens for each of N rollouts
    key: Tensor,  # [N * K, KV heads * D], likewise
    value: Tensor,  # [N * K, KV heads * D]
    cos: Tensor,  # [N, K, rotary dim], contiguous
    sin: Tensor,
    scaling: float,
    *,
    prompt_kv_cache: Tensor,  # [prompts, capacity, 2, KV heads, D], contiguous
    prompt_lengths: Tensor,  # [prompts], int32
    prompt_of_sequence: Tensor,  # [N], int64
    rollout_kv_cache: Tensor,  # [N, capacity, 2, KV heads, D], contiguous
    rollout_lengths: Tensor,  # [N], int32, at least K below the capacity
) -> Tensor:
    """[N * K, heads * D]. A token attends to its prompt and its rollout so far, and is stored in the rollout's cache.

    The queries, keys and values may be columns of one GEMM's result.
    """
    (rollouts, tokens, rotary_dim), (kv_heads, head_dim) = cos.shape, prompt_kv_cache.shape[3:]
    gqa_group = query.shape[1] // key.shape[1]
    block_m, block_d = (max(_MIN_DOT_SIZE, triton.next_power_of_2(n)) for n in (tokens * gqa_group, head_dim))
    outputs = query.new_empty(query.shape)
    with torch.cuda.device_of(query):
        _attend[(rollouts, kv_heads)](
            *(query, key, value, query.stride(0), key.stride(0), value.stride(0), cos, sin, outputs),
            *(prompt_kv_cache, prompt_lengths, prompt_of_sequence, rollout_kv_cache, rollout_lengths),
            *(prompt_kv_cache.shape[1], rollout_kv_cache.shape[1], scaling),
            TOKENS=tokens,
            KV_HEADS=kv_heads,
            GQA_GROUP=gqa_group,
            HEAD_DIM=head_dim,
            ROTARY_DIM=rotary_dim,
            BLOCK_M=block_m,
            BLOCK_T=MAX_NEW_TOKENS,
            BLOCK_D=block_d,
            BLOCK_N=max(_MIN_DOT_SIZE, min(64, _BYTES_PER_KEY_BLOCK // (block_d * key.element_size()))),
            num_warps=4 if block_m * block_d < 8192 else 8,
            enable_fp_fusion=True,
        )
    return outputs
