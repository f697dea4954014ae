"""RMS normalisation in one Triton kernel each way. It computes in fp32 and rounds once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# A program holds this many values at once, so it takes several rows where they are short.
_TILE = 4096
# Each program of the backward kernel leaves one partial sum of the weight gradient.
_BACKWARD_PROGRAMS = 512


@triton.jit
def _normalized_tile(
    inputs: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    places, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    values = tl.load(inputs + places, inside, 0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    return places, inside, values * inverse_rms, inverse_rms


@triton.jit(do_not_specialize=["rows"])
def _forward(
    inputs: tl.tensor,
    weight: tl.tensor,
    gates: tl.tensor,
    outputs: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    scale = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)[None, :] + offset
    places, inside, normalized, _ = _normalized_tile(inputs, tl.program_id(0), rows, eps, WIDTH, ROWS, COLUMNS)
    result = normalized * scale
    if gates is not None:
        gate = tl.load(gates + places, inside, 0.0).to(tl.float32)
        result *= gate * tl.sigmoid(gate)
    tl.store(outputs + places, result, inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    inputs: tl.tensor,
    weight: tl.tensor,
    gates: tl.tensor,
    upstream: tl.tensor,
    input_gradient: tl.tensor,
    weight_gradients: tl.tensor,
    gate_gradient: tl.tensor,
    rows: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column = tl.arange(0, COLUMNS)
    scale = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)[None, :] + offset
    weight_gradient = tl.zeros((ROWS, COLUMNS), tl.float32)
    tile = tl.program_id(0)
    while tile < tl.cdiv(rows, ROWS):
        places, inside, normalized, inverse_rms = _normalized_tile(inputs, tile, rows, eps, WIDTH, ROWS, COLUMNS)
        slope = tl.load(upstream + places, inside, 0.0).to(tl.float32)
        if gates is not None:
            gate = tl.load(gates + places, inside, 0.0).to(tl.float32)
            sigmoid = tl.sigmoid(gate)
            tl.store(gate_gradient + places, slope * normalized * scale * sigmoid * (1 + gate * (1 - sigmoid)), inside)
            slope *= gate * sigmoid
        weight_gradient += slope * normalized
        slope *= scale
        along_input = tl.sum(slope * normalized, 1)[:, None] / WIDTH
        tl.store(input_gradient + places, (slope - normalized * along_input) * inverse_rms, inside)
        tile += tl.num_programs(0)
    tl.store(weight_gradients + tl.program_id(0) * WIDTH + column, tl.sum(weight_gradient, 0), column < WIDTH)


def _tiling(inputs: Tensor) -> tuple[int, int, dict[str, int]]:
    """The number of rows and of tiles, and the kernels' constants."""
    width = inputs.shape[-1]
    rows, columns = inputs.numel() // width, 1 << (width - 1).bit_length()
    tile_rows = max(1, _TILE // columns)
    return rows, -(-rows // tile_rows), {"WIDTH": width, "ROWS": tile_rows, "COLUMNS": columns, "num_warps": 8}


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, gates: Tensor | None, eps: float, offset: float, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight, gates)
        ctx.scalars = eps, offset
        outputs = torch.empty_like(inputs, dtype=dtype)
        rows, tiles, constants = _tiling(inputs)
        with torch.cuda.device_of(inputs):
            _forward[(tiles,)](inputs, weight, gates, outputs, rows, eps, offset, **constants)
        return outputs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, gates = ctx.saved_tensors
        rows, tiles, constants = _tiling(inputs)
        programs = min(tiles, _BACKWARD_PROGRAMS)
        of_inputs, of_gates = torch.empty_like(inputs), None if gates is None else torch.empty_like(gates)
        of_weight = weight.new_empty((programs, len(weight)), dtype=torch.float32)
        tensors = (inputs, weight, gates, upstream.contiguous(), of_inputs, of_weight, of_gates)
        with torch.cuda.device_of(inputs):
            _backward[(programs,)](*tensors, rows, *ctx.scalars, **constants)
        return of_inputs, of_weight.sum(0) if ctx.needs_input_grad[1] else None, of_gates, None, None, None


def rms_norm(
    inputs: Tensor, weight: Tensor, gates: Tensor | None, *, eps: float, offset: float, dtype: torch.dtype
) -> Tensor:
    """`inputs / rms(inputs) * (offset + weight) * silu(gates)` in `dtype`, for inputs and gates [..., H]."""
    gates = None if gates is None else gates.contiguous()
    return _RmsNorm.apply(inputs.contiguous(), weight, gates, eps, offset, dtype)
