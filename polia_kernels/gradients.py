"""The output head's two gradient products, and the scaling that waits for backward."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from .head import Chunk, Head, operand, product, row_step
from .sparse import Selection, select_columns
from .tokens import GAIN


def empty_gradients(hidden: Tensor, weight: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
    """Room for the gradients of hidden, weight and bias; one that is not wanted has no elements."""
    return [
        hidden.new_empty(hidden.shape if wanted[0] else (0,)),
        hidden.new_empty(weight.shape if wanted[1] else (0,), dtype=_unscaled_dtype(weight)),
        hidden.new_empty(weight.shape[:1] if wanted[2] else (0,), dtype=torch.float32),
    ]


def _unscaled_dtype(weight: Tensor) -> torch.dtype:
    """An fp16 gradient would underflow before a loss scale reached it."""
    return torch.bfloat16 if weight.dtype == torch.bfloat16 else torch.float32


class HeadGradients:
    """Collects the gradients of hidden, weight and bias from each chunk's logit gradient.

    The hidden gradient is left unscaled, because in fp16 it would underflow before a loss scale reached it.
    `finish_gradients` applies each token's slope.
    """

    def __init__(
        self, head: Head, hidden: Tensor, weight: Tensor, wanted: Sequence[bool], chunks: int, tolerance: float | None
    ) -> None:
        self._head, self._wanted, self._tolerance = head, wanted, tolerance
        self._result_dtype = _unscaled_dtype(weight)
        self._started = False
        # A single product needs no accumulator, which at a few hundred tokens costs as much as the product.
        at_once = chunks <= 1 and tolerance is None and head.weight.dtype == self._result_dtype
        self._hidden = hidden.new_zeros(hidden.shape if wanted[0] else (0,))
        self._weight = hidden.new_empty(
            weight.shape if wanted[1] else (0,), dtype=self._result_dtype if at_once else torch.float32
        )
        self._bias = hidden.new_zeros(weight.shape[:1] if wanted[2] else (0,), dtype=torch.float32)

    def add_all(self, chunks: Iterable[Chunk], slopes_at: Callable[[Tensor], Tensor]) -> None:
        """`slopes_at(positions)` [n] multiply the rows of a chunk's gradient."""
        for chunk in chunks:
            self._add(chunk, slopes_at(chunk.positions))

    def _add(self, chunk: Chunk, slopes: Tensor) -> None:
        assert chunk.gradient is not None
        dtype = self._head.dtype
        gradient = operand(chunk.gradient, dtype)
        if chunk.row_scales is not None:
            slopes = slopes * chunk.row_scales
        # The slopes ride on the small operand. For fp16 they are first brought into its range.
        unit = (slopes.abs().max().item() or 1.0) if dtype == torch.float16 and any(self._wanted[1:]) else 1.0
        column, scale = slopes[:, None] if unit == 1 else slopes[:, None] / unit, unit / GAIN
        if self._wanted[2]:
            product(gradient.T, operand(column, dtype), self._bias[:, None], keep=True, scale=scale)
        states = operand(_times(chunk.states, column, dtype), dtype) if self._wanted[1] else None

        selection = None if self._tolerance is None else select_columns(gradient, slopes, self._tolerance)
        if selection is None:
            rows = self._add_dense(gradient, states, scale)
        else:
            rows = self._add_sparse(gradient, states, scale, selection)
        self._started = True
        if rows is not None:
            if chunk.row_scales is not None:
                rows = _times(rows, chunk.row_scales[:, None], self._hidden.dtype)
            self._hidden.flatten(0, 1)[chunk.positions] = rows.to(self._hidden.dtype)

    def _add_dense(self, gradient: Tensor, states: Tensor | None, scale: float) -> Tensor | None:
        """Adds to the weight gradient, and returns the chunk's hidden gradient [n, H]."""
        rows = None
        if self._wanted[0]:
            rows = product(gradient, self._head.weight, self._empty_rows(len(gradient)))
        if states is not None:
            product(gradient.T, states, self._weight, keep=self._started, scale=scale)
        return rows

    def _add_sparse(self, gradient: Tensor, states: Tensor | None, scale: float, selection: Selection) -> Tensor | None:
        weight, rows = self._head.weight, None
        if not self._started:
            self._weight.zero_()
        if self._wanted[0]:
            rows = self._empty_rows(len(gradient)).zero_()
        kept_sums = gradient.new_zeros(len(gradient), dtype=torch.float32)
        for columns in selection.slices:
            kept = row_step(gradient).gather_columns(gradient, columns)
            if rows is not None:
                product(kept, weight.index_select(0, columns), rows, keep=True)
                kept_sums += kept.sum(dim=1, dtype=torch.float32)
            if states is not None:
                self._weight.index_add_(
                    0, columns, product(kept.T, states, self._empty_rows(len(columns)), scale=scale)
                )
        if rows is None:
            return None
        # Each row sums to 0, so its tail is minus what was kept. All tails point along the pooled tail's mean.
        tail_mean = product(selection.tail_shares.to(weight.dtype)[None], weight, self._empty_rows(1))
        return rows.addcmul_(kept_sums[:, None], tail_mean, value=-1)

    def _empty_rows(self, count: int) -> Tensor:
        return self._hidden.new_empty((count, self._head.weight.shape[1]), dtype=torch.float32)

    def result(self) -> list[Tensor]:
        if not self._started:
            self._weight.zero_()
        return [self._hidden, self._weight.to(self._result_dtype), self._bias]


def _times(values: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """The product, rounded once to `dtype`."""
    return torch.mul(values, factors, out=torch.empty_like(values, dtype=dtype))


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
            out = gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
            row_step(gradient).scale_rows(gradient, factor, out)
            finished.append(out)
        else:
            finished.append((gradient.float() * factor).to(dtype))
    return finished
