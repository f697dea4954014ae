"""The lm_head GEMM with the softmax fused into its epilogue, for bf16 on Hopper GPUs.

Up to a factor per token, `one_hot - softmax` is `exp(logit - target logit)` everywhere but at the target. So the
GEMM can store that at once, in bf16, and no pass over the logits is left. Its PyTorch equivalent is `Head.project`
followed by `rows_torch.score_tokens`.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .head import Chunk, Head
from .projection_kernels import gather_kernel, merge_kernel, project_kernel
from .tokens import MIN_LOGIT, Targets


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    group_m: int
    warps: int
    stages: int
    programs_per_sm: int


_TILING = Tiling(block_m=128, block_n=256, block_k=64, group_m=16, warps=8, stages=3, programs_per_sm=1)
_MERGE_TOKENS = 16


def bytes_per_token(lm_head: Head, *, with_gradient: bool) -> int:
    """What a chunk needs for each of its tokens, beyond the states."""
    tiles = -(-len(lm_head.weight) // _TILING.block_n)
    return tiles * (12 + with_gradient * _TILING.block_n * lm_head.weight.element_size())


def score_chunks(
    lm_head: Head, hidden: Tensor, chunks: Sequence[Tensor], targets: Targets, scores: Tensor, *, with_gradient: bool
) -> Iterator[Chunk]:
    """Fills in the log-prob and entropy of `scores`, chunk by chunk. The chunks share one gradient's memory."""
    weight, tiling = lm_head.weight, _TILING
    vocab, hidden_size = weight.shape
    tiles, half_tile = -(-vocab // tiling.block_n), [tiling.block_m, tiling.block_n // 2]
    scale = math.log2(math.e) / targets.temperature
    offsets = _column_offsets(lm_head, targets, tiles * tiling.block_n, scale)
    buffer = weight.new_empty((len(chunks[0]), len(offsets))) if with_gradient else None
    for positions in chunks:
        count = len(positions)
        states, target_ids = weight.new_empty((count, hidden_size)), positions.new_empty(count, dtype=torch.int32)
        target_logits, token_scales, partials = (offsets.new_empty(n) for n in (count, count, 3 * tiles * count))
        stored = None if buffer is None else buffer[:count]
        programs = min(-(-count // tiling.block_m) * tiles, _num_sms(weight.device) * tiling.programs_per_sm)
        with torch.cuda.device_of(weight):
            gather_kernel[(count,)](
                *(hidden, *hidden.stride(), hidden.shape[1], positions, targets.token_ids, weight, offsets, scale),
                *(states, target_ids, target_logits),
                HIDDEN_SIZE=hidden_size,
                BLOCK=1024,
                enable_fp_fusion=True,
            )
            project_kernel[(programs,)](
                TensorDescriptor.from_tensor(states, [tiling.block_m, tiling.block_k]),
                TensorDescriptor.from_tensor(weight, [tiling.block_n, tiling.block_k]),
                None if stored is None else TensorDescriptor.from_tensor(stored, half_tile),
                *(offsets, scale, target_ids, target_logits, partials, count),
                HIDDEN_SIZE=hidden_size,
                VOCAB_TILES=tiles,
                BLOCK_M=tiling.block_m,
                BLOCK_N=tiling.block_n,
                BLOCK_K=tiling.block_k,
                GROUP_M=tiling.group_m,
                num_warps=tiling.warps,
                num_stages=tiling.stages,
                enable_fp_fusion=True,
            )
            merge_kernel[(-(-count // _MERGE_TOKENS),)](
                *(partials, count, positions, target_ids, scores, stored, len(offsets), token_scales),
                VOCAB_TILES=tiles,
                BLOCK_N=tiling.block_n,
                BLOCK_M=_MERGE_TOKENS,
                BLOCK=128,
                enable_fp_fusion=True,
            )
        yield Chunk(positions, states, None if stored is None else stored[:, :vocab], token_scales)


def _column_offsets(lm_head: Head, targets: Targets, width: int, scale: float) -> Tensor:
    """fp32 [width], added to every token's logits: the bias, or MIN_LOGIT for excluded ids and padding."""
    offsets = lm_head.weight.new_full((width,), MIN_LOGIT, dtype=torch.float32)
    offsets[: len(lm_head.weight)] = (
        0.0 if lm_head.bias is None else (lm_head.bias.float() * scale).clamp_min(MIN_LOGIT)
    )
    return offsets if targets.excluded_ids is None else offsets.index_fill_(0, targets.excluded_ids, MIN_LOGIT)


@cache
def _num_sms(device: torch.device) -> int:
    # The interpreter has none. With a few, its programs take several tiles each, as a GPU's do.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3
