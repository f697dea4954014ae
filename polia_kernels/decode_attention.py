"""Attention for one new token of each rollout, as a Triton kernel that reads every length from device memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BYTES_PER_KEY_BLOCK = 16_384
_SMALLEST_PRODUCT = 16  # tl.dot takes no shorter side


@triton.jit
def _read(
    queries: tl.tensor,
    pairs: tl.tensor,
    length: tl.tensor,
    scaling: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Carries a running softmax over the first `length` keys and values of one head."""
    column = tl.arange(0, COLUMNS)[None, :]
    for start in range(0, length, KEYS):
        token = start + tl.arange(0, KEYS)
        places = pairs + token[:, None] * (2 * KEY_HEADS * SIZE) + column
        inside = (token[:, None] < length) & (column < SIZE)
        keys = tl.load(places, inside, 0.0)
        values = tl.load(places + KEY_HEADS * SIZE, inside, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scaling
        scores = tl.where(token[None, :] < length, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        kept, weights = tl.exp(peak - new_peak), tl.exp(scores - new_peak[:, None])
        total = total * kept + tl.sum(weights, 1)
        weighted = weighted * kept[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        peak = new_peak
    return peak, total, weighted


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
    KEY_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One program for each row and key head, with all the query heads that share it."""
    row, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head, column = tl.arange(0, HEADS)[:, None], tl.arange(0, COLUMNS)[None, :]
    places = ((row * KEY_HEADS + key_head) * SHARING + head) * SIZE + column
    inside = (head < SHARING) & (column < SIZE)
    queries = tl.load(query + places, inside, 0.0)
    new_key = tl.load(key + (row * KEY_HEADS + key_head) * SIZE + column, column < SIZE, 0.0)
    new_value = tl.load(value + (row * KEY_HEADS + key_head) * SIZE + column, column < SIZE, 0.0)

    # The softmax starts from the new token, so nothing is read back from where it is stored.
    peak = tl.sum(queries.to(tl.float32) * new_key.to(tl.float32), 1) * scaling
    total = tl.full((HEADS,), 1.0, tl.float32)
    weighted = tl.zeros((HEADS, COLUMNS), tl.float32) + new_value.to(tl.float32)

    prompt = tl.load(prompt_of_sequence + row)
    pairs = prompt_kv_cache + (prompt * prompt_capacity * 2 * KEY_HEADS + key_head) * SIZE
    length = tl.load(prompt_lengths + prompt)
    peak, total, weighted = _read(
        queries, pairs, length, scaling, peak, total, weighted, KEY_HEADS, SIZE, COLUMNS, KEYS
    )
    pairs = rollout_kv_cache + (row * rollout_capacity * 2 * KEY_HEADS + key_head) * SIZE
    length = tl.load(rollout_length)
    peak, total, weighted = _read(
        queries, pairs, length, scaling, peak, total, weighted, KEY_HEADS, SIZE, COLUMNS, KEYS
    )

    tl.store(outputs + places, weighted / total[:, None], inside)
    slot = pairs + length * (2 * KEY_HEADS * SIZE) + column
    tl.store(slot, new_key, column < SIZE)
    tl.store(slot + KEY_HEADS * SIZE, new_value, column < SIZE)


def attend_and_append(
    query: Tensor,  # [N, heads, D]
    key: Tensor,  # [N, key heads, D]
    value: Tensor,  # [N, key heads, D]
    scaling: float | None,
    *,
    prompt_kv_cache: Tensor,  # [prompts, capacity, 2, key heads, D], contiguous: keys and values
    prompt_lengths: Tensor,  # [prompts], int32
    prompt_of_sequence: Tensor,  # [N], int64
    rollout_kv_cache: Tensor,  # [N, capacity, 2, key heads, D], contiguous
    rollout_length: Tensor,  # [], int32, below the capacity
) -> Tensor:
    """[N, heads, D]. Each row reads its prompt, its own tokens and the new one, which is stored at `rollout_length`."""
    query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
    rows, key_heads, size = key.shape
    sharing = query.shape[1] // key_heads
    columns = max(_SMALLEST_PRODUCT, triton.next_power_of_2(size))
    outputs = torch.empty_like(query)
    with torch.cuda.device_of(query):
        _attend[(rows, key_heads)](
            *(
                query,
                key,
                value,
                outputs,
                prompt_kv_cache,
                prompt_lengths,
                prompt_of_sequence,
                rollout_kv_cache,
                rollout_length,
            ),
            *(prompt_kv_cache.shape[1], rollout_kv_cache.shape[1], size**-0.5 if scaling is None else scaling),
            KEY_HEADS=key_heads,
            SHARING=sharing,
            SIZE=size,
            HEADS=max(_SMALLEST_PRODUCT, triton.next_power_of_2(sharing)),
            COLUMNS=columns,
            KEYS=max(_SMALLEST_PRODUCT, min(64, _BYTES_PER_KEY_BLOCK // (columns * key.element_size()))),
        )
    return outputs
