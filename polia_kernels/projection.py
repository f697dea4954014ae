"""The projection with the softmax inside it, for bf16 on Hopper GPUs.

Up to a factor per row, `one_hot - softmax` is `exp(logit - token's logit)` everywhere but at the token. So the
matrix product can store that at once, in bf16, and no sweep over the logits is left. Its twin is `Head.project`
followed by `rows_torch.score_rows`.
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
from .tokens import FLOOR, Targets


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    group: int
    warps: int
    stages: int
    programs_per_processor: int


_TILING = Tiling(rows=128, columns=256, depth=64, group=16, warps=8, stages=3, programs_per_processor=1)
_MERGE_ROWS = 16


def row_bytes(head: Head, *, with_gradient: bool) -> int:
    """What a chunk needs for each of its tokens, beyond the states."""
    tiles = -(-len(head.weight) // _TILING.columns)
    return tiles * (12 + with_gradient * _TILING.columns * head.weight.element_size())


def score_chunks(
    head: Head, hidden: Tensor, chunks: Sequence[Tensor], targets: Targets, scores: Tensor, *, with_gradient: bool
) -> Iterator[Chunk]:
    """Fills in the log-prob and entropy of `scores`, chunk by chunk. The chunks share one gradient's memory."""
    weight, tiling = head.weight, _TILING
    vocab, size = weight.shape
    tiles = -(-vocab // tiling.columns)
    scale = math.log2(math.e) / targets.temperature
    offsets = _column_offsets(head, targets, tiles * tiling.columns, scale)
    room = weight.new_empty((len(chunks[0]), len(offsets))) if with_gradient else None
    for positions in chunks:
        count = len(positions)
        states, tokens = weight.new_empty((count, size)), positions.new_empty(count, dtype=torch.int32)
        token_logits, row_scales, partials = (offsets.new_empty(n) for n in (count, count, 3 * tiles * count))
        stored = None if room is None else room[:count]
        programs = min(-(-count // tiling.rows) * tiles, _processors(weight.device) * tiling.programs_per_processor)
        with torch.cuda.device_of(weight):
            gather_kernel[(count,)](
                *(hidden, *hidden.stride(), hidden.shape[1], positions, targets.token_ids, weight, offsets, scale),
                *(states, tokens, token_logits),
                SIZE=size,
                BLOCK=1024,
            )
            project_kernel[(programs,)](
                TensorDescriptor.from_tensor(states, [tiling.rows, tiling.depth]),
                TensorDescriptor.from_tensor(weight, [tiling.columns, tiling.depth]),
                None if stored is None else TensorDescriptor.from_tensor(stored, [tiling.rows, tiling.columns]),
                *(offsets, scale, tokens, token_logits, partials, count),
                SIZE=size,
                TILES=tiles,
                ROWS=tiling.rows,
                COLUMNS=tiling.columns,
                DEPTH=tiling.depth,
                GROUP=tiling.group,
                num_warps=tiling.warps,
                num_stages=tiling.stages,
            )
            merge_kernel[(-(-count // _MERGE_ROWS),)](
                *(partials, count, positions, tokens, scores, stored, len(offsets), row_scales),
                TILES=tiles,
                COLUMNS=tiling.columns,
                ROWS=_MERGE_ROWS,
                BLOCK=128,
            )
        yield Chunk(positions, states, None if stored is None else stored[:, :vocab], row_scales)


def _column_offsets(head: Head, targets: Targets, width: int, scale: float) -> Tensor:
    """fp32 [width], added to every row of logits: the bias, or FLOOR for an excluded id and past the vocabulary."""
    offsets = head.weight.new_full((width,), FLOOR, dtype=torch.float32)
    offsets[: len(head.weight)] = 0.0 if head.bias is None else (head.bias.float() * scale).clamp_min(FLOOR)
    return offsets if targets.excluded_ids is None else offsets.index_fill_(0, targets.excluded_ids, FLOOR)


@cache
def _processors(device: torch.device) -> int:
    # The interpreter has none. With a few, its programs take several tiles each, as a GPU's do.
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 3
