"""The per-token kernels on a GPU. `rows_torch` is their PyTorch equivalent and states the contract."""

import torch
import triton
from torch import Tensor

from .matrix_kernels import column_abs_sum_kernel, gather_columns_kernel, scale_kernel
from .surrogate_kernel import surrogate_kernel
from .token_kernels import divergence_kernel, gradient_kernel, score_kernel
from .tokens import Surrogate, Targets, TokenFactors, excluded_columns

_BLOCK = 4096
_WARPS = 16
_TILE = 128
# Enough to fill a GPU, and few enough to cost nothing where they all return at once.
_SCALE_PROGRAMS = 4096


def score_tokens(logits: Tensor, positions: Tensor, targets: Targets, scores: Tensor, gradient: Tensor | None) -> None:
    _launch(score_kernel, logits, positions, targets, targets.softcap, scores, gradient)


def write_logit_gradient(
    logits: Tensor, positions: Tensor, targets: Targets, factors: TokenFactors, gradient: Tensor
) -> None:
    fields = (None if field is None else field.contiguous() for field in factors)
    _launch(gradient_kernel, logits, positions, targets, targets.softcap, *fields, gradient)


def score_divergence(
    logits: Tensor,
    teacher_logits: Tensor,
    positions: Tensor,
    targets: Targets,
    gates: Tensor,
    scores: Tensor,
    gradient: Tensor | None,
) -> None:
    teacher_vocab = teacher_logits.shape[1]
    _launch(divergence_kernel, logits, positions, targets, teacher_logits, teacher_vocab, gates, scores, gradient)


def score_surrogate(positions: Tensor, scores: Tensor, rollout_log_ratios: Tensor | None, surrogate: Surrogate) -> None:
    if len(positions) > 0:
        with torch.cuda.device_of(scores):
            arguments = positions, scores.shape[1], scores, rollout_log_ratios, *surrogate
            surrogate_kernel[(len(positions),)](*arguments, num_warps=1, enable_fp_fusion=True)


def column_abs_sums(gradient: Tensor, grad_logprobs: Tensor) -> Tensor:
    count, vocab = gradient.shape
    abs_sums = grad_logprobs.new_empty(vocab)
    with torch.cuda.device_of(gradient):
        column_abs_sum_kernel[(-(-vocab // _TILE),)](
            *(gradient, gradient.stride(0), count, grad_logprobs, abs_sums),
            VOCAB=vocab,
            BLOCK_M=32,
            BLOCK_N=_TILE,
            enable_fp_fusion=True,
        )
    return abs_sums


def gather_columns(gradient: Tensor, columns: Tensor) -> Tensor:
    count, width = len(gradient), len(columns)
    kept = gradient.new_empty((count, width))
    with torch.cuda.device_of(gradient):
        gather_columns_kernel[(-(-count // 16), -(-width // _TILE))](
            gradient, gradient.stride(0), count, columns, width, kept, BLOCK_M=16, BLOCK_N=_TILE, enable_fp_fusion=True
        )
    return kept


def scale_gradient(gradient: Tensor, factors: Tensor, out: Tensor) -> None:
    if factors.dim() > 0 or out is not gradient:
        torch.mul(gradient, factors, out=out)
        return
    count = gradient.numel()
    with torch.cuda.device_of(gradient):
        scale_kernel[(min(-(-count // _BLOCK), _SCALE_PROGRAMS),)](
            gradient, factors, COUNT=count, BLOCK=_BLOCK, enable_fp_fusion=True
        )


def _launch(kernel: triton.JITFunction, logits: Tensor, positions: Tensor, targets: Targets, *rest: object) -> None:
    if len(positions) == 0:
        return
    if logits.stride(-1) != 1:
        logits = logits.contiguous()
    vocab = logits.shape[-1]
    excluded = None if targets.excluded_ids is None else excluded_columns(targets.excluded_ids, vocab)
    # Split, so that Triton sees the stride's alignment without compiling again when T changes.
    rollout_stride = divmod(logits.stride(0), vocab)
    # Triton launches on the current device, wherever its arguments live.
    with torch.cuda.device_of(logits):
        kernel[(len(positions),)](
            *(logits, *rollout_stride, logits.stride(-2), positions, targets.token_ids, excluded),
            *(vocab, targets.token_ids.shape[1], 1 / targets.temperature),
            *rest,
            CHUNK=logits.dim() == 2,
            BLOCK=_BLOCK,
            num_warps=_WARPS,
            enable_fp_fusion=True,
        )
