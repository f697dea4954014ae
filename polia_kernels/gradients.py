"""The lm_head's two gradient GEMMs, and the scaling that waits for backward."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from .head import Chunk, Head, gemm, kernel_backend, operand
from .sparse import Selection, select_columns
from .tokens import GRAD_SCALE


def empty_gradients(hidden: Tensor, weight: Tensor, needs_grad: Sequence[bool]) -> list[Tensor]:
    """Buffers for the gradients of hidden, weight and bias; one that is not needed has no elements."""
    return [
        hidden.new_empty(hidden.shape if needs_grad[0] else (0,)),
        hidden.new_empty(weight.shape if needs_grad[1] else (0,), dtype=_unscaled_dtype(weight)),
        hidden.new_empty(weight.shape[:1] if needs_grad[2] else (0,), dtype=torch.float32),
    ]


def _unscaled_dtype(weight: Tensor) -> torch.dtype:
    """An fp16 gradient would underflow before a loss scale reached it."""
    return torch.bfloat16 if weight.dtype == torch.bfloat16 else torch.float32


class LmHeadGradients:
    """Collects the gradients of hidden, weight and bias from each chunk's logit gradient.

    The hidden gradient is left unscaled, because in fp16 it would underflow before a loss scale reached it.
    `finish_gradients` applies each token's `grad_logprob`.
    """

    def __init__(
        self,
        lm_head: Head,
        hidden: Tensor,
        weight: Tensor,
        needs_grad: Sequence[bool],
        chunks: int,
        tolerance: float | None,
    ) -> None:
        self._lm_head, self._needs_grad, self._tolerance = lm_head, needs_grad, tolerance
        self._result_dtype = _unscaled_dtype(weight)
        self._started = False
        # A single GEMM needs no fp32 accumulator, which at a few hundred tokens costs as much as the GEMM.
        single_gemm = chunks <= 1 and tolerance is None and lm_head.weight.dtype == self._result_dtype
        self._hidden = hidden.new_zeros(hidden.shape if needs_grad[0] else (0,))
        self._weight = hidden.new_empty(
            weight.shape if needs_grad[1] else (0,), dtype=self._result_dtype if single_gemm else torch.float32
        )
        self._bias = hidden.new_zeros(weight.shape[:1] if needs_grad[2] else (0,), dtype=torch.float32)

    def add_all(self, chunks: Iterable[Chunk], grad_logprobs_at: Callable[[Tensor], Tensor]) -> None:
        """`grad_logprobs_at(positions)` [n] multiply each token's logit gradient."""
        for chunk in chunks:
            self._add(chunk, grad_logprobs_at(chunk.positions))

    def _add(self, chunk: Chunk, grad_logprobs: Tensor) -> None:
        assert chunk.gradient is not None
        dtype = self._lm_head.dtype
        gradient = operand(chunk.gradient, dtype)
        if chunk.token_scales is not None:
            grad_logprobs = grad_logprobs * chunk.token_scales
        # The grad_logprobs are folded into the small operand. For fp16 they are first brought into its range.
        max_abs = (
            (grad_logprobs.abs().max().item() or 1.0) if dtype == torch.float16 and any(self._needs_grad[1:]) else 1.0
        )
        column = grad_logprobs[:, None] if max_abs == 1 else grad_logprobs[:, None] / max_abs
        scale = max_abs / GRAD_SCALE
        if self._needs_grad[2]:
            gemm(gradient.T, operand(column, dtype), self._bias[:, None], accumulate=True, scale=scale)
        states = operand(_multiply(chunk.states, column, dtype), dtype) if self._needs_grad[1] else None

        selection = None if self._tolerance is None else select_columns(gradient, grad_logprobs, self._tolerance)
        if selection is None:
            grad_hidden = self._add_dense(gradient, states, scale)
        else:
            grad_hidden = self._add_sparse(gradient, states, scale, selection)
        self._started = True
        if grad_hidden is not None:
            if chunk.token_scales is not None:
                grad_hidden = _multiply(grad_hidden, chunk.token_scales[:, None], self._hidden.dtype)
            self._hidden.flatten(0, 1)[chunk.positions] = grad_hidden.to(self._hidden.dtype)

    def _add_dense(self, gradient: Tensor, states: Tensor | None, scale: float) -> Tensor | None:
        """Adds to the weight gradient, and returns the chunk's hidden gradient [n, H]."""
        grad_hidden = None
        if self._needs_grad[0]:
            grad_hidden = gemm(gradient, self._lm_head.weight, self._empty_fp32(len(gradient)))
        if states is not None:
            gemm(gradient.T, states, self._weight, accumulate=self._started, scale=scale)
        return grad_hidden

    def _add_sparse(self, gradient: Tensor, states: Tensor | None, scale: float, selection: Selection) -> Tensor | None:
        weight, grad_hidden = self._lm_head.weight, None
        if not self._started:
            self._weight.zero_()
        if self._needs_grad[0]:
            grad_hidden = self._empty_fp32(len(gradient)).zero_()
        kept_sums = gradient.new_zeros(len(gradient), dtype=torch.float32)
        for columns in selection.slices:
            kept = kernel_backend(gradient).gather_columns(gradient, columns)
            if grad_hidden is not None:
                gemm(kept, weight.index_select(0, columns), grad_hidden, accumulate=True)
                kept_sums += kept.sum(dim=1, dtype=torch.float32)
            if states is not None:
                self._weight.index_add_(0, columns, gemm(kept.T, states, self._empty_fp32(len(columns)), scale=scale))
        if grad_hidden is None:
            return None
        # A token's logit gradient sums to 0, so its tail is minus what was kept. All tails use the pooled tail's mean.
        tail_mean = gemm(selection.tail_shares.to(weight.dtype)[None], weight, self._empty_fp32(1))
        return grad_hidden.addcmul_(kept_sums[:, None], tail_mean, value=-1)

    def _empty_fp32(self, count: int) -> Tensor:
        return self._hidden.new_empty((count, self._lm_head.weight.shape[1]), dtype=torch.float32)

    def result(self) -> list[Tensor]:
        if not self._started:
            self._weight.zero_()
        return [self._hidden, self._weight.to(self._result_dtype), self._bias]


def _multiply(values: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """The elementwise product, rounded once to `dtype`."""
    return torch.mul(values, factors, out=torch.empty_like(values, dtype=dtype))


def finish_gradients(
    gradients: Sequence[Tensor],
    grad_logprobs: Tensor,
    grad_output: Tensor | None,
    dtypes: Sequence[torch.dtype | None],
    *,
    in_place: bool,
) -> list[Tensor | None]:
    """Turns `LmHeadGradients.result()` into what autograd expects. A dtype of None marks one that is not needed.

    `grad_logprobs` is [B, T]. `grad_output` is a scalar that multiplies all three.
    """
    hidden_factor = (
        grad_logprobs[..., None] / GRAD_SCALE
        if grad_output is None
        else grad_logprobs[..., None] * (grad_output / GRAD_SCALE)
    )
    finished: list[Tensor | None] = []
    for gradient, factor, dtype in zip(gradients, (hidden_factor, grad_output, grad_output), dtypes, strict=True):
        if dtype is None:
            finished.append(None)
        elif factor is None:
            finished.append(gradient.to(dtype))
        elif in_place:
            out = gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
            kernel_backend(gradient).scale_gradient(gradient, factor, out)
            finished.append(out)
        else:
            finished.append((gradient.float() * factor).to(dtype))
    return finished
