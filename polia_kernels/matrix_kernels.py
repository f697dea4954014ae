"""Triton kernels that sweep a gradient matrix once. `rows_torch` holds their twins."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count"])
def column_mass_kernel(
    gradient: tl.tensor,
    row_stride: tl.tensor,
    count: tl.tensor,
    slopes: tl.tensor,
    masses: tl.tensor,
    VOCAB: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    mass = tl.zeros([ROWS, COLUMNS], tl.float32)
    start = 0
    while start < count:
        rows = start + tl.arange(0, ROWS)
        inside = (rows[:, None] < count) & (columns[None, :] < VOCAB)
        cells = tl.load(gradient + rows[:, None].to(tl.int64) * row_stride + columns[None, :], mask=inside, other=0.0)
        mass += tl.abs(cells.to(tl.float32) * tl.load(slopes + rows, mask=rows < count, other=0.0)[:, None])
        start += ROWS
    tl.store(masses + columns, tl.sum(mass, 0), mask=columns < VOCAB)


@triton.jit(do_not_specialize=["count", "width"], do_not_specialize_on_alignment=["columns"])
def gather_columns_kernel(
    gradient: tl.tensor,
    row_stride: tl.tensor,
    count: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    kept: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    slots = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    # Slots come first, so that neighbouring threads take neighbouring columns.
    inside = (slots[:, None] < width) & (rows[None, :] < count)
    source = gradient + tl.load(columns + slots, mask=slots < width, other=0)[:, None] + rows[None, :] * row_stride
    tl.store(kept + slots[:, None] + rows[None, :] * width, tl.load(source, mask=inside), mask=inside)


@triton.jit
def scale_kernel(gradient: tl.tensor, factor: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """In place. The factor is usually 1, which the host cannot learn without waiting for the device."""
    scale = tl.load(factor)
    block = tl.program_id(0).to(tl.int64)
    while (block * BLOCK < COUNT) & (scale != 1):
        cells = block * BLOCK + tl.arange(0, BLOCK)
        scaled = tl.load(gradient + cells, mask=cells < COUNT).to(tl.float32) * scale
        tl.store(gradient + cells, scaled.to(gradient.dtype.element_ty), mask=cells < COUNT)
        block += tl.num_programs(0)
