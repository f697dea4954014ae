"""Triton kernels that make one pass over a gradient matrix. `rows_torch` holds their PyTorch equivalents."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count"])
def column_abs_sum_kernel(
    gradient: tl.tensor,
    token_stride: tl.tensor,
    count: tl.tensor,
    grad_logprobs: tl.tensor,
    abs_sums: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    abs_sum = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    start = 0
    while start < count:
        tokens = start + tl.arange(0, BLOCK_M)
        in_bounds = (tokens[:, None] < count) & (columns[None, :] < VOCAB)
        values = tl.load(
            gradient + tokens[:, None].to(tl.int64) * token_stride + columns[None, :], mask=in_bounds, other=0.0
        )
        abs_sum += tl.abs(
            values.to(tl.float32) * tl.load(grad_logprobs + tokens, mask=tokens < count, other=0.0)[:, None]
        )
        start += BLOCK_M
    tl.store(abs_sums + columns, tl.sum(abs_sum, 0), mask=columns < VOCAB)


@triton.jit(do_not_specialize=["count", "width"], do_not_specialize_on_alignment=["columns"])
def gather_columns_kernel(
    gradient: tl.tensor,
    token_stride: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    kept: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    slots = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    # Slots come first, so that neighbouring threads take neighbouring columns.
    in_bounds = (slots[:, None] < width) & (tokens[None, :] < count)
    source = gradient + tl.load(columns + slots, mask=slots < width, other=0)[:, None] + tokens[None, :] * token_stride
    tl.store(kept + slots[:, None] + tokens[None, :] * width, tl.load(source, mask=in_bounds), mask=in_bounds)


@triton.jit
def scale_kernel(gradient: tl.tensor, factor: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """In place. The factor is usually 1, which the host cannot learn without a device synchronisation."""
    scale = tl.load(factor)
    block = tl.program_id(0).to(tl.int64)
    while (block * BLOCK < COUNT) & (scale != 1):
        offsets = block * BLOCK + tl.arange(0, BLOCK)
        scaled = tl.load(gradient + offsets, mask=offsets < COUNT).to(tl.float32) * scale
        tl.store(gradient + offsets, scaled.to(gradient.dtype.element_ty), mask=offsets < COUNT)
        block += tl.num_programs(0)
