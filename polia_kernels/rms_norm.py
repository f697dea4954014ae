"""RMS normalisation in one Triton kernel each way. It computes in fp32 and rounds once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .checks import refuse_second_order

# A program holds this many values at once, so it takes several tokens where the hidden size is small.
_TILE = 4096
# Each program of the backward kernel leaves one partial sum of the weight gradient.
_BACKWARD_PROGRAMS = 512


@triton.jit
def _normalized_tile(
    inputs: tl.tensor,
    tile: tl.tensor,
    num_tokens: tl.tensor,
    eps: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    token = tile.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_N)[None, :]
    indices, in_bounds = token * HIDDEN_SIZE + column, (token < num_tokens) & (column < HIDDEN_SIZE)
    values = tl.load(inputs + indices, in_bounds, 0.0).to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1) / HIDDEN_SIZE + eps)[:, None]
    return indices, in_bounds, values * inverse_rms, inverse_rms


@triton.jit(do_not_specialize=["num_tokens"])
def _forward(
    inputs: tl.tensor,
    weight: tl.tensor,
    gates: tl.tensor,
    outputs: tl.tensor,
    num_tokens: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK_N)
    scale = tl.load(weight + column, column < HIDDEN_SIZE, 0.0).to(tl.float32)[None, :] + offset
    indices, in_bounds, normalized, _ = _normalized_tile(
        inputs, tl.program_id(0), num_tokens, eps, HIDDEN_SIZE, BLOCK_M, BLOCK_N
    )
    result = normalized * scale
    if gates is not None:
        gate = tl.load(gates + indices, in_bounds, 0.0).to(tl.float32)
        result *= gate * tl.sigmoid(gate)
    tl.store(outputs + indices, result, in_bounds)


@triton.jit(do_not_specialize=["num_tokens"])
def _backward(
    inputs: tl.tensor,
    weight: tl.tensor,
    gates: tl.tensor,
    grad_output: tl.tensor,
    input_gradient: tl.tensor,
    weight_gradients: tl.tensor,
    gate_gradient: tl.tensor,
    num_tokens: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK_N)
    scale = tl.load(weight + column, column < HIDDEN_SIZE, 0.0).to(tl.float32)[None, :] + offset
    weight_gradient = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    tile = tl.program_id(0)
    while tile < tl.cdiv(num_tokens, BLOCK_M):
        indices, in_bounds, normalized, inverse_rms = _normalized_tile(
            inputs, tile, num_tokens, eps, HIDDEN_SIZE, BLOCK_M, BLOCK_N
        )
        grad = tl.load(grad_output + indices, in_bounds, 0.0).to(tl.float32)
        if gates is not None:
            gate = tl.load(gates + indices, in_bounds, 0.0).to(tl.float32)
            sigmoid = tl.sigmoid(gate)
            tl.store(
                gate_gradient + indices, grad * normalized * scale * sigmoid * (1 + gate * (1 - sigmoid)), in_bounds
            )
            grad *= gate * sigmoid
        weight_gradient += grad * normalized
        grad *= scale
        along_input = tl.sum(grad * normalized, 1)[:, None] / HIDDEN_SIZE
        tl.store(input_gradient + indices, (grad - normalized * along_input) * inverse_rms, in_bounds)
        tile += tl.num_programs(0)
    tl.store(
        weight_gradients + tl.program_id(0) * HIDDEN_SIZE + column, tl.sum(weight_gradient, 0), column < HIDDEN_SIZE
    )


def _tiling(inputs: Tensor) -> tuple[int, int, dict[str, int]]:
    """The number of tokens and of tiles, and the kernels' constants."""
    hidden_size = inputs.shape[-1]
    num_tokens, block_n = inputs.numel() // hidden_size, 1 << (hidden_size - 1).bit_length()
    block_m = max(1, _TILE // block_n)
    return (
        num_tokens,
        -(-num_tokens // block_m),
        {"HIDDEN_SIZE": hidden_size, "BLOCK_M": block_m, "BLOCK_N": block_n, "num_warps": 8},
    )


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, gates: Tensor | None, eps: float, offset: float, dtype: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight, gates)
        ctx.scalars = eps, offset
        outputs = torch.empty_like(inputs, dtype=dtype)
        num_tokens, tiles, constants = _tiling(inputs)
        with torch.cuda.device_of(inputs):
            _forward[(tiles,)](
                inputs, weight, gates, outputs, num_tokens, eps, offset, **constants, enable_fp_fusion=True
            )
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order()
        inputs, weight, gates = ctx.saved_tensors
        num_tokens, tiles, constants = _tiling(inputs)
        programs = min(tiles, _BACKWARD_PROGRAMS)
        grad_inputs, grad_gates = torch.empty_like(inputs), None if gates is None else torch.empty_like(gates)
        grad_weight = weight.new_empty((programs, len(weight)), dtype=torch.float32)
        tensors = (inputs, weight, gates, grad_output.contiguous(), grad_inputs, grad_weight, grad_gates)
        with torch.cuda.device_of(inputs):
            _backward[(programs,)](*tensors, num_tokens, *ctx.scalars, **constants, enable_fp_fusion=True)
        return grad_inputs, grad_weight.sum(0) if ctx.needs_input_grad[1] else None, grad_gates, None, None, None


def rms_norm(
    inputs: Tensor, weight: Tensor, gates: Tensor | None, *, eps: float, offset: float, dtype: torch.dtype
) -> Tensor:
    """`inputs / rms(inputs) * (offset + weight) * silu(gates)` in `dtype`, for inputs and gates [..., H]."""
    gates = None if gates is None else gates.contiguous()
    return _RmsNorm.apply(inputs.contiguous(), weight, gates, eps, offset, dtype)
