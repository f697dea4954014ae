"""Attention for one new token of each rollout, as a Triton kernel that reads every length from device memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BYTES_PER_KEY_BLOCK = 16_384
_MIN_DOT_SIZE = 16  # tl.dot takes no shorter side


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
    outputs: tl.tensor,
    prompt_kv_cache: tl.tensor,
    prompt_lengths: tl.tensor,
    prompt_of_sequence: tl.tensor,
    rollout_kv_cache: tl.tensor,
    rollout_length: tl.tensor,
    prompt_capacity: tl.tensor,
    rollout_capacity: tl.tensor,
    scaling: tl.tensor,
    KV_HEADS: tl.constexpr,
    GQA_GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One program for each rollout and KV head, with all the query heads of its GQA group."""
    rollout, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head, dim = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_D)[None, :]
    offsets = ((rollout * KV_HEADS + kv_head) * GQA_GROUP + head) * HEAD_DIM + dim
    in_bounds = (head < GQA_GROUP) & (dim < HEAD_DIM)
    queries = tl.load(query + offsets, in_bounds, 0.0)
    new_key = tl.load(key + (rollout * KV_HEADS + kv_head) * HEAD_DIM + dim, dim < HEAD_DIM, 0.0)
    new_value = tl.load(value + (rollout * KV_HEADS + kv_head) * HEAD_DIM + dim, dim < HEAD_DIM, 0.0)

    # The softmax starts from the new token, so nothing is read back from where it is stored.
    running_max = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32), 1) * scaling
    sum_exp = tl.full((BLOCK_H,), 1.0, tl.float32)
    accumulator = tl.zeros((BLOCK_H, BLOCK_D), tl.float32) + new_value.to(tl.float32)

    prompt = tl.load(prompt_of_sequence + rollout)
    kv_cache = prompt_kv_cache + (prompt * prompt_capacity * 2 * KV_HEADS + kv_head) * HEAD_DIM
    length = tl.load(prompt_lengths + prompt)
    running_max, sum_exp, accumulator = _attend_to_cache(
        queries, kv_cache, length, scaling, running_max, sum_exp, accumulator, KV_HEADS, HEAD_DIM, BLOCK_D, BLOCK_N
    )
    kv_cache = rollout_kv_cache + (rollout * rollout_capacity * 2 * KV_HEADS + kv_head) * HEAD_DIM
    length = tl.load(rollout_length)
    running_max, sum_exp, accumulator = _attend_to_cache(
        queries, kv_cache, length, scaling, running_max, sum_exp, accumulator, KV_HEADS, HEAD_DIM, BLOCK_D, BLOCK_N
    )

    tl.store(outputs + offsets, accumulator / sum_exp[:, None], in_bounds)
    slot = kv_cache + length * (2 * KV_HEADS * HEAD_DIM) + dim
    tl.store(slot, new_key, dim < HEAD_DIM)
    tl.store(slot + KV_HEADS * HEAD_DIM, new_value, dim < HEAD_DIM)


def attend_and_append(
    query: Tensor,  # [N, heads, D]
    key: Tensor,  # [N, KV heads, D]
    value: Tensor,  # [N, KV heads, D]
    scaling: float | None,
    *,
    prompt_kv_cache: Tensor,  # [prompts, capacity, 2, KV heads, D], contiguous: the prompts' KV cache
    prompt_lengths: Tensor,  # [prompts], int32
    prompt_of_sequence: Tensor,  # [N], int64
    rollout_kv_cache: Tensor,  # [N, capacity, 2, KV heads, D], contiguous: the rollouts' KV cache
    rollout_length: Tensor,  # [], int32, below the capacity
) -> Tensor:
    """[N, heads, D]. Each rollout attends to its prompt, its own tokens and the new one, stored at `rollout_length`."""
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    rollouts, kv_heads, head_dim = key.shape
    gqa_group = query.shape[1] // kv_heads
    block_d = max(_MIN_DOT_SIZE, triton.next_power_of_2(head_dim))
    outputs = torch.empty_like(query)
    with torch.cuda.device_of(query):
        _attend[(rollouts, kv_heads)](
            *(query, key, value, outputs),
            *(prompt_kv_cache, prompt_lengths, prompt_of_sequence, rollout_kv_cache, rollout_length),
            *(prompt_kv_cache.shape[1], rollout_kv_cache.shape[1], head_dim**-0.5 if scaling is None else scaling),
            KV_HEADS=kv_heads,
            GQA_GROUP=gqa_group,
            HEAD_DIM=head_dim,
            BLOCK_H=max(_MIN_DOT_SIZE, triton.next_power_of_2(gqa_group)),
            BLOCK_D=block_d,
            BLOCK_N=max(_MIN_DOT_SIZE, min(64, _BYTES_PER_KEY_BLOCK // (block_d * key.element_size()))),
        )
    return outputs
