"""The lm_head's forward GEMM, taken one chunk of tokens at a time."""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from . import rows_torch
from .capability import ROW_KERNELS
from .checks import check_tensor

# A GPU needs thousands of tokens per chunk before moving the fp32 weight gradient stops mattering.
DEFAULT_WORKSPACE_BYTES = {"cuda": 3 << 30, "cpu": 1 << 29}
_TOKEN_TILE = 128


class Chunk(NamedTuple):
    """Scored tokens. `token_scales * gradient` is GRAD_SCALE times the logit gradient for a `grad_logprob` of 1."""

    positions: Tensor  # [n], as b * T + t
    states: Tensor  # [n, H]
    gradient: Tensor | None  # [n, V]
    token_scales: Tensor | None = None  # [n] fp32; by default 1


def kernel_backend(tensor: Tensor) -> ModuleType:
    """The module that provides the per-token kernels on this tensor's device."""
    if not ROW_KERNELS.is_on(tensor.device):
        return rows_torch
    from . import rows_triton

    return rows_triton


def check_lm_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, workspace_bytes: int | None, prefix: str = ""
) -> torch.dtype:
    """Checks the lm_head's arguments, and returns the dtype that the GEMMs' operands take."""
    check_tensor(f"{prefix}hidden", hidden, "float", ("B", "T", "H"))
    check_tensor(f"{prefix}weight", weight, "float", ("V", hidden.shape[2]), hidden.device)
    if bias is not None:
        check_tensor(f"{prefix}bias", bias, "float", (weight.shape[0],), hidden.device)
    if workspace_bytes is not None and not (isinstance(workspace_bytes, int) and workspace_bytes > 0):
        raise ValueError(f"workspace_bytes must be an integer above 0, not {workspace_bytes}")
    if not torch.is_autocast_enabled(hidden.device.type) and hidden.dtype != weight.dtype:
        raise TypeError(
            f"{prefix}hidden is {hidden.dtype} but {prefix}weight is {weight.dtype}; cast one, or use autocast"
        )
    return compute_dtype(weight)


def compute_dtype(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def operand(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to `dtype`. Where no half-precision GEMM has an fp32 result, as on a CPU, it then upcasts."""
    return tensor.to(dtype) if _has_fp32_results(tensor.device, dtype) else tensor.to(dtype).float()


def _has_fp32_results(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cuda":
        return False
    if dtype == torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return dtype == torch.float32 or torch.cuda.get_device_capability(device)[0] >= 8


def gemm(left: Tensor, right: Tensor, out: Tensor, *, accumulate: bool = False, scale: float = 1.0) -> Tensor:
    """`scale * left @ right` into `out`, added to its contents if `accumulate`. Autocast skips `out=` calls."""
    if left.dtype == out.dtype:
        return torch.addmm(out, left, right, beta=int(accumulate), alpha=scale, out=out)
    return torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(accumulate), alpha=scale, out=out)


class Head:
    """The lm_head: hidden states to fp32 logits. Half-precision logits would put log-probs off by up to 0.2."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.weight = operand(weight, dtype)  # [V, H]
        self.bias = bias  # [V]

    def logits(self, states: Tensor, out: Tensor | None = None) -> Tensor:
        """[N, H] -> [N, V]."""
        if out is None:
            out = states.new_empty((len(states), len(self.weight)), dtype=torch.float32)
        gemm(operand(states, self.dtype), self.weight.T, out)
        return out if self.bias is None else out.add_(self.bias)

    def bytes_per_token(self, *, with_gradient: bool) -> int:
        """What `project` needs for each token of a chunk, beyond the states."""
        if self.dtype == torch.float32 or not with_gradient:
            return 4 * len(self.weight)
        # A half-precision gradient has its own buffer, and on a CPU an upcast copy as well.
        return (6 if self.weight.dtype == self.dtype else 10) * len(self.weight)

    def split(self, positions: Tensor, bytes_per_token: int, workspace_bytes: int | None) -> Sequence[Tensor]:
        """Splits `positions` into chunks that fit the workspace. The first is the largest."""
        if len(positions) == 0:
            return ()
        budget = workspace_bytes or DEFAULT_WORKSPACE_BYTES[self.weight.device.type]
        return positions.split(
            _tokens_per_chunk(len(positions), max(1, budget // (bytes_per_token + 16 * self.weight.shape[1])))
        )

    def project(
        self, hidden: Tensor, chunks: Sequence[Tensor], *, with_gradient: bool
    ) -> Iterator[tuple[Chunk, Tensor]]:
        """Yields each chunk, with a buffer for its gradient, and its logits [n, V]. All reuse the same memory."""
        if not chunks:
            return
        logits = hidden.new_empty((len(chunks[0]), len(self.weight)), dtype=torch.float32)
        gradient = None
        if with_gradient:
            gradient = logits if self.dtype == torch.float32 else torch.empty_like(logits, dtype=self.dtype)
        for positions in chunks:
            states = states_at(hidden, positions)
            buffer = None if gradient is None else gradient[: len(positions)]
            yield Chunk(positions, states, buffer), self.logits(states, logits[: len(positions)])


def states_at(hidden: Tensor, positions: Tensor) -> Tensor:
    """[B, T, H] -> [n, H], whatever the strides."""
    return hidden[positions // hidden.shape[1], positions % hidden.shape[1]]


def _tokens_per_chunk(num_tokens: int, max_tokens: int) -> int:
    """Chunks of nearly equal size, in whole tiles where the budget allows: a small last one wastes a GEMM."""
    if num_tokens <= max_tokens:
        return num_tokens
    tile = _TOKEN_TILE if max_tokens >= _TOKEN_TILE else 1
    tiles = -(-num_tokens // tile)
    chunks = -(-tiles // (max_tokens // tile))
    return -(-tiles // chunks) * tile
