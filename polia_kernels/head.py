"""The output head's three matrix products, taken one chunk of tokens at a time."""

from collections.abc import Iterator, Sequence
from types import ModuleType

import torch
from torch import Tensor

from . import rows_torch
from .checks import check_tensor
from .tokens import GAIN

# A GPU needs thousands of rows per chunk before moving the fp32 weight gradient stops mattering.
_DEFAULT_WORKSPACE_BYTES = {"cuda": 3 << 30, "cpu": 1 << 29}
_ROW_TILE = 128


def row_step(tensor: Tensor) -> ModuleType:
    """The module that provides the row step on this tensor's device."""
    if not tensor.is_cuda:
        return rows_torch
    from . import rows_triton

    return rows_triton


def check_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, workspace_bytes: int | None, prefix: str = ""
) -> torch.dtype:
    """Checks the head's arguments, and returns the dtype that the products' operands take."""
    check_tensor(f"{prefix}hidden", hidden, "float", ("B", "T", "H"))
    check_tensor(f"{prefix}weight", weight, "float", ("V", hidden.shape[2]), hidden.device)
    if bias is not None:
        check_tensor(f"{prefix}bias", bias, "float", (weight.shape[0],), hidden.device)
    if workspace_bytes is not None and not workspace_bytes > 0:
        raise ValueError(f"workspace_bytes must be above 0, not {workspace_bytes}")
    if not torch.is_autocast_enabled(hidden.device.type) and hidden.dtype != weight.dtype:
        raise TypeError(
            f"{prefix}hidden is {hidden.dtype} but {prefix}weight is {weight.dtype}; cast one, or use autocast"
        )
    return compute_dtype(weight)


def compute_dtype(weight: Tensor) -> torch.dtype:
    device = weight.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype


def _operand(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to `dtype`. A CPU has no half-precision product with an fp32 result, so there it upcasts."""
    return tensor.to(dtype) if tensor.is_cuda else tensor.to(dtype).float()


def _product(left: Tensor, right: Tensor, out: Tensor, *, keep: bool = False, scale: float = 1.0) -> Tensor:
    """`scale * left @ right` into fp32 `out`, on top of its contents if `keep`. Autocast skips `out=` calls."""
    if left.dtype == torch.float32:
        return torch.addmm(out, left, right, beta=int(keep), alpha=scale, out=out)
    return torch.addmm(out, left, right, out_dtype=torch.float32, beta=int(keep), alpha=scale, out=out)


class Head:
    """Projects hidden states to fp32 logits. Half-precision logits would put log-probs off by up to 0.2."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.weight = _operand(weight, dtype)  # [V, H]
        self.bias = bias  # [V]

    def logits(self, states: Tensor, out: Tensor | None = None) -> Tensor:
        """[N, H] -> [N, V]."""
        if out is None:
            out = states.new_empty((len(states), len(self.weight)), dtype=torch.float32)
        _product(_operand(states, self.dtype), self.weight.T, out)
        return out if self.bias is None else out.add_(self.bias)

    def chunks(
        self, hidden: Tensor, positions: Tensor, workspace_bytes: int | None, *, with_gradient: bool, beside: int = 0
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | None]]:
        """Yields each chunk's positions [n], states [n, H], logits [n, V] and room for their gradient.

        Every chunk reuses the same memory. `beside` is the bytes per row that the caller needs as well.
        """
        if len(positions) == 0:
            return
        vocab = len(self.weight)
        in_place = self.dtype == torch.float32
        # A half-precision gradient has its own buffer, and on a CPU an upcast copy as well.
        logit_bytes = 4 if in_place or not with_gradient else 6 if hidden.is_cuda else 10
        row_bytes = logit_bytes * vocab + 16 * hidden.shape[2] + beside
        budget = workspace_bytes or _DEFAULT_WORKSPACE_BYTES[hidden.device.type]
        rows = _chunk_rows(len(positions), max(1, budget // row_bytes))

        logits = hidden.new_empty((rows, vocab), dtype=torch.float32)
        gradient = None
        if with_gradient:
            gradient = logits if in_place else torch.empty_like(logits, dtype=self.dtype)
        for own in positions.split(rows):
            states = states_at(hidden, own)
            room = None if gradient is None else gradient[: len(own)]
            yield own, states, self.logits(states, logits[: len(own)]), room


def states_at(hidden: Tensor, positions: Tensor) -> Tensor:
    """[B, T, H] -> [n, H], whatever the strides."""
    return hidden[positions // hidden.shape[1], positions % hidden.shape[1]]


def _chunk_rows(total: int, most: int) -> int:
    """Chunks of nearly equal size, in whole tiles where the budget allows: a small last one wastes a pass."""
    if total <= most:
        return total
    tile = _ROW_TILE if most >= _ROW_TILE else 1
    tiles = -(-total // tile)
    chunks = -(-tiles // (most // tile))
    return -(-tiles // chunks) * tile


def empty_gradients(hidden: Tensor, weight: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
    """Room for the gradients of hidden, weight and bias; one that is not wanted has no elements."""
    return [
        hidden.new_empty(hidden.shape if wanted[0] else (0,)),
        hidden.new_empty(weight.shape if wanted[1] else (0,), dtype=torch.float32),
        hidden.new_empty(weight.shape[:1] if wanted[2] else (0,), dtype=torch.float32),
    ]


class HeadGradients:
    """Collects the gradients of hidden, weight and bias from each chunk's logit gradient.

    The hidden gradient is left unscaled, because in fp16 it would underflow before a loss scale reached it.
    `finish_gradients` applies each token's slope.
    """

    def __init__(self, head: Head, hidden: Tensor, wanted: Sequence[bool]) -> None:
        self._head = head
        self._wanted = wanted
        self._started = False
        self._hidden, self._weight, self._bias = empty_gradients(hidden, head.weight, wanted)
        self._hidden.zero_()

    def add(self, positions: Tensor, states: Tensor, logit_gradient: Tensor, slopes: Tensor) -> None:
        """`logit_gradient` [n, V] is GAIN * (one_hot - softmax), and `slopes` [n] multiply its rows."""
        dtype = self._head.dtype
        logit_gradient = _operand(logit_gradient, dtype)
        if self._wanted[0]:
            rows = _product(logit_gradient, self._head.weight, torch.empty_like(states, dtype=torch.float32))
            self._hidden.flatten(0, 1).index_copy_(0, positions, rows.to(self._hidden.dtype))
        if not any(self._wanted[1:]):
            return
        # The slopes ride on the small operand. For fp16 they are first brought into its range.
        unit = (slopes.abs().max().item() or 1.0) if dtype == torch.float16 else 1.0
        column = slopes[:, None] / unit
        for wanted, factor, out in (
            (self._wanted[1], column * states, self._weight),
            (self._wanted[2], column, self._bias[:, None]),
        ):
            if wanted:
                _product(logit_gradient.T, _operand(factor, dtype), out, keep=self._started, scale=unit / GAIN)
        self._started = True

    def result(self) -> list[Tensor]:
        if not self._started:
            self._weight.zero_()
            self._bias.zero_()
        return [self._hidden, self._weight, self._bias]


def finish_gradients(
    gradients: Sequence[Tensor],
    slopes: Tensor,
    upstream: Tensor | None,
    dtypes: Sequence[torch.dtype | None],
    *,
    in_place: bool,
) -> list[Tensor | None]:
    """Turns `HeadGradients.result()` into what autograd expects. A dtype of None marks an unwanted one.

    `slopes` is [B, T]. `upstream` is a scalar that multiplies all three.
    """
    hidden_factor = slopes[..., None] / GAIN if upstream is None else slopes[..., None] * (upstream / GAIN)
    finished: list[Tensor | None] = []
    for gradient, factor, dtype in zip(gradients, (hidden_factor, upstream, upstream), dtypes, strict=True):
        if dtype is None:
            finished.append(None)
        elif factor is None:
            finished.append(gradient.to(dtype))
        elif in_place:
            finished.append(_scale(gradient, factor, dtype))
        else:
            finished.append((gradient * factor).to(dtype))
    return finished


def _scale(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`gradient * factor`, computed in fp32 and rounded once, with no full-size temporary."""
    out = gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
    if gradient.is_cuda:
        return torch.mul(gradient, factor, out=out)
    if factor.dim() == 0 and factor == 1:  # the usual case, and free to find out on a CPU
        return out.copy_(gradient)
    # A CPU converts whole operands before it multiplies, so it takes a few rows at a time.
    count = gradient.shape[:-1].numel()
    matrices = (tensor.reshape(count, gradient.shape[-1]) for tensor in (gradient, out))
    scales = factor.expand(*gradient.shape[:-1], 1).reshape(count, 1)
    for rows, into, scale in zip(*(matrix.split(1024) for matrix in (*matrices, scales)), strict=True):
        torch.mul(rows, scale, out=into)
    return out
